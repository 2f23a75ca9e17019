"""Families outside the native decoder."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import masking_utils

from specframe import SamplingParams, SpecframeError
from specframe.models.transformers_backend import attention
from support.drafters import Oracle
from support.heads import save_untrained_head
from support.models import (
    OTHER_FAMILIES,
    VOCAB,
    assert_all_pages_free,
    ids,
    random_prompts,
    save_tiny_model,
    tiny_llm,
    tiny_model,
)

PROMPTS = random_prompts([19, 4, 11])
SEEDED = SamplingParams(max_tokens=12, seed=1, ignore_eos=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", OTHER_FAMILIES)
@torch.no_grad()
def test_logits_match_transformers_and_drafters_change_nothing(tmp_path, family, device):
    folder = save_tiny_model(tmp_path, family, **OTHER_FAMILIES[family])
    settings = {"device": device, "dtype": "float32", "page_size": 4, "num_pages": 12}
    settings["max_num_batched_tokens"] = 16
    every_id = SamplingParams(max_tokens=12, seed=1, ignore_eos=True, logprobs=VOCAB)
    plain = tiny_llm(folder, **settings).generate(PROMPTS, every_id)
    model = tiny_model(family, **OTHER_FAMILIES[family])
    model.set_attn_implementation("eager")
    for prompt, output in zip(PROMPTS, plain, strict=True):
        logits = model(torch.tensor([prompt + output.token_ids])).logits[0, len(prompt) - 1 : -1]
        actual = torch.tensor([[row[token] for token in range(VOCAB)] for row in output.logprobs])
        torch.testing.assert_close(actual, logits.log_softmax(-1), atol=5e-4, rtol=0)

    for drafter, speculative in [
        (Oracle(PROMPTS, plain, 0.6), None),
        (None, {"method": "draft_target", "model": folder}),
    ]:
        llm = tiny_llm(folder, drafter, speculative=speculative, **settings)
        outputs = llm.generate(PROMPTS, SEEDED)
        assert ids(outputs) == ids(plain)
        assert_all_pages_free(llm)
    assert all(output.stats.accepted == output.stats.drafted > 0 for output in outputs)


@torch.no_grad()
def assert_logprobs_match(llm, model, prompts):
    params = SamplingParams(max_tokens=3, seed=1, ignore_eos=True, logprobs=VOCAB)
    for prompt, output in zip(prompts, llm.generate(prompts, params), strict=True):
        logits = model(torch.tensor([prompt + output.token_ids])).logits[0, len(prompt) - 1 : -1]
        actual = torch.tensor([[row[token] for token in range(VOCAB)] for row in output.logprobs])
        torch.testing.assert_close(actual, logits.log_softmax(-1), atol=2e-3, rtol=0)


QWEN2_MOE = {
    "num_experts": 4,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "use_sliding_window": True,
}


@pytest.mark.parametrize(
    ("family", "options", "window"),
    [
        ("qwen2_moe", QWEN2_MOE, 8),
        ("phimoe", {"num_local_experts": 4}, 8),
        ("phimoe", {"num_local_experts": 4}, 2047),
    ],
)
def test_a_window_that_only_the_mask_gives_is_applied(tmp_path, family, options, window):
    options = options | {"sliding_window": window, "max_position_embeddings": 131072}
    save_tiny_model(tmp_path, family, **options)
    llm = tiny_llm(tmp_path, dtype="float32", max_model_len=4096)
    prompts = random_prompts([window + window // 8 + 10, 4])
    assert_logprobs_match(llm, tiny_model(family, **options), prompts)


GEMMA3N = {
    "intermediate_size": [48, 40],
    "layer_types": ["sliding_attention", "full_attention"],
    "num_kv_shared_layers": 0,
    "head_dim": 8,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 8,
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 6,
    "head_dim": 8,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 8,
}


@pytest.mark.parametrize(
    "options",
    [{"num_kv_shared_layers": 2}, {"attention_k_eq_v": True, "num_global_key_value_heads": 1}],
)
def test_layers_of_different_sizes_run_as_target_and_as_draft_model(tmp_path, options):
    folder = save_tiny_model(tmp_path, "gemma4_text", **GEMMA4, **options)
    model = tiny_model("gemma4_text", **GEMMA4, **options)
    assert_logprobs_match(tiny_llm(folder, dtype="float32"), model, PROMPTS)
    llm = tiny_llm(folder, speculative={"method": "draft_target", "model": folder})
    assert all(o.stats.accepted == o.stats.drafted > 0 for o in llm.generate(PROMPTS, SEEDED))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma4_text", GEMMA4),
        ("gemma3n_text", GEMMA3N),
        ("modernbert-decoder", {"pad_token_id": 0, "bos_token_id": 1}),
    ],
)
def test_a_head_reads_auxiliary_hidden_states(tmp_path, family, options):
    folder = save_tiny_model(tmp_path / "target", family, **options)
    head = save_untrained_head("eagle3", folder, tmp_path / "head")
    outputs = tiny_llm(folder, speculative={"method": "eagle3", "model": head}).generate(
        PROMPTS, SEEDED
    )
    assert ids(outputs) == ids(tiny_llm(folder).generate(PROMPTS, SEEDED))
    assert all(output.stats.drafted for output in outputs)


def save_multimodal(folder, text_family, is_tied=False):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.Mistral3Config(
        text_config=tiny_model(text_family, head_dim=8, pad_token_id=0).config,
        vision_config=vision | {"num_attention_heads": 2, "image_size": 28, "patch_size": 14},
        image_token_index=VOCAB,
        tie_word_embeddings=is_tied,
    )
    model = transformers.Mistral3ForConditionalGeneration(config).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("text_family", ["mistral", "ministral3"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_the_text_model_of_a_multimodal_checkpoint_runs(tmp_path, text_family, is_tied):
    model = save_multimodal(tmp_path, text_family, is_tied)
    weights = tmp_path / "model.safetensors"
    assert "language_model.model.embed_tokens.weight" in load_file(weights)
    assert_logprobs_match(tiny_llm(tmp_path, dtype="float32"), model, PROMPTS)

    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert "model.language_model.embed_tokens.weight" in tensors
    save_file(tensors, weights, metadata={"format": "pt"})
    assert_logprobs_match(tiny_llm(tmp_path, dtype="float32"), model, PROMPTS)


def test_a_quantized_multimodal_checkpoint_is_refused_before_weights_load(tmp_path):
    save_multimodal(tmp_path, "ministral3")
    (tmp_path / "model.safetensors").unlink()
    path = tmp_path / "config.json"
    quantized = {"quantization_config": {"quant_method": "fp8"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | quantized))
    with pytest.raises(SpecframeError, match="quantized weights"):
        tiny_llm(tmp_path)


def test_learned_positions_are_not_overrun_near_the_limit(tmp_path):
    folder = save_tiny_model(tmp_path, "gpt2", max_position_embeddings=16, **OTHER_FAMILIES["gpt2"])
    llm = tiny_llm(folder, speculative={"method": "draft_target", "model": folder})
    assert ids(llm.generate(PROMPTS[2:], SEEDED)) == ids(
        tiny_llm(folder).generate(PROMPTS[2:], SEEDED)
    )


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("mamba", "'mamba', whose recurrent state"),
        ("bloom", "does not let us replace"),
        ("t5", "not a causal language model"),
        ("doge", "an attention mask of its own"),
        ("gpt_oss", "attention sinks"),
        ("bert", "neither causal nor a sliding window"),
        ("roberta", "positions that depend on the token ids"),
    ],
)
def test_a_family_that_cannot_run_is_refused_by_name(tmp_path, family, message):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(SpecframeError, match=message):
        tiny_llm(tmp_path)


def test_a_mask_that_departs_from_a_window_only_far_out_is_refused(tmp_path, monkeypatch):
    def in_chunks(size):
        return lambda batch, head, query, key: (key <= query) & (key // size == query // size)

    monkeypatch.setattr(masking_utils, "sliding_window_causal_mask_function", in_chunks)
    transformers.AutoConfig.for_model("phimoe", sliding_window=4096).save_pretrained(tmp_path)
    with pytest.raises(SpecframeError, match="neither causal nor a sliding window"):
        tiny_llm(tmp_path)


def test_a_model_that_we_would_run_wrong_is_refused(tmp_path, monkeypatch):
    attend = attention.paged_attention
    monkeypatch.setattr(attention, "paged_attention", lambda *a, **_: attend(*a))
    with pytest.raises(SpecframeError, match="its logits differ from transformers'"):
        tiny_llm(save_tiny_model(tmp_path, "gemma2", **OTHER_FAMILIES["gemma2"]))


def test_random_weights_need_only_a_config(tmp_path):
    tiny_model("gpt2").config.save_pretrained(tmp_path)
    first, second = (tiny_llm(tmp_path, load_format="dummy") for _ in range(2))
    assert first.generate(PROMPTS, SEEDED) == second.generate(PROMPTS, SEEDED)
