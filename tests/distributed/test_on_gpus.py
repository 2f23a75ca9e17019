"""What one GPU can show of tensor parallelism, and the real thing where there are two."""

import gc
from dataclasses import replace
from unittest import mock

import pytest
import torch

from specframe import SamplingParams
from specframe.distributed import groups
from specframe.engine import build
from specframe.layers.collectives import sum_in_rank_order
from support.heads import save_untrained_head
from support.models import ids, random_prompts, tiny_llm

pytestmark = pytest.mark.gpu

PROMPTS = random_prompts([23, 1, 9])
SEEDED = SamplingParams(max_tokens=20, seed=1, ignore_eos=True)
SMALL = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 32, "num_pages": 40}
NEEDS_TWO = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture
def tree(tiny, tmp_path):
    head = save_untrained_head("eagle3", tiny, tmp_path)
    return {"method": "eagle3", "model": head, "max_total_draft_tokens": 7}


@pytest.mark.parametrize("device", ["cuda:0", pytest.param("cuda", marks=NEEDS_TWO)])
def test_two_ranks_give_the_text_of_one(tiny, tree, device):
    expected = ids(tiny_llm(tiny, device="cuda", **SMALL).generate(PROMPTS, SEEDED))
    llm = tiny_llm(tiny, speculative=tree, device=device, tensor_parallel_size=2, **SMALL)
    assert (llm._engine.runner.graphs is None) == (device == "cuda:0")
    for _ in ("compile", "capture", "replay"):
        assert ids(llm.generate(PROMPTS, SEEDED)) == expected


@pytest.fixture
def group_of_one():
    """A context in which a new engine gets an NCCL group."""
    store = groups.serve_store(groups.LOOPBACK)
    resolve = build.resolve_target

    def resolve_with_group(settings):
        mapping = groups.join_group(
            groups.StoreAddress(groups.LOOPBACK, store.port),
            name="one",
            rank=0,
            size=1,
            device=torch.device("cuda", 0),
            uses_nccl=True,
        )
        return replace(resolve(settings), mapping=mapping)

    return mock.patch.object(build, "resolve_target", resolve_with_group)


@pytest.mark.parametrize("reproducible", [False, True])
def test_graphs_hold_nccl_calls_in_a_group_of_one(tiny, tree, reproducible, group_of_one, capfd):
    settings = SMALL | {"device": "cuda", "reproducible": reproducible}
    prompts = PROMPTS[:1]  # a prefill of more would have no graph
    expected = ids(tiny_llm(tiny, **settings).generate(prompts, SEEDED))
    speculative = tree | {"adaptive": False}
    with group_of_one:
        llm = tiny_llm(tiny, speculative=speculative, enable_prefix_caching=False, **settings)
    partial = torch.randn(512, 1024, device="cuda")  # large enough to be added up in slices
    assert torch.equal(sum_in_rank_order(partial, llm._engine.runner._mapping), partial)
    counts = []
    for _ in ("compile", "capture", "capture the rest", "replay"):
        with mock.patch("torch.distributed.broadcast", wraps=torch.distributed.broadcast) as calls:
            assert ids(llm.generate(prompts, SEEDED)) == expected
        counts.append(calls.call_count)
    assert counts[0] > counts[-1] == 0  # in the end, no collective is launched from Python

    del llm
    gc.collect()
    assert "destroy_process_group" not in capfd.readouterr().err
