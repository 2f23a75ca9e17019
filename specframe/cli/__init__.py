"""The `specframe` command. Each subcommand imports torch only when it runs."""

import io
import sys

import typer

from specframe.cli.bench import bench
from specframe.cli.check import check
from specframe.cli.generate import generate
from specframe.cli.modes import modes
from specframe.cli.new import new
from specframe.cli.serve import serve
from specframe.cli.train import train
from specframe.errors import SpecframeError
from specframe.logs import log_to_stderr

app = typer.Typer(
    help="Speculative decoding: the same text, faster.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (generate, serve, bench, train, modes, new, check):
    app.command()(command)


def main() -> None:
    log_to_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):  # an answer may not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="specframe")
    except SpecframeError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
