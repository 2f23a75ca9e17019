import functools

import numpy as np
import pytest
import torch

from specframe_kernels import Verdict
from specframe_kernels.decoder import attention
from specframe_kernels.decoder.attention import paged_attention
from specframe_kernels.decoder.deferred_states import store_states
from specframe_kernels.decoder.draft_selection import NO_DRAFTER, select_drafts
from specframe_kernels.decoder.draft_vocab import expand_draft_logits
from specframe_kernels.decoder.gemm import gemm
from specframe_kernels.decoder.indexing import copy_rows, take_elements, take_rows
from specframe_kernels.decoder.pointwise import (
    add_rms_norm,
    concat_rows,
    silu_and_mul,
    sum_in_order,
)
from specframe_kernels.decoder.rotary import QKNorm, rope_and_cache
from specframe_kernels.decoder.token_table import TokenTable, commit_tokens, gather_candidates
from support.backends import TRITON, on_both
from support.paged import DTYPES, ON_GPU, assert_close, paged_rows, scattered_cache


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "page_size", "window", "requests"),
    [
        (9, 3, 64, 16, None, [(0, 300, 5), (1, 0, 5), (2, 126, 5)]),
        (4, 1, 128, 1, None, [(0, 2400, 1)]),
        (2, 2, 8, 5, None, [(0, 100, 70), (1, 0, 1)]),
        (14, 2, 80, 7, 90, [(0, 250, 20), (1, 3, 2)]),
    ],
)
@pytest.mark.parametrize("is_split", [True, False])
def test_attention_equals_its_reference(
    dtype, heads, kv_heads, head_dim, page_size, window, requests, is_split, monkeypatch
):
    if not is_split:  # as in a large batch
        monkeypatch.setattr(attention, "_PROGRAMS_TO_FILL_THE_GPU", 0)
    lengths = [first + width for _, first, width in requests]
    table, cache = scattered_cache(lengths, page_size, kv_heads, head_dim, dtype)
    queries = torch.randn(sum(width for _, _, width in requests), heads, head_dim).to(dtype)

    def run(backend):
        rows = paged_rows(backend, table, page_size, requests)
        inputs = (queries.to(backend.device), rows, cache.to(backend.device), window)
        return [paged_attention(*inputs, **({"scale": 0.3, "softcap": 2.0} if window else {}))]

    assert_close(*on_both(run))


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_gives_a_row_the_same_bits_in_any_launch(dtype, monkeypatch):
    length, head_dim = (5000, 128) if ON_GPU else (290, 16)
    table, cache = scattered_cache([length, 40], 16, 2, head_dim, dtype)
    cache = cache.to(TRITON.device)
    queries = torch.randn(50, 6, head_dim).to(TRITON.device, dtype)

    def attend(requests, rows):
        return paged_attention(queries[rows], paged_rows(TRITON, table, 16, requests), cache)

    # The interpreter multiplies with BLAS, whose own rounding depends on a row's place.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a[..., None].astype(dtype) * b).sum(1))
    with TRITON.active():
        chunk = attend([(0, length - 45, 45), (1, 35, 5)], slice(50))
        assert torch.equal(attend([(0, length - 37, 5)], slice(8, 13)), chunk[8:13])
        assert torch.equal(attend([(0, length - 1, 1)], slice(44, 45)), chunk[44:45])
        monkeypatch.setattr(attention, "_PROGRAMS_TO_FILL_THE_GPU", 0)  # as in a large batch
        assert torch.equal(attend([(0, length - 45, 45)], slice(45)), chunk[:45])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("with_norms", "rotary_dim", "has_gates"),
    [(False, 24, False), (True, 24, False), (True, 6, True)],
)
def test_rope_and_cache_write_equal_their_reference(dtype, with_norms, rotary_dim, has_gates):
    qkv = torch.randn(7, 21 + 15 * has_gates, 24).to(dtype)
    gains = torch.randn(2, 24).to(torch.float32 if has_gates else dtype)
    cos_sin_cache = torch.randn(12, 2, rotary_dim // 2)
    table = torch.tensor([[2, 1, 0], [3, 0, 0]], dtype=torch.int32)

    def run(backend):
        cache = torch.zeros(2, 3, 16, 24, dtype=dtype, device=backend.device)
        rows = paged_rows(backend, table, 4, [(0, 2, 4), (1, 3, 3)])  # the last two have no page
        norms = QKNorm(gains.to(backend.device), 1e-6) if with_norms else None
        cos_sin = cos_sin_cache.to(cache.device)
        queries = rope_and_cache(
            qkv.to(cache.device), rows, cache, cos_sin, norms, has_gates=has_gates
        )
        assert cache.any(dim=(0, 1, 3)).nonzero().flatten().tolist() == [4, 5, 10, 11, 15]
        return queries, cache

    assert_close(*on_both(run))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [6, 1100])
