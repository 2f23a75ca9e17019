"""The native mixtures of experts."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from specframe import Checkpoint, SamplingParams, SpecframeError
from specframe.layers import moe
from specframe.layers.parameters import ParameterLoader
from specframe.model_loader.model_config import mlp_size_of
from specframe.models.experts import qwen_experts
from specframe.models.llama import LlamaLayers
from support.agreement import assert_logprobs_match, assert_reproducible_in_bf16
from support.drafters import Oracle
from support.graphs import WITH_GRAPHS
from support.models import (
    NATIVE_MIXTURES,
    OTHER_FAMILIES,
    ids,
    random_prompts,
    save_tiny_model,
    tiny_llm,
    tiny_model,
)

PROMPTS = random_prompts([19, 4, 11])
PROMPTS.append([*PROMPTS[0], 5])  # for the prefix cache
SEEDED = SamplingParams(max_tokens=12, seed=1, ignore_eos=True)
# Prompts are chunked, requests are preempted, and slots are used again.
TIGHT = {"page_size": 4, "num_pages": 12, "max_num_batched_tokens": 16, "max_num_seqs": 3}


@pytest.fixture(scope="module", params=NATIVE_MIXTURES)
def mixture(request, tmp_path_factory):
    family = request.param
    return save_tiny_model(tmp_path_factory.mktemp(family), family, **NATIVE_MIXTURES[family])


def test_logprobs_match_transformers(mixture):
    model = transformers.AutoModelForCausalLM.from_pretrained(mixture)
    assert_logprobs_match(tiny_llm(mixture, dtype="float32", **TIGHT), model, PROMPTS)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 5}),
        ("glm4_moe", {"norm_topk_prob": False, "use_qk_norm": False, "n_shared_experts": 2}),
    ],
)
def test_a_familys_options_are_honoured(tmp_path, family, options):
    options = NATIVE_MIXTURES[family] | options
    llm = tiny_llm(save_tiny_model(tmp_path, family, **options), dtype="float32")
    assert_logprobs_match(llm, tiny_model(family, **options), PROMPTS[:1])


def test_drafters_and_graphs_do_not_change_the_text(mixture):
    plain = tiny_llm(mixture).generate(PROMPTS, SEEDED)
    for accuracy in (1.0, 0.5, 0.0):
        llm = tiny_llm(mixture, Oracle(PROMPTS, plain, accuracy), platform=WITH_GRAPHS, **TIGHT)
        outputs = llm.generate(PROMPTS, SEEDED)
        assert ids(outputs) == ids(plain)
        assert any(output.stats.accepted for output in outputs) == (accuracy > 0)


def test_stacked_experts_are_found_module_by_module(tmp_path):
    options = NATIVE_MIXTURES["qwen3_moe"] | {"mlp_only_layers": []}
    save_tiny_model(tmp_path, "qwen3_moe", **options)
    model = tiny_model("qwen3_moe", **options)
    prefix = "model.layers.1.mlp.experts."
    tensors = load_file(tmp_path / "model.safetensors")
    assert "model.layers.0.mlp.experts.0.up_proj.weight" in tensors
    tensors = {name: value.clone() for name, value in tensors.items() if prefix not in name}
    tensors |= model.model.layers[1].mlp.experts.state_dict(prefix=prefix)
    save_file(tensors, tmp_path / "model.safetensors")
    assert_logprobs_match(tiny_llm(tmp_path, dtype="float32"), model, PROMPTS[:1])


@torch.no_grad()
def test_a_gated_shared_expert_matches_transformers(tmp_path, backend):
    """Qwen2-MoE's block is the one that Qwen3.5 and Qwen3-Next use."""
    options = OTHER_FAMILIES["qwen2_moe"] | {"norm_topk_prob": True}
    checkpoint = Checkpoint(save_tiny_model(tmp_path, "qwen2_moe", **options))
    device = torch.device(backend.device)
    load = ParameterLoader(checkpoint, dtype=torch.float32, device=device, reproducible=False)
    family = LlamaLayers(checkpoint.config, load, num_positions=8)
    mlp = qwen_experts(family, "model.layers.1.mlp", renormalize=True, shared_expert_size=24)
    rows = torch.randn(5, 32)
    expected = tiny_model("qwen2_moe", **options).model.layers[1].mlp(rows[None])[0]
    torch.testing.assert_close(mlp(rows.to(device)).cpu(), expected, atol=1e-4, rtol=0)


def test_random_weights_spread_a_prompts_rows_over_the_experts(tmp_path, monkeypatch):
    sizes = {"hidden_size": 512, "head_dim": 256, "num_hidden_layers": 6, "vocab_size": 300}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 1, "moe_intermediate_size": 4}
    config = transformers.Qwen3MoeConfig(**sizes, num_experts=64, num_experts_per_tok=4)
    config.save_pretrained(tmp_path)
    choices = []
    apply_experts = moe.apply_experts

    def watched(rows, experts, *weights):
        choices.append(experts)
        return apply_experts(rows, experts, *weights)

    monkeypatch.setattr(moe, "apply_experts", watched)
    llm = tiny_llm(tmp_path, load_format="dummy", max_model_len=64)
    # Without prompt logprobs, the last layer's experts would get one row.
    llm.generate(random_prompts([48]), SamplingParams(max_tokens=1, prompt_logprobs=0))
    # Sixteen rows that choose independently touch 64 * (1 - (15 / 16) ** 16) = 41 experts.
    assert min(len(experts[-16:].unique()) for experts in choices) >= 34


@pytest.mark.parametrize(
    ("family", "expected"),
    [("qwen3_5_moe_text", 9 * 512), ("glm4_moe", 9 * 1408), ("mixtral", 2 * 14336)],
)
def test_the_mlp_size_counts_every_expert_that_a_row_visits(family, expected):
    assert mlp_size_of(transformers.AutoConfig.for_model(family)) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts_per_tok": 9}, "num_experts_per_tok .* is 9, and must be from 1 to 8"),
        ({"n_group": 5}, "n_group 5 equal groups of its 12 experts"),
        ({"moe_intermediate_size": 8}, re.escape("has shape [16, 32]")),
    ],
)
def test_a_config_that_does_not_fit_is_explained(tmp_path, changes, message):
    save_tiny_model(tmp_path, "glm4_moe", **NATIVE_MIXTURES["glm4_moe"])
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(SpecframeError, match=message):
        tiny_llm(tmp_path)


@pytest.mark.gpu
def test_graphs_and_eager_give_the_cpus_text(mixture):
    plain = tiny_llm(mixture).generate(PROMPTS, SEEDED)
    itself = {"method": "draft_target", "model": mixture}
    for enforce_eager in (False, True):
        settings = {"device": "cuda", "dtype": "float32", "enforce_eager": enforce_eager}
        llm = tiny_llm(mixture, speculative=itself, **settings)
        assert (llm._engine.runner.graphs is None) == enforce_eager
        for _ in ("capture", "replay"):
            assert ids(llm.generate(PROMPTS, SEEDED)) == ids(plain)


@pytest.mark.gpu
def test_reproducible_holds_in_bf16(mixture):
    assert_reproducible_in_bf16(mixture)
