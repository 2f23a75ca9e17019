"""Gated DeltaNet's kernels against its reference, and rollback against an unbroken run."""

from dataclasses import replace

import pytest
import torch

from specframe.core.cache_spec import RecurrentShape
from specframe.layers.recurrent_cache import entry_bytes, split_entries
from specframe_kernels.decoder.paged_rows import RecurrentSlots
from specframe_kernels.decoder.pointwise import sigmoid_gate
from specframe_kernels.delta_net import recurrence
from specframe_kernels.delta_net.gated_norm import gated_rms_norm
from specframe_kernels.delta_net.operands import DeltaNetWeights
from specframe_kernels.delta_net.recurrence import delta_net
from support.backends import REFERENCE, TRITON, on_both
from support.paged import DTYPES, ON_GPU, assert_close, paged_rows

PAGE_SIZE = 4
MAX_DRAFTS = 3
SNAPSHOT = 3  # an entry
# Key heads, value heads, key dim and value dim: awkward ones, and those of the 27B.
SIZES = [(1, 2, 12, 20), *([(16, 48, 128, 128)] if ON_GPU else [])]


class Layer:
    """One layer with two slots. Slot 0 takes a snapshot after its second page."""

    def __init__(self, backend, sizes, dtype):
        key_heads, heads, key_dim, value_dim = sizes
        channels = 2 * key_heads * key_dim + heads * value_dim
        shape = RecurrentShape((heads, key_dim, value_dim), channels + 2 * heads, history=3)
        torch.manual_seed(0)
        device = backend.device
        self.backend = backend
        self.texts = torch.randn(2, 16, shape.input_size).to(device, dtype)
        self.weights = DeltaNetWeights(
            conv=torch.randn(4, channels).to(device, dtype),
            decay_rate=torch.rand(heads).to(device),
            decay_bias=(torch.randn(heads) - 3).to(device),
        )
        # Every value starts as NaN, as another request may have left it.
        size = (4, entry_bytes(shape, dtype, MAX_DRAFTS))
        self.entries = torch.full(size, 255, dtype=torch.uint8, device=device)
        self.cache = split_entries(self.entries, shape, dtype)

    def run(self, *requests, drafts=0, right=0):
        """Each request is (slot, first position, rows). Its last `drafts` rows are drafts."""
        inputs = [self.texts[slot, first : first + n].clone() for slot, first, n in requests]
        lengths = [0, 0]
        for own, (slot, first, count) in zip(inputs, requests, strict=True):
            own[count - drafts + right :] = torch.nan
            lengths[slot] = first + count - drafts
        tensor = self.backend.tensor
        snapshots = tensor([[0, SNAPSHOT, 0, 0], [0, 0, 0, 0]])
        rows = paged_rows(self.backend, torch.zeros_like(snapshots), PAGE_SIZE, requests)
        rows = replace(rows, recurrent=RecurrentSlots(tensor(lengths), tensor([1, 2]), snapshots))
        return delta_net(torch.cat(inputs), rows, self.cache, self.weights)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sizes", SIZES)
def test_the_kernels_match_the_reference(sizes, dtype):
    def run(backend):
        layer = Layer(backend, sizes, dtype)
        return [layer.run((0, 0, 9), (1, 0, 2)), layer.cache.states[1:].to(dtype)]

    assert_close(*on_both(run))


@pytest.mark.parametrize("backend", [REFERENCE, TRITON], ids=["reference", "triton"])
@pytest.mark.parametrize("sizes", SIZES)
def test_chunks_rejected_drafts_and_snapshots_leave_no_trace(backend, sizes):
    tolerance = 0 if backend.is_triton else 1e-6
    layer = Layer(backend, sizes, DTYPES[-1] if backend.is_triton else torch.float32)

    def assert_same(outputs, first):
        torch.testing.assert_close(
            outputs, expected[first : first + len(outputs)], rtol=0, atol=tolerance
        )

    with backend.active():
        expected = layer.run((0, 0, 13))
        layer.entries[SNAPSHOT] = 255
        assert_same(layer.run((1, 0, 1), (0, 0, 2))[1:], 0)
        assert_same(layer.run((0, 2, 4), drafts=3, right=3), 2)
        assert_same(layer.run((0, 6, 4), drafts=3, right=0)[:1], 6)
        assert_same(layer.run((0, 7, 3), drafts=2, right=1)[:2], 7)
        # One draft at a time, as a draft model runs them, and then the same positions again.
        assert_same(layer.run((0, 9, 1)), 9)
        assert_same(layer.run((0, 10, 1), drafts=1, right=1), 10)
        assert_same(layer.run((0, 11, 1), drafts=2, right=2), 11)
        assert_same(layer.run((0, 10, 3)), 10)
        layer.entries[1] = layer.entries[SNAPSHOT]
        assert_same(layer.run((0, 8, 2)), 8)


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("pages_per_scan", [1, 128])
def test_a_run_gives_the_float32_states_of_single_steps(sizes, pages_per_scan, monkeypatch):
    monkeypatch.setattr(recurrence, "_PAGES_PER_SCAN", pages_per_scan)
    whole = Layer(TRITON, sizes, DTYPES[-1])
    stepwise = Layer(TRITON, sizes, DTYPES[-1])
    with TRITON.active():
        outputs = whole.run((0, 0, 15))
        steps = [stepwise.run((0, position, 1)) for position in range(15)]
    assert torch.equal(outputs, torch.cat(steps))
    for entry in (1, SNAPSHOT):
        assert torch.equal(whole.cache.states[entry], stepwise.cache.states[entry])


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_output_gates_match_their_references(dtype):
    values = torch.randn(3, 10, 12).to(dtype)
    gates = torch.randn(3, 21, 12).to(dtype)
    weight = torch.randn(12).to(dtype)

    def run(backend):
        own, wide, gain = (tensor.to(backend.device) for tensor in (values, gates, weight))
        normed = gated_rms_norm(own, wide[:, 1:11].flatten(1), gain, 1e-6)
        return [normed, sigmoid_gate(own, wide[:, 1::2])]

    assert_close(*on_both(run))


def test_rollback_takes_under_a_third_of_a_state_on_the_27b():
    shape = RecurrentShape((48, 128, 128), input_size=10336, history=3)
    assert entry_bytes(shape, torch.bfloat16, max_drafts=32) < 1.3 * 48 * 128 * 128 * 4
