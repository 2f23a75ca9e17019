import subprocess
import sys


def test_a_process_with_frozen_objects_exits_without_a_word():
    code = "import triton; from specframe.core.garbage import freeze_gc; freeze_gc()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
