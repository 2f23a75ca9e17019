import pytest
import torch

from specframe.models.linear import Linear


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