def test_norm_and_activation_equal_their_references(dtype, width):
    inputs = [torch.randn(shape).to(dtype) for shape in [(3, width), (3, width), (width,)]]

    def run(backend):
        update, residual, weight = (each.to(backend.device) for each in inputs)
        return (
            *add_rms_norm(update, residual, weight, 1e-5),
            *add_rms_norm(update, None, weight, 1e-5),
            silu_and_mul(update),
            joined := concat_rows([update, residual], torch.stack([weight, -weight]), 1e-5),
            *add_rms_norm(update, joined[:, width:], weight, 1e-5),
            *add_rms_norm(update, joined[:, ::2], weight, 1e-5),
        )

    assert_close(*on_both(run))


@pytest.mark.parametrize("width", [1, 6, 1100])
def test_moving_rows_equals_indexing(backend, width):
    table = torch.randn(7, width, device=backend.device)
    ids = torch.randint(7, (130, 3), dtype=torch.int32, device=backend.device)
    assert torch.equal(take_rows(table, ids[:, 1]), table[ids[:, 1]])
    assert torch.equal(take_rows(table, ids), table[ids])

    destination = torch.zeros_like(table)
    copy_rows(destination, backend.tensor([4, 0]), table, backend.tensor([6, 2], torch.int64))
    assert torch.equal(destination[[4, 0]], table[[6, 2]])
    assert not destination[[1, 2, 3, 5, 6]].any()

    rows = ids[:, 0].contiguous()
    columns = ids[:, 1] % 2
    assert torch.equal(take_elements(ids[:, 1:], rows, columns), ids[rows, columns + 1])
    assert torch.equal(take_elements(rows, columns, plus=-1), rows[columns] - 1)
    for parts in ([table[:, 1:], table, table[:, ::2]], [ids, ids[:, :1]], [table.half(), table]):
        assert torch.equal(concat_rows(parts), torch.cat(parts, dim=1))
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        concat_rows([table, table[1:]])


def test_a_row_outside_the_table_is_never_read():
    table = torch.arange(12.0, device=TRITON.device).view(4, 3)[1:3]
    with TRITON.active():
        assert torch.equal(take_rows(table, TRITON.tensor([-1, 2])), table)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [
        (1, 6, 5),
        (1, 2, 8),
        (1, 2, 16),
        (9, 70, 264),
        (9, 70, 272),
        (17, 70, 256),
        (40, 70, 264),
        (130, 36, 100),
    ],
)
def test_gemm_equals_its_reference(dtype, gated, rows, outputs, inputs):
    operands = [torch.randn(rows, inputs), torch.randn(outputs, inputs) / inputs**0.5]
    operands = [each.to(dtype) for each in (*operands, torch.randn(outputs))]
    assert_close(*on_both(lambda x: [gemm(*(y.to(x.device) for y in operands), gated=gated)]))


@pytest.mark.parametrize("rows", [3, 32, 130])
def test_gemm_with_aligned_outputs_and_unaligned_inputs(rows):
    operands = [torch.randn(rows, 24), torch.randn(32, 24)]
    assert_close(*on_both(lambda x: [gemm(*(y.to(x.device) for y in operands), None)]))


def test_gemm_refuses_rows_that_do_not_fit_the_weight():
    weight = torch.zeros(4, 8, device=TRITON.device)
    with TRITON.active():
        with pytest.raises(ValueError, match="rows of 8 values, got 16"):
            gemm(weight.view(2, 16), weight, None)
        with pytest.raises(ValueError, match=r"the rows are torch\.float16"):
            gemm(weight.half(), weight, None)


@pytest.mark.gpu
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    "shape", [(960, 576), (576, 1536), (3072, 1024), (6144, 4096), (4096, 14336), (28672, 4096)]
)
def test_gemm_gives_a_row_the_same_bits_in_any_launch(shape, gated):
    weight = torch.randn(shape, device="cuda").bfloat16() / 64
    rows = torch.randn(2100, shape[1], device="cuda").bfloat16()
    whole = gemm(rows, weight, None, gated=gated)
    for count in (1, 5, 16, 17, 32, 40, 64, 100, 300, 700):
        part = slice(3, 3 + count)
        assert torch.equal(gemm(rows[part], weight, None, gated=gated), whole[part])


@pytest.mark.gpu
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("outputs", [2150, 4310])
@pytest.mark.parametrize("num_rows", [3, 35])
def test_a_few_rows_get_the_same_bits_however_they_lie_in_memory(num_rows, outputs, gated):
    """On Hopper, only the aligned ones go to its own kernel. The ring makes several laps."""
    weight = torch.randn(outputs, 8016, device="cuda").half() / 64
    bias = torch.randn(outputs, device="cuda").half()
    rows = torch.randn(num_rows, 8016, device="cuda").half()
    unaligned = torch.cat([bias[:1], rows.flatten()])[1:].view_as(rows)
    strided = torch.cat([rows, rows[:, :3]], dim=1)[:1, :-3]
    for options in ({"gated": gated}, {"gated": gated, "keeps_float32": True}):
        expected = gemm(unaligned, weight, bias, **options)
        assert torch.equal(gemm(rows, weight, bias, **options), expected)
        assert torch.equal(gemm(strided, weight, bias, **options), expected[:1])


