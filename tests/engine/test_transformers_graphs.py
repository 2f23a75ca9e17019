"""CUDA graphs on the transformers backend, and the trial that decides on them."""

import logging
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.gemma3.modeling_gemma3 import Gemma3MLP

from specframe import Checkpoint, PagedRows, SamplingParams
from specframe.core.cache_spec import KVShape
from specframe.models.transformers_backend import attention
from specframe.models.transformers_backend.model import _load
from specframe_kernels.launch import is_hopper
from support.backends import on_both
from support.graphs import WITH_GRAPHS
from support.models import OTHER_FAMILIES, ids, random_prompts, save_tiny_model, tiny_llm

PROMPTS = random_prompts([19, 4, 11, 40, 1])
GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
SEEDED = SamplingParams(max_tokens=12, seed=1, ignore_eos=True, logprobs=3)
FAMILIES = OTHER_FAMILIES | {
    "gpt2": OTHER_FAMILIES["gpt2"] | {"pad_token_id": 0},  # which it looks for among the ids
    "phi3": {"pad_token_id": 0},
    "mixtral": {"num_local_experts": 4},
    "jetmoe": {"num_local_experts": 4, "kv_channels": 8},
}
DENSE = ["gemma3_text", "gemma2", "phi3", "gpt2"]
# Small limits, since every batch size and prefill size is captured at start-up.
SMALL = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 32, "num_pages": 40}
ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)
GEMMA_SHAPE = Path(__file__).parents[2] / "benchmarks" / "shapes" / "gemma-3-1b"


@pytest.fixture
def reasons(caplog):
    """Gives the log lines so far that say why a model runs without graphs."""
    caplog.set_level(logging.DEBUG, logger="specframe")
    return lambda: [line for line in caplog.messages if "without CUDA graphs" in line]


def save_family(folder, family, **overrides):
    return save_tiny_model(folder, family, **FAMILIES[family], **overrides)


def with_graphs(folder, device, **settings):
    """Real graphs on a GPU, and their imitation on the CPU."""
    platform = WITH_GRAPHS if device == "cpu" else None
    return tiny_llm(folder, device=device, platform=platform, **SMALL | settings)


def drafting_for_itself(folder):
    """Trees, whose nodes' KV indices are not their positions."""
    return {"method": "draft_target", "model": folder, "max_total_draft_tokens": 5}


@pytest.mark.parametrize("device", ["cpu", ON_GPU])
@pytest.mark.parametrize("family", DENSE)
def test_graphs_give_the_eager_text(tmp_path, reasons, family, device):
    folder = save_family(tmp_path, family)
    eager = tiny_llm(folder, device=device, enforce_eager=True, **SMALL)
    greedy = eager.generate(PROMPTS, GREEDY)
    seeded = eager.generate(PROMPTS, SEEDED)
    for speculative in (None, drafting_for_itself(folder)):
        llm = with_graphs(folder, device, k=2, speculative=speculative)
        assert llm._engine.runner.graphs is not None
        assert llm._engine.spec.device_drafters.capturable
        assert ids(llm.generate(PROMPTS, GREEDY)) == ids(greedy)
        outputs = llm.generate(PROMPTS, SEEDED)
        assert ids(outputs) == ids(seeded)
        for ours, expected in zip(outputs[0].logprobs, seeded[0].logprobs, strict=True):
            assert ours == pytest.approx(expected, abs=1e-3)
    assert all(output.stats.accepted for output in outputs)
    assert reasons() == []


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gemma3_text", "mixtral", "deepseek_v3"])
def test_replays_equal_eager_launches_in_bfloat16(tmp_path, reasons, family):
    """cuBLAS rounds by the batch's shape, so the eager launches are padded as the graphs are."""
    if not is_hopper(torch.device("cuda", 0)):
        pytest.skip("experts are captured on Hopper only")
    folder = save_family(tmp_path, family, initializer_range=0.1)
    replayed = with_graphs(folder, "cuda", dtype="bfloat16")
    launched = tiny_llm(
        folder, device="cuda", platform=WITH_GRAPHS, **SMALL | {"dtype": "bfloat16"}
    )
    assert reasons() == []
    assert replayed._engine.runner.graphs is not None
    for params in (GREEDY, SEEDED):
        assert ids(replayed.generate(PROMPTS, params)) == ids(launched.generate(PROMPTS, params))


