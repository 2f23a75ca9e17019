import json
import os
import re
import subprocess
import sys
from pathlib import Path

import specframe_kernels

HOPPER_SHARED_MEMORY = 227 * 1024


def test_every_kernel_compiles_for_hopper_with_dependent_launch():
    script = Path(__file__).with_name("compile_for_hopper.py")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    sources = "".join(p.read_text() for p in Path(specframe_kernels.__file__).parent.rglob("*.py"))
    assert {each["name"] for each in compiled} == set(re.findall(r"def (_\w+_kernel)\(", sources))
    assert all(each["waits"] and each["shared"] <= HOPPER_SHARED_MEMORY for each in compiled)