def test_a_sum_in_order_starts_from_the_left_in_float32(backend):
    terms = torch.tensor([256, 1, -256, 2**30, -(2**30), 3]).bfloat16().to(backend.device)
    columns = terms[:, None, None].repeat(1, 3, 700)
    assert sum_in_order(columns[:3]).unique().tolist() == [1]
    assert sum_in_order(columns).unique().tolist() == [3]


def test_the_lowest_rank_with_drafts_wins_and_junk_is_cut_and_flagged(backend):
    chosen = backend.tensor([[7] * 3] * 4)
    drafted_by = backend.tensor([[0, 0]] * 4)
    select = functools.partial(select_drafts, selected=chosen, drafted_by=drafted_by, vocab_size=50)
    later = backend.tensor([[1, 2, 3], [1, 2, 3], [1, 2**40, 3], [-1, 2, 3]], torch.int64)
    select(tokens=later, counts=None, drafter_index=2, is_first=True)
    earlier = backend.tensor([[4, 5]] * 4)
    counts = backend.tensor([1, 0, -3, 0])
    select(tokens=earlier, counts=counts, drafter_index=1, is_first=False)
    select(tokens=earlier[:, :0], counts=None, drafter_index=0, is_first=False)
    assert chosen.tolist() == [[4, -1, -1], [1, 2, 3], [1, -1, -1], [-1, -1, -1]]
    assert drafted_by.tolist() == [[1, 0], [2, 0], [2, 1], [NO_DRAFTER.value, 0]]


@pytest.mark.parametrize("tap_width", [0, 1200])
def test_storing_states_equals_its_reference(tap_width):
    hidden = torch.randn(2, 600)
    taps = torch.randn(2, tap_width)

    def run(backend):
        rings = torch.zeros(3, 4, 600 + tap_width, device=backend.device)
        first = backend.tensor([9, 9, 2])
        states = [x.to(backend.device) for x in (hidden, taps)]
        rows = (backend.tensor([2, 0]), backend.tensor([5, 7]))
        store_states(
            buffers=rings,
            first_stored=first,
            slots=rows[0],
            positions=rows[1],
            hidden=states[0],
            aux_hidden=states[1] if tap_width else None,
        )
        assert first.tolist() == [7, 9, 2]
        return [rings]

    assert_close(*on_both(run))


def test_expanding_draft_logits_equals_its_reference():
    logits = torch.randn(3, 70)
    ids = torch.randperm(1500)[:70]
    reference, kernel = on_both(
        lambda x: [expand_draft_logits(logits.to(x.device), ids.to(x.device), 1500)]
    )
    assert torch.equal(reference[0][:, ids], logits)
    assert torch.equal(reference[0], kernel[0])


def test_candidates_are_cut_at_bad_ids_and_limits(backend):
    table = backend.tensor([list(range(10, 20))] * 4)
    sequences = TokenTable(table, backend.tensor([3, 4, 5, 1]), backend.tensor([9, 9, 7, 0]))
    drafts = backend.tensor([[1, 2, -1], [1, 50, 3], [1, 2, 3], [1, 2, 3], [-1, 2, 3]])
    slots = backend.tensor([0, 1, 2, 3, 0])
    candidates = gather_candidates(sequences, slots, drafts, 50)
    assert candidates.num_drafts.tolist() == [2, 1, 1, 0, 0]
    assert candidates.tokens.tolist()[:3] == [[12, 1, 2, 0], [13, 1, 0, 0], [14, 1, 0, 0]]
    assert candidates.positions[2].tolist() == [4, 5, 6, 7]
    assert candidates.slots[:, 3].tolist() == slots.tolist()


def test_commit_stops_at_the_limit_and_drops_a_failed_token(backend):
    table = backend.tensor([[9] * 6] * 3)
    sequences = TokenTable(table, backend.tensor([1, 2, 1]), backend.tensor([6, 3, 6]))
    failed = backend.tensor([False, False, True], torch.bool)
    verdict = Verdict(backend.tensor([[1, 2, 3]] * 3), backend.tensor([2, 2, 1]), failed)
    report = commit_tokens(
        sequences,
        slots=backend.tensor([0, 1, 2]),
        verdict=verdict,
        num_drafts=backend.tensor([2, 2, 2]),
        drafted_by=backend.tensor([[0, 0], [1, 1], [2, 0]]),
    )
    assert report[:, :6].tolist() == [[3, 2, 2, 0, 0, 0], [1, 2, 2, 1, 1, 0], [1, 1, 2, 2, 0, 1]]
    assert sequences.lengths.tolist() == [4, 3, 2]
    assert table.tolist() == [[9, 1, 2, 3, 9, 9], [9, 9, 1, 9, 9, 9], [9, 1, 9, 9, 9, 9]]