@pytest.mark.parametrize("device", ["cpu", ON_GPU])
@pytest.mark.parametrize(
    ("family", "reason"),
    [("mixtral", "except in bfloat16 on Hopper"), ("jetmoe", "reads a tensor on the host")],
)
def test_one_line_says_why_a_model_has_no_graphs(tmp_path, reasons, family, reason, device):
    folder = save_family(tmp_path, family)
    llm = with_graphs(folder, device)
    assert llm._engine.runner.graphs is None
    [line] = reasons()
    assert folder in line
    assert reason in line
    assert line.startswith("[warning]" if device == "cuda" else "[debug]")
    assert ids(llm.generate(PROMPTS, SEEDED)) == ids(tiny_llm(folder).generate(PROMPTS, SEEDED))


def random_gemma(folder, device):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 300}
    transformers.AutoConfig.for_model("gemma3_text", head_dim=16, **sizes).save_pretrained(folder)
    return with_graphs(folder, device, load_format="dummy", max_model_len=64)


def on_gpu(*values):
    return pytest.param("cuda", *values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("device", "call", "reason"),
    [
        ("cpu", lambda x: x.sum().item(), "reads a tensor on the host"),
        ("cpu", lambda x: x.shape[1] == 1 and x.tolist(), "reads a tensor on the host"),
        ("cpu", lambda x: x.shape[1] > 1 and x[x > 0], "makes a shape that depends on values"),
        ("cpu", lambda x: torch.tensor(2.0, device=x.device), "copies a list or a number"),
        ("cpu", lambda x: x.to("meta"), "between the host and the device"),
        on_gpu(lambda x: x.sum().item(), "reads a tensor on the host"),
        on_gpu(lambda x: torch.ones(2).to(x.device, non_blocking=True), "between the host and"),
        on_gpu(lambda x: x.histc(4), "waits for the device"),  # to read the range, inside torch
    ],
)
def test_the_trial_finds_what_a_graph_cannot_hold(
    tmp_path, monkeypatch, reasons, device, call, reason
):
    forward = Gemma3MLP.forward

    def with_call(self, hidden):
        if not hidden.is_meta:
            call(hidden)
        return forward(self, hidden)

    monkeypatch.setattr(Gemma3MLP, "forward", with_call)
    assert random_gemma(tmp_path, device)._engine.runner.graphs is None
    [line] = reasons()
    assert reason in line

    monkeypatch.undo()  # nothing was captured, so nothing is spoilt
    assert random_gemma(tmp_path, device)._engine.runner.graphs is not None


@pytest.mark.parametrize("head_dim", [12, 7])
@pytest.mark.parametrize("has_kv_indices", [False, True])
def test_the_kernel_writes_keys_and_values_as_they_are(head_dim, has_kv_indices):
    query, key, value = torch.randn(3, 1, 2, 6, head_dim)
    spec = attention.AttentionSpec(
        kv_shape=KVShape(num_heads=2, head_dim=head_dim), sliding_window=None
    )

    def attend(backend):
        rows = PagedRows.whole_texts(2, 3, torch.device(backend.device))
        rows.page_table[1, 2] = 0  # the last row has no page
        if has_kv_indices:
            rows = replace(rows, kv_indices=2 - rows.positions)
        [cache] = attention.scratch_kv_layers(rows, [spec], torch.float32)
        heads = [each.to(backend.device) for each in (query, key, value[..., :4])]
        with attention.attending(rows, [spec], [cache]):
            return cache, attention._attend(None, *heads, None)[0]

    expected, actual = on_both(attend)
    assert torch.equal(actual[0], expected[0])
    assert actual[0].any(dim=(0, 1, 3)).tolist() == [False, *[True] * 5, False]
    torch.testing.assert_close(actual[1], expected[1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", ["meta", ON_GPU])
def test_random_weights_are_made_on_the_device(device):
    checkpoint = Checkpoint(GEMMA_SHAPE, random_weights=True)
    model = _load(checkpoint, torch.bfloat16, torch.device(device, 0))
    kinds = {(each.device.type, each.dtype) for each in model.parameters()}
    assert kinds == {(device, torch.bfloat16)}
    assert model.num_parameters() == 999_885_952  # as published for Gemma 3 1B


@pytest.mark.gpu
def test_random_weights_on_a_gpu_repeat_and_leave_its_generator_alone(tmp_path):
    embeddings = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        state = torch.cuda.get_rng_state()
        model = random_gemma(tmp_path, "cuda")._engine.runner.model
        assert torch.equal(torch.cuda.get_rng_state(), state)
        embeddings.append(model.embed(torch.arange(300, device="cuda")))
    assert torch.equal(*embeddings)
