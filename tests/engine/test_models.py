import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from specframe import LLM, Drafter, Drafts, SamplingParams, SpecframeError, SpecMetadata
from specframe.registry import defaults
from support.drafters import Oracle
from support.models import EOS, VOCAB, ids, random_prompts, save_tiny_model, tiny_llm, tiny_model

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
        ("mistral", {"sliding_window": 7}),
        ("qwen2", {"rope_parameters": YARN_ROPE}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        ("qwen3", {"head_dim": 24, "num_key_value_heads": 1}),
    ],
)
def test_logits_match_transformers(tmp_path, backend, family, options):
    folder = save_tiny_model(tmp_path, family, shard="30KB", **options)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    llm = tiny_llm(
        folder, device=backend.device, dtype="float32", max_num_batched_tokens=13, max_num_seqs=1
    )
    (prompt,) = random_prompts([20])
    params = SamplingParams(max_tokens=3, seed=0, logprobs=VOCAB, ignore_eos=True)
    if backend.is_triton and backend.device == "cpu":  # listing every id is slow in the interpreter
        params = SamplingParams(max_tokens=3, seed=0, logprobs=4, ignore_eos=True)
    (output,) = llm.generate([prompt], params)
    with torch.no_grad():
        logits = tiny_model(family, **options)(torch.tensor([prompt + output.token_ids])).logits
    for actual, expected in zip(output.logprobs, logits[0, 19:-1].log_softmax(-1), strict=True):
        assert list(actual.values()) == pytest.approx(expected[list(actual)].tolist(), abs=2e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_taps_are_transformers_hidden_states(tmp_path, monkeypatch, family):
    folder = save_tiny_model(tmp_path, family)
    seen = []

    class Watcher(Drafter):
        def draft(self, batch):
            return Drafts(batch.slots[:, None])

        def run(self, outcome):
            seen.append(outcome)

    tapped = SpecMetadata(num_speculative_tokens=1, tapped_layers=(1, 0))
    monkeypatch.setattr(defaults, "SpecMetadata", lambda **_: tapped)
    (prompt,) = random_prompts([9])
    tiny_llm(folder, Watcher, dtype="float32").generate([prompt], SamplingParams(max_tokens=1))
    states = tiny_model(family)(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    torch.testing.assert_close(seen[0].taps, torch.cat([states[1], states[0]], dim=-1)[0])
    torch.testing.assert_close(seen[0].hidden, states[2][0], atol=1e-4, rtol=1e-4)


def test_the_kernels_run_a_whole_speculative_engine(tiny, backend):
    prompts, params = random_prompts([3, 11]), SamplingParams(max_tokens=7, seed=2, top_k=20)
    plain = tiny_llm(tiny, dtype="float64").generate(prompts, params)
    settings = {"device": backend.device, "dtype": "float32", "page_size": 4}
    llm = tiny_llm(tiny, Oracle(prompts, plain, 0.7), k=3, max_num_batched_tokens=8, **settings)
    outputs = llm.generate(prompts, params)
    assert ids(outputs) == ids(plain)
    assert sum(output.stats.accepted for output in outputs) > 0


def change_config(folder, **changes):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "no_such_family"}, "no_such_family"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "RoPE type 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"is_causal": False}, "bidirectional attention"),
    ],
)
def test_a_missing_feature_is_refused_by_name_before_weights_load(tmp_path, changes, message):
    change_config(save_tiny_model(tmp_path), **changes)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(SpecframeError, match=message):
        tiny_llm(tmp_path)


@pytest.mark.parametrize("source", ["generation_config.json", "config.json"])
@pytest.mark.parametrize("listed", [7, [7, 9]])
def test_the_tokenizers_eos_ends_a_request_too(tmp_path, source, listed):
    save_tiny_model(tmp_path, eos_token_id=listed)
    if source == "config.json":
        (tmp_path / "generation_config.json").unlink()
    llm = tiny_llm(tmp_path)
    for token, reason in [(EOS, "stop"), (7, "stop"), (8, "length")]:
        params = SamplingParams(max_tokens=4, logit_bias={token: 300.0})
        assert llm.generate([[5]], params)[0].finish_reason == reason
    params = SamplingParams(max_tokens=4, logit_bias={EOS: 300.0}, ignore_eos=True)
    assert llm.generate([[5]], params)[0].token_ids == [EOS] * 4
    params = SamplingParams(max_tokens=4, logit_bias={EOS: 300.0}, min_tokens=3)
    assert EOS not in llm.generate([[5]], params)[0].token_ids[:3]


def test_damaged_checkpoints_are_explained(tmp_path):
    weights = Path(save_tiny_model(tmp_path)) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    for damaged, message in [
        (tensors | {"model.layers.1.mlp.up_proj.bias": torch.ones(48)}, "does not call for"),
        (tensors | {"model.norm.weight": torch.ones(5)}, r"has shape \[5\]"),
        ({k: v for k, v in tensors.items() if "lm_head" not in k}, "lacks the tensor lm_head"),
    ]:
        save_file(damaged, weights)
        with pytest.raises(SpecframeError, match=message):
            tiny_llm(tmp_path)
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(SpecframeError, match="damaged or incomplete"):
        tiny_llm(tmp_path)
    with pytest.raises(SpecframeError, match="is not a folder"):
        tiny_llm(tmp_path / "nowhere")


def test_random_weights_need_only_a_config(tmp_path):
    tiny_model().config.save_pretrained(tmp_path)
    params = SamplingParams(max_tokens=5, temperature=0, ignore_eos=True)
    first, second = (LLM(tmp_path, load_format="dummy", max_num_seqs=1) for _ in range(2))
    (output,) = first.generate([[1, 2]], params)
    assert len(output.token_ids) == 5
    assert [output] == second.generate([[1, 2]], params)
    with pytest.raises(SpecframeError, match="a text prompt needs a tokenizer"):
        first.generate(["hello"])
    with pytest.raises(SpecframeError, match=r"lacks model\.safetensors"):
        LLM(tmp_path)
