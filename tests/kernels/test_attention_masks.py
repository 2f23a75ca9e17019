"""Tree and bidirectional masks, the commit of an accepted path, and what a mask must hide."""

import dataclasses
import random

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from specframe_kernels import tree_attention
from specframe_kernels.decoder import attention, attention_portable
from specframe_kernels.decoder.attention import paged_attention
from specframe_kernels.decoder.kv_commit import KVLayers, commit_kv
from specframe_kernels.decoder.paged_rows import PagedRows, RowGroup
from specframe_kernels.decoder.rotary import rope_and_cache
from support.backends import REFERENCE, TRITON
from support.paged import DTYPES, ON_GPU, assert_close, cache_rows, paged_rows, scattered_cache

PAGE_SIZE = 7


@pytest.fixture(params=["split", "nodes apart", "unsplit"])
def any_launch(request, monkeypatch):
    if request.param == "nodes apart":
        monkeypatch.setattr(attention_portable, "_MAX_NODE_PROGRAMS_BESIDE_SPLITS", 0)
    if request.param == "unsplit":  # as in a large batch
        monkeypatch.setattr(attention, "_PROGRAMS_TO_FILL_THE_GPU", 0)


def random_parents(num_nodes, seed=0):
    generator = random.Random(seed)
    return [generator.randint(max(node - 6, -1), node - 1) for node in range(num_nodes)]


def paths_of(parents):
    """For each row, the rows from the root down to it."""
    paths = [[0]]
    for row, parent in enumerate(parents, start=1):
        paths.append([*paths[parent + 1], row])
    return paths


def tree_rows(backend, table, requests):
    """One tree group with a request for each (slot, base, a list of set bits for each row)."""
    rows = [(slot, base, path) for slot, base, paths in requests for path in paths]
    width = len(requests[0][2])
    masks = [sum(1 << bit for bit in path) for _, _, path in rows]
    group = RowGroup(
        starts=backend.tensor(range(0, len(rows) + 1, width)),
        first_row=0,
        num_rows=len(rows),
        max_rows=width,
        ancestors=backend.tensor(masks, torch.uint64).view(torch.int64),
    )
    return PagedRows(
        slots=backend.tensor([slot for slot, _, _ in rows]),
        positions=backend.tensor([base + len(path) - 1 for _, base, path in rows]),
        groups=(group,),
        page_table=table.to(backend.device),
        page_size=PAGE_SIZE,
        kv_indices=backend.tensor([base + path[-1] for _, base, path in rows]),
    )


def visible_indices(requests):
    """For each row of `tree_rows`, its slot and the KV indices of its text."""
    return [
        (slot, [*range(base), *(base + bit for bit in path)])
        for slot, base, paths in requests
        for path in paths
    ]


