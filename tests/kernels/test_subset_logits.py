import pytest
import torch

from specframe_kernels import subset_logits
from support.backends import on_both
from support.paged import DTYPES, assert_close


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("batch_size", "rows", "shared", "own"), [(1, 4, 40, 9), (3, 7, 21, 35), (2, 70, 0, 5)]
)
def test_each_request_gets_the_logits_of_its_own_ids(dtype, batch_size, rows, shared, own):
    weight = (torch.randn(99, 72) / 8).to(dtype)
    states = torch.randn(batch_size, rows, 72).to(dtype)
    ids = torch.randint(99, (batch_size, shared + own))
    ids[:, :shared] = torch.randint(99, (shared,))
    bias = torch.randn(ids.shape).to(dtype)
    expected = (states.float() @ weight.float().T).take_along_dim(ids[:, None], 2) + bias[:, None]
    operands = (states, weight, ids, bias)
    for result in on_both(lambda x: [subset_logits(*(y.to(x.device) for y in operands), shared)]):
        assert_close([expected.to(dtype)], result)


def test_a_bias_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"bias must have shape \[1, 3\]"):
        subset_logits(torch.ones(1, 2, 4), torch.ones(9, 4), torch.ones(1, 3).long(), torch.ones(3))
