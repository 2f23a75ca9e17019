from specframe.cli import main

main()
