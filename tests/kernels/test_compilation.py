import json
import os
import re
import subprocess
import sys
from pathlib import Path

import specframe_kernels

SHARED_MEMORY = {90: 227 * 1024, 80: 99 * 1024}
SMALLEST_WEIGHT_TILE = 32 * 64
# Whatever follows one of these overlaps two kernels, so a new one needs its successors checked.
START_THE_NEXT_EARLY = {
    "_rope_and_cache_kernel",
    "_add_rms_norm_kernel",
    "_gated_rms_norm_kernel",
    "_reduce_kernel",
    "_sigmoid_gate_kernel",
}


def compile_kernels():
    script = Path(__file__).with_name("compile_for_hopper.py")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


# One test, since each worker of a parallel run would compile everything again.
def test_every_kernel_compiles_for_hopper_with_dependent_launch():
    compiled = compile_kernels()
    for_hopper = [each for each in compiled if each["arch"] == 90]
    sources = "".join(p.read_text() for p in Path(specframe_kernels.__file__).parent.rglob("*.py"))
    assert {each["name"] for each in for_hopper} == set(re.findall(r"def (_\w+_kernel)\(", sources))
    assert all(each["waits"] for each in for_hopper)
    assert {each["name"] for each in for_hopper if each["releases_first"]} == START_THE_NEXT_EARLY
    assert all(each["shared"] <= SHARED_MEMORY[each["arch"]] for each in compiled)
    assert_quantized_gemms_unpack_in_registers([each for each in compiled if "most_moved" in each])


def assert_quantized_gemms_unpack_in_registers(gemms):
    assert {(each["name"], each["arch"]) for each in gemms} == {
        (name, arch) for name in ("_gemm_kernel", "_grouped_gemm_kernel") for arch in (80, 90)
    }
    for each in gemms:
        # Scales may pass through shared memory between threads, but no tile of weights may.
        assert each["most_moved"] < SMALLEST_WEIGHT_TILE, each
        # A thread has two neighbouring inputs, as in the 16-bit GEMM, so sums keep their order.
        assert each["input_runs"] == [2], each