def dense_attention(queries, cache, table, visible, scale=None, softcap=None):
    """The definition, row by row, in float64. `visible` has each row's (slot, KV indices)."""
    heads, head_dim = queries.shape[1:]
    out = []
    for query, (slot, indices) in zip(queries.double(), visible, strict=True):
        kv = cache[:, :, cache_rows(table[slot], PAGE_SIZE, indices)].double()
        keys, values = kv.repeat_interleave(heads // cache.shape[1], dim=1)
        scores = torch.einsum("hd,hkd->hk", query, keys) * (scale or head_dim**-0.5)
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        out.append(torch.einsum("hk,hkd->hd", scores.softmax(-1), values))
    return torch.stack(out).to(queries.dtype)


TREES = {
    "across a split boundary": [
        (1, 253, paths_of(random_parents(8))),
        (0, 0, paths_of(random_parents(8, seed=1))),
    ],
    "all 64 rows": [(0, 100, paths_of([*range(-1, 59), 2, 59, -1]))],
    "several tiles": [(0, 140, paths_of(random_parents(10)))],
    "draft expansion": [
        (0, 128, [[1, 4, 8], [2, 9], [1, 63]]),
        (1, 62, [[0, 5, 8], [3, 4, 9], [10]]),
    ],
}


@pytest.mark.usefixtures("any_launch")
@pytest.mark.parametrize(
    ("tree", "heads", "window"),
    [
        ("across a split boundary", 1, None),
        ("across a split boundary", 1, 140),
        ("all 64 rows", 1, 20),
        ("several tiles", 7, None),
        ("draft expansion", 2, None),
        ("draft expansion", 2, 2),
    ],
)
def test_a_tree_node_attends_to_its_own_text(backend, tree, heads, window):
    table, cache = scattered_cache([320, 320], PAGE_SIZE, 1, 24, torch.float32)
    visible = [(slot, text[-(window or 0) :]) for slot, text in visible_indices(TREES[tree])]
    queries = torch.randn(len(visible), heads, 24)
    options = {"scale": 0.3, "softcap": 2.0} if window else {}
    rows = tree_rows(backend, table, TREES[tree])
    out = paged_attention(
        queries.to(backend.device), rows, cache.to(backend.device), window, **options
    )
    assert_close([dense_attention(queries, cache, table, visible, **options)], [out.cpu()])


@pytest.mark.usefixtures("any_launch")
def test_the_tiles_of_a_card_with_little_shared_memory_give_the_same_result(monkeypatch):
    monkeypatch.setattr(attention_portable, "shared_memory_bytes", lambda device: 4096)
    requests = [(0, 172, paths_of([-1, 0, 0, 2, 3, 4]))]
    table, cache = scattered_cache([180], PAGE_SIZE, 1, 16, torch.float32)
    queries = torch.randn(7, 3, 16)
    with TRITON.active():
        rows = tree_rows(TRITON, table, requests)
        out = paged_attention(queries.to(TRITON.device), rows, cache.to(TRITON.device))
    assert_close([dense_attention(queries, cache, table, visible_indices(requests))], [out.cpu()])


def test_a_tree_group_shares_a_pass_with_causal_groups(backend):
    table, cache = scattered_cache([150, 150], PAGE_SIZE, 2, 16, torch.float32)
    requests = [(0, 130, paths_of([-1, -1, 1]))]
    tree = tree_rows(backend, table, requests)
    chunk = paged_rows(backend, table, PAGE_SIZE, [(1, 20, 3)])

    def moved(group, first_row):
        return group._replace(starts=group.starts + first_row, first_row=first_row)

    rows = dataclasses.replace(
        chunk,
        slots=torch.cat([chunk.slots, tree.slots, chunk.slots]),
        positions=torch.cat([chunk.positions, tree.positions, chunk.positions]),
        groups=(chunk.groups[0], moved(tree.groups[0], 3), moved(chunk.groups[0], 7)),
    )
    causal = [(1, range(length)) for length in (21, 22, 23)]
    queries = torch.randn(10, 4, 16)
    expected = dense_attention(queries, cache, table, causal + visible_indices(requests) + causal)
    out = paged_attention(queries.to(backend.device), rows, cache.to(backend.device))
    assert_close([expected], [out.cpu()])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.parametrize("head_dim", [32, 64, 128] if ON_GPU else [16])
def test_a_tree_node_gets_the_bits_of_plain_decoding(dtype, window, head_dim, monkeypatch):
    bases = [0, 61, 250, 1000, 4090, 4990] if ON_GPU else [253]
    paths = paths_of(random_parents(63 if ON_GPU else 9))
    requests = [(slot, base, paths) for slot, base in enumerate(bases)]
    table, cache = scattered_cache([base + 64 for base in bases], PAGE_SIZE, 1, head_dim, dtype)
    cache = cache.to(TRITON.device)
    visible = visible_indices(requests)
    queries = torch.randn(len(visible), 3, head_dim).to(TRITON.device, dtype)

    def decode(query, slot, text):
        """With pages of one token, the page table makes a chain of any path."""
        chain = cache_rows(table[slot], PAGE_SIZE, text).int()[None]
        rows = paged_rows(TRITON, chain, 1, [(0, len(text) - 1, 1)])
        return paged_attention(query[None], rows, cache, window)

    # The interpreter multiplies with BLAS, whose own rounding depends on a row's place.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a[..., None].astype(dtype) * b).sum(1))
    with TRITON.active():
        plain = torch.cat(
            [decode(query, *row) for query, row in zip(queries, visible, strict=True)]
        )
        rows = tree_rows(TRITON, table, requests)
        for max_node_programs in (0, 10**6):
            monkeypatch.setattr(
                attention_portable, "_MAX_NODE_PROGRAMS_BESIDE_SPLITS", max_node_programs
            )
            assert torch.equal(paged_attention(queries, rows, cache, window), plain)
        monkeypatch.setattr(attention, "_PROGRAMS_TO_FILL_THE_GPU", 0)  # as in a large batch
        assert torch.equal(paged_attention(queries, rows, cache, window), plain)


@pytest.mark.usefixtures("any_launch")
@pytest.mark.parametrize("window", [None, 4])
def test_a_bidirectional_block_sees_its_later_rows(backend, window):
    requests = [(0, 124, 9), (1, 0, 9)]  # two tiles of rows; the first block crosses a split
    table, cache = scattered_cache([133, 9], PAGE_SIZE, 1, 16, torch.float32)
    visible = [
        (slot, [key for key in range(first + width) if abs(key - position) < (window or 999)])
        for slot, first, width in requests
        for position in range(first, first + width)
    ]
    queries = torch.randn(18, 8, 16)
    rows = paged_rows(backend, table, PAGE_SIZE, requests, is_bidirectional=True)
    out = paged_attention(queries.to(backend.device), rows, cache.to(backend.device), window)
    assert_close([dense_attention(queries, cache, table, visible)], [out.cpu()])


@pytest.mark.usefixtures("any_launch")
@pytest.mark.parametrize("is_bidirectional", [False, True])
def test_a_blocks_rows_can_share_the_first_ones_window(backend, is_bidirectional):
    requests = [(0, 130, 9), (1, 1, 9)]  # two tiles of rows; the first window crosses a split
    table, cache = scattered_cache([139, 10], PAGE_SIZE, 1, 16, torch.float32)
    visible = [
        (slot, list(range(max(first - 4, 0), first + width if is_bidirectional else position + 1)))
        for slot, first, width in requests
        for position in range(first, first + width)
    ]
    queries = torch.randn(18, 8, 16)
    mask = {"is_bidirectional": is_bidirectional, "window_from_start": True}
    rows = paged_rows(backend, table, PAGE_SIZE, requests, **mask)
    out = paged_attention(queries.to(backend.device), rows, cache.to(backend.device), 5)
    assert_close([dense_attention(queries, cache, table, visible)], [out.cpu()])


def test_rope_follows_the_position_and_the_write_follows_the_kv_index(backend):
    table = torch.tensor([[2, 1, 0]], dtype=torch.int32)
    rows = tree_rows(backend, table, [(0, 3, [[0], [0, 1], [0, 2], [0, 2, 9]])]).shifted(2)
    assert rows.positions.tolist() == [5, 6, 6, 7]
    qkv = torch.ones(4, 3, 2, device=backend.device)
    cos_sin_cache = torch.zeros(8, 2, 1, device=backend.device)
    cos_sin_cache[:, 0, 0] = torch.arange(8)  # scales a head by its position
    cache = torch.zeros(2, 1, 3 * PAGE_SIZE, 2, device=backend.device)
    queries = rope_and_cache(qkv, rows, cache, cos_sin_cache, None)
    assert queries[:, 0, 0].tolist() == [5, 6, 6, 7]
    # KV indices 5, 6 and 7; index 14 has no page.
    assert cache.any(dim=(0, 1, 3)).nonzero().flatten().tolist() == [7, 19, 20]
    assert cache[0, 0, [19, 20, 7], 0].tolist() == [5, 6, 6]
    written = torch.zeros_like(cache)
    rows.write(written, queries, qkv[:, 2:])
    assert torch.equal(written, cache)


@pytest.mark.parametrize("writer", ["rope_and_cache", "write"])
@pytest.mark.parametrize("is_tree", [False, True])
@pytest.mark.parametrize(("head", "bad"), [(2, torch.nan), (3, torch.nan), (3, torch.inf)])
def test_a_nan_reaches_only_the_rows_that_see_it(backend, writer, is_tree, head, bad):
    table, cache = scattered_cache([30], PAGE_SIZE, 1, 16, torch.float32)
    cache = cache.to(backend.device)
    if is_tree:
        rows = tree_rows(backend, table, [(0, 20, paths_of([-1, -1, 0, 1]))])
        sees_row_2 = [False, False, True, False, True]
    else:
        rows = paged_rows(backend, table, PAGE_SIZE, [(0, 20, 5)])
        sees_row_2 = [False, False, True, True, True]
    cos_sin_cache = torch.randn(30, 2, 8, device=backend.device)

    def attend(qkv):
        if writer == "write":
            rows.write(cache, qkv[:, 2:3], qkv[:, 3:])
            return paged_attention(qkv[:, :2].contiguous(), rows, cache)
        return paged_attention(rope_and_cache(qkv, rows, cache, cos_sin_cache, None), rows, cache)

    qkv = torch.randn(5, 4, 16, device=backend.device)  # two query heads, a key and a value
    expected = attend(qkv)
    expected[sees_row_2] = torch.nan
    qkv[2, head, 11] = bad
    torch.testing.assert_close(attend(qkv), expected, rtol=0, atol=0, equal_nan=True)


class LargestTensor(TorchDispatchMode):
    num_bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.num_bytes = max(self.num_bytes, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize(("window", "softcap"), [(None, None), (300, 5.0)])
def test_a_long_cpu_prefill_takes_memory_in_proportion_to_its_length(window, softcap):
    largest = []
    for length in (700, 2800):
        table, cache = scattered_cache([length + 9], PAGE_SIZE, 1, 8, torch.float32)
        queries = torch.randn(length, 2, 8)
        rows = paged_rows(REFERENCE, table, PAGE_SIZE, [(0, 9, length)])
        with LargestTensor() as seen:
            out = paged_attention(queries, rows, cache, window, softcap=softcap)
        largest.append(seen.num_bytes)
        sample = [*range(0, length, 47), length - 1]
        visible = [(0, range(row + 10)[-(window or 0) :]) for row in sample]
        expected = dense_attention(queries[sample], cache, table, visible, softcap=softcap)
        assert_close([expected], [out[sample]])
    assert largest[1] < 5 * largest[0]


@pytest.mark.parametrize("head_dims", [(16, 40), (3, 8)])
def test_commit_moves_the_accepted_path_in_every_layer(backend, head_dims):
    table = torch.tensor([[3, 1, 0], [5, 2, 4], [0, 0, 0], [6, 0, 0]], dtype=torch.int32)
    requests = [  # slot, base, path, accepted
        (1, 5, [0, 2, 3, 4, 9], 4),  # destinations that are also sources, across pages
        (0, 2, [0, 1, 5, 10**6, -7], 2),  # junk past the accepted nodes
        (2, 0, [0, 2, 3, 4, 5], 4),  # padding, on page 0
        (3, 5, [0, 3, 4, 5, 6], 3),  # past the request's last page
    ]
    layers = [
        torch.randn(2, 2, 7 * PAGE_SIZE, head_dims[0]).half(),
        torch.randn(2, 1, 8 * PAGE_SIZE, head_dims[1]),
    ]
    expected = [layer.clone() for layer in layers]
    for slot, base, path, accepted in requests:
        for depth in range(accepted + 1):
            source, to = cache_rows(table[slot], PAGE_SIZE, [base + path[depth], base + depth])
            if to >= PAGE_SIZE:
                for after, before in zip(expected, layers, strict=True):
                    after[:, :, to] = before[:, :, source]

    kv = KVLayers([layer.to(backend.device) for layer in layers])
    slots, base, path, num_accepted = map(backend.tensor, zip(*requests, strict=True))
    commit_kv(
        kv,
        page_table=table.to(backend.device),
        page_size=PAGE_SIZE,
        slots=slots,
        base=base,
        path=path,
        num_accepted=num_accepted,
    )
    for layer, after in zip(kv.layers, expected, strict=True):
        assert torch.equal(layer.cpu(), after)


@pytest.mark.parametrize(
    ("parents", "meant"),
    [
        ([[-1, 0, 0, -1, 2], [-1, 1, 4, -5, 70]], [[-1, 0, 0, -1, 2], [-1] * 5]),
        ([list(range(-1, 62))], None),
        ([[]], None),
    ],
)
def test_tree_attention_takes_parents_and_context_lengths(backend, parents, meant):
    lengths = [131, 1][: len(parents)]
    requests = [(n, lengths[n] - 1, paths_of(each)) for n, each in enumerate(meant or parents)]
    table, cache = scattered_cache([200] * len(parents), PAGE_SIZE, 1, 16, torch.float32)
    queries = torch.randn(len(parents), len(parents[0]) + 1, 1, 16)
    out = tree_attention(
        queries.to(backend.device),
        cache.unflatten(2, (-1, PAGE_SIZE)).to(backend.device),
        table.to(backend.device),
        backend.tensor(lengths),
        backend.tensor(parents, torch.int64),
    )
    expected = dense_attention(queries.flatten(0, 1), cache, table, visible_indices(requests))
    assert_close([expected.view_as(queries)], [out.cpu()])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"queries": torch.zeros(1, 65, 4, 8)}, "1 to 64 rows"),
        ({"queries": torch.zeros(1, 3, 3, 8)}, "got 3 for 2"),
        ({"kv_cache": torch.zeros(2, 2, 1, 4, 8).half()}, "kv_cache must have dtype"),
        ({"parents": torch.zeros(1, 3).int()}, r"parents must have shape \[1, 2\]"),
        ({"context_lens": torch.ones(1)}, "context_lens must have dtype"),
        ({"sliding_window": 0}, "sliding_window must be positive"),
    ],
)
def test_tree_attention_names_a_bad_argument(change, message):
    arguments = {
        "queries": torch.zeros(1, 3, 4, 8),
        "kv_cache": torch.zeros(2, 2, 1, 4, 8),
        "page_table": torch.zeros(1, 1).int(),
        "context_lens": torch.ones(1).int(),
        "parents": torch.tensor([[-1, 0]]),
    }
    with pytest.raises((TypeError, ValueError), match=message):
        tree_attention(**(arguments | change))
