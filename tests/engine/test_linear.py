import os
import subprocess
import sys

import pytest
import torch

from specframe.layers.linear import Linear
from specframe.layers.packed_cpu import fbgemm_gemm


@pytest.mark.parametrize(
    ("stored_as", "scale"),
    [(torch.float32, 1), (torch.bfloat16, 1), (torch.bfloat16, 1e-6), (torch.bfloat16, 1e6)],
)
@pytest.mark.parametrize("rows", [0, 1, 5, 70])
def test_no_packed_layout_costs_float32_precision(stored_as, scale, rows):
    weight = (scale * torch.randn(37, 100)).to(stored_as).float()
    bias, inputs = scale * torch.randn(37), torch.randn(rows, 200)[:, ::2]
    expected = inputs.double() @ weight.double().T + bias
    actual = Linear(weight, bias)(inputs)
    torch.testing.assert_close(actual, expected.float(), atol=3e-5 * scale, rtol=0)


@pytest.mark.skipif(torch.backends.quantized.engine not in ("x86", "fbgemm"), reason="x86 only")
@pytest.mark.parametrize("scale", [0.02, 1, 1e6])
def test_weights_of_16_bits_are_kept_at_that_width_whatever_their_size(scale):
    weight = scale * torch.randn(300, 300) ** 3 / 100
    assert fbgemm_gemm(weight.bfloat16().float(), None) is not None
    assert fbgemm_gemm(weight, None) is None


MEMORY_GROWTH = """
import os, torch
from specframe.layers.linear import Linear

def resident():
    with open('/proc/self/statm') as file:
        return int(file.read().split()[1]) * os.sysconf('SC_PAGE_SIZE')

layers = [Linear(torch.randn(size, 32)) for size in (32, 48, 64)]
before = resident()
for rows in range(1, 255):
    for layer in layers:
        layer(torch.ones(rows, 32))
print((resident() - before) // 2**20)
"""


def test_memory_does_not_grow_with_the_number_of_prompt_lengths():
    environment = {key: value for key, value in os.environ.items() if "CACHE_CAPACITY" not in key}
    megabytes = subprocess.check_output([sys.executable, "-c", MEMORY_GROWTH], env=environment)
    assert int(megabytes) < 100
