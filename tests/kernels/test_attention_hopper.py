"""Hopper's attention kernel, which only that card can run, and how it shares out the splits."""

import itertools

import pytest
import torch
import triton
import triton.language as tl

from specframe_kernels.decoder import attention, attention_hopper
from specframe_kernels.decoder.attention import paged_attention
from specframe_kernels.decoder.attention_splits import (
    share_of_splits,
    split_of,
    split_start,
    splits_to_cover,
)
from specframe_kernels.launch import is_hopper
from support.backends import REFERENCE, TRITON
from support.paged import assert_close, cache_rows, paged_rows, scattered_cache

# Each request is (slot, first position, rows).
BATCHES = {
    "decode": [(0, 9000, 1), (1, 0, 1), (2, 127, 1), (3, 128, 1)],
    "chains": [(0, 4094, 5), (1, 0, 5), (2, 62, 5), (3, 126, 5)],
    "short prefills": [(0, 8150, 70), (1, 0, 33)],
    "long prefills": [(0, 3900, 701), (1, 0, 1), (2, 0, 300), (3, 77, 64)],
}


@pytest.mark.skipif(not is_hopper(torch.device(TRITON.device)), reason="needs a Hopper GPU")
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "page_size", "dtype"),
    [
        (32, 8, 128, 16, torch.bfloat16),
        (9, 3, 64, 7, torch.float16),
        (24, 4, 256, 16, torch.bfloat16),
    ],
)
@pytest.mark.parametrize("batch", BATCHES)
def test_it_gives_the_bits_of_the_portable_kernel(
    heads, kv_heads, head_dim, page_size, dtype, batch, monkeypatch
):
    requests = BATCHES[batch]
    lengths = [first + width for _, first, width in requests]
    table, cache = scattered_cache(lengths, page_size, kv_heads, head_dim, dtype)
    queries = 3 * torch.randn(sum(width for _, _, width in requests), heads, head_dim).to(dtype)
    reference_rows = paged_rows(REFERENCE, table, page_size, requests)
    expected = paged_attention(queries.float(), reference_rows, cache.float()).to(dtype)
    inputs = (queries.cuda(), paged_rows(TRITON, table, page_size, requests), cache.cuda())

    split = paged_attention(*inputs)
    assert_close([expected], [split.cpu()])
    with monkeypatch.context() as patch:
        patch.setattr(attention_hopper, "is_hopper", lambda device: False)
        assert torch.equal(split, paged_attention(*inputs))
    monkeypatch.setattr(attention, "_PROGRAMS_TO_FILL_THE_GPU", 0)  # as in a large batch
    assert torch.equal(split, paged_attention(*inputs))


@pytest.mark.parametrize("num_rows", [1, pytest.param(600, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rise", [0.05, 0.08, 0.19, 0.3])
def test_scores_that_keep_rising_stay_within_float16(num_rows, rise):
    """From one tile of keys to the next they rise by 4.6, 7.4, 17.5 or 28 in base 2."""
    requests = [(0, 200, num_rows)]
    length = 200 + num_rows
    table, cache = scattered_cache([length], 16, 1, 64, torch.float16)
    cache[0, 0, cache_rows(table[0], 16, range(length)), 0] = (rise * torch.arange(length)).half()
    queries = torch.zeros(num_rows, 4, 64, dtype=torch.float16)
    queries[:, :, 0] = 8
    reference_rows = paged_rows(REFERENCE, table, 16, requests)
    expected = paged_attention(queries.float(), reference_rows, cache.float()).half()
    rows = paged_rows(TRITON, table, 16, requests)
    with TRITON.active():
        actual = paged_attention(queries.to(TRITON.device), rows, cache.to(TRITON.device))
    assert_close([expected], [actual.cpu()])


@triton.jit
def write_runs(runs, parts, end):
    part = tl.program_id(0)
    first_split, stop = share_of_splits(part, parts, end)
    tl.store(runs + 3 * part, split_start(first_split))
    tl.store(runs + 3 * part + 1, stop)
    tl.store(runs + 3 * part + 2, split_of(stop - 1) + 1)


@pytest.mark.parametrize("end", [1, 128, 129, 1060, 4096, 4097, 20_000, 32_800, 1_000_000])
@pytest.mark.parametrize("parts", [2, 7, 33])
def test_the_runs_of_splits_cover_the_context_once(end, parts):
    written = torch.zeros(parts, 3, dtype=torch.int32, device=TRITON.device)
    write_runs[(parts,)](written, parts, end)
    runs = [run for run in written.tolist() if run[0] < run[1]]
    assert runs[0][0] == 0
    assert runs[-1][1] == end
    assert all(before[1] == after[0] for before, after in itertools.pairwise(runs))
    assert all(splits == splits_to_cover(stop) for _, stop, splits in runs)
    assert max(stop - start for start, stop, _ in runs) <= end / parts + max(end / 8, 128)
