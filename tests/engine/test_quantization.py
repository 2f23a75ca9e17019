"""Quantised checkpoints, against transformers on their dequantised twins."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from specframe import Checkpoint, SamplingParams, SpecframeError
from specframe.layers.linear import QuantizedMethod, SplitMethod, UnquantizedMethod
from specframe.layers.quantization import slabs
from specframe.models.memory import min_weight_bytes
from specframe.models.registry import load_model
from support.agreement import assert_logprobs_match, assert_reproducible_in_bf16
from support.drafters import Oracle
from support.hybrids import save_hybrid
from support.live_bytes import LiveBytes
from support.models import (
    NATIVE_MIXTURES,
    ids,
    random_prompts,
    save_tiny_model,
    tiny_llm,
    tiny_model,
)
from support.quantized import (
    INT4,
    LAYOUTS,
    SIZES,
    compressed_tensors,
    read_checkpoint,
    save_quantized,
    write_checkpoint,
)

PROMPTS = random_prompts([19, 4, 11])
SEEDED = SamplingParams(max_tokens=10, seed=1, ignore_eos=True)
DOWN = "model.layers.1.mlp.down_proj"
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("dense"), "qwen2", **SIZES)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    options = NATIVE_MIXTURES["glm4_moe"] | SIZES | {"moe_intermediate_size": 32}
    return save_tiny_model(tmp_path_factory.mktemp("mixture"), "glm4_moe", **options)


@pytest.fixture(autouse=True)
def _several_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "_SLAB_WEIGHTS", 4096)


def assert_matches_twin(folder, twin, **settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)
    llm = tiny_llm(folder, dtype="float32", max_num_batched_tokens=16, **settings)
    assert_logprobs_match(llm, model, PROMPTS)
    return llm


def first_layer(llm):
    return llm._engine.runner.model._layers[0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_logprobs_match_transformers_and_drafts_change_nothing(tmp_path, dense, layout):
    folder, twin = save_quantized(dense, tmp_path, layout)
    llm = assert_matches_twin(folder, twin)
    assert isinstance(first_layer(llm).mixer.qkv_proj.method, QuantizedMethod)
    plain = llm.generate(PROMPTS, SEEDED)
    outputs = tiny_llm(folder, Oracle(PROMPTS, plain, 0.6), dtype="float32").generate(
        PROMPTS, SEEDED
    )
    assert ids(outputs) == ids(plain)
    assert any(output.stats.accepted for output in outputs)


@pytest.mark.parametrize("layout", ["fp8 by block", "compressed int4", "gptq"])
def test_experts_routers_and_the_lm_head_may_be_quantized(tmp_path, mixture, layout):
    assert_matches_twin(*save_quantized(mixture, tmp_path, layout, ("_proj", "gate", "lm_head")))


@pytest.mark.parametrize("layout", ["fp8 by block", "awq"])
def test_a_merged_module_that_was_kept_in_16_bits_stays_so(tmp_path, dense, layout):
    llm = assert_matches_twin(*save_quantized(dense, tmp_path, layout, ("k_proj", "up_proj")))
    assert isinstance(first_layer(llm).mixer.qkv_proj.method, SplitMethod)


@pytest.mark.parametrize(
    ("family", "modules"),
    [("qwen3_5", ("_proj", "in_proj_qkv", "in_proj_z")), ("qwen3_next", ("_proj", "in_proj_qkvz"))],
)
def test_a_recurrent_layers_projections_may_be_partly_fp8(tmp_path, family, modules):
    source = save_hybrid(tmp_path / "source", family)
    ours, twin = (
        load_model(Checkpoint(folder), torch.float32, CPU, num_positions=8)._layers[0].mixer
        for folder in save_quantized(source, tmp_path, "fp8 by block", modules)
    )
    rows = torch.randn(3, Checkpoint(source).config.hidden_size)
    torch.testing.assert_close(ours.in_proj(rows), twin.in_proj(rows), atol=1e-5, rtol=0)
    assert isinstance(ours.out_proj.method, QuantizedMethod)


def test_one_checkpoint_may_mix_fp8_and_int4(tmp_path, dense):
    layouts = {"compressed fp8 by channel": ("q_proj", "o_proj"), "compressed int4": ("down_proj",)}
    folder = twin = dense
    groups = {}
    for layout, modules in layouts.items():
        torch.manual_seed(0)
        folder, _ = save_quantized(folder, tmp_path / layout, layout, modules)
        torch.manual_seed(0)
        _, twin = save_quantized(twin, tmp_path / f"twin of {layout}", layout, modules)
        scheme = LAYOUTS[layout][0]
        groups[layout] = scheme["config_groups"]["0"] | {"format": scheme["format"]}
    tensors, config = read_checkpoint(folder)
    config["quantization_config"] |= {"format": "mixed-precision", "config_groups": groups}
    assert_matches_twin(write_checkpoint(folder, tensors, config), twin)


def test_a_quantized_model_drafts_as_its_twin_would(tmp_path, dense):
    folder, twin = save_quantized(dense, tmp_path, "awq")
    llm = tiny_llm(twin, speculative={"method": "draft_target", "model": folder})
    assert all(x.stats.accepted == x.stats.drafted > 0 for x in llm.generate(PROMPTS, SEEDED))


@pytest.mark.parametrize("is_stacked", [False, True])
def test_fp8_at_load_rounds_each_output_of_the_layers_alone(tmp_path, mixture, is_stacked):
    model = transformers.AutoModelForCausalLM.from_pretrained(mixture)
    model.save_pretrained(tmp_path, save_original_format=not is_stacked)
    assert ("model.layers.1.mlp.experts.down_proj" in read_checkpoint(tmp_path)[0]) == is_stacked
    for name, weight in model.state_dict().items():
        if name.removesuffix(".weight").endswith("_proj"):
            scales = weight.abs().amax(-1, keepdim=True) / 448
            weight.copy_((weight / scales).to(torch.float8_e4m3fn).float() * scales)
    assert_logprobs_match(tiny_llm(tmp_path, dtype="float32", quantization="fp8"), model, PROMPTS)


@pytest.mark.parametrize(
    ("settings", "bits"),
    [
        ({"quantization": "fp8"}, 8),
        ({"hf_overrides": {"quantization_config": LAYOUTS["fp8 by block"][0]}}, 8),
        ({"hf_overrides": {"quantization_config": LAYOUTS["awq"][0]}, "quantization": "awq"}, 4),
    ],
)
def test_random_weights_are_rounded_to_the_scheme(dense, settings, bits):
    plain, rounded = (
        first_layer(tiny_llm(dense, load_format="dummy", **each)).feed_forward.mlp.down_proj
        for each in ({}, settings)
    )
    assert isinstance(plain.method, UnquantizedMethod)
    assert bits / 64 < rounded.method.nbytes / plain.method.nbytes < 1.5 * bits / 64
    identity = torch.eye(SIZES["intermediate_size"], dtype=torch.float64)
    error = (rounded(identity) - plain(identity)).norm() / plain(identity).norm()
    assert 0.01 < error < (0.04 if bits == 8 else 0.12)


@pytest.mark.parametrize("layout", ["fp8 by block", "compressed int4", "gptq", "awq"])
def test_memory_stays_near_the_checkpoints_size_while_loading(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(slabs, "_SLAB_WEIGHTS", 2**14)
    # The LM head is larger than a layer, as in most real models.
    sizes = {"hidden_size": 256, "intermediate_size": 448, "vocab_size": 3072}
    source = save_tiny_model(tmp_path / "source", **sizes, tie_word_embeddings=False)
    tensors, _ = read_checkpoint(save_quantized(source, tmp_path, layout, ("_proj", "lm_head"))[0])
    # The source's own tensors are float32.
    size = sum(x.nbytes for name, x in tensors.items() if "g_idx" not in name)
    size -= tensors["model.embed_tokens.weight"].nbytes // 2
    layer_size = sum(x.nbytes for name, x in tensors.items() if ".layers.0." in name)
    checkpoint = Checkpoint(tmp_path / "quantized")
    with LiveBytes() as live:
        model = load_model(checkpoint, torch.bfloat16, CPU, num_positions=8)
    assert model.capturable
    assert min_weight_bytes(checkpoint, torch.bfloat16, CPU) <= live.now
    assert live.now == pytest.approx(size, rel=0.05)
    assert live.peak <= size + layer_size


@pytest.mark.parametrize(
    "family", ["llama", "qwen3_moe", "glm4_moe", "qwen3_5_moe_text", "qwen3_next"]
)
def test_the_memory_check_counts_experts_and_never_overestimates(tmp_path, family):
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=4, vocab_size=1000)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        num_weights = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    int4 = {"quantization_config": LAYOUTS["awq"][0]}
    for settings, bits in [({}, 16), ({"quantization": "fp8"}, 8), ({"hf_overrides": int4}, 4)]:
        needed = min_weight_bytes(Checkpoint(tmp_path, **settings), torch.bfloat16, CPU)
        assert 0.8 < needed / (num_weights * bits / 8) <= 1


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ({"quant_method": "mxfp4"}, "quant_method 'mxfp4'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, r"'modelopt' \(NVFP4\)"),
        ({"load_in_4bit": True}, "'bitsandbytes'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt: e5m2"),
        ({"quant_method": "fp8", "weight_block_size": 128}, "cannot read the quantization_config"),
        ({"quant_method": "gptq", "bits": 3}, "bits: 3"),
        ({"quant_method": "gptq", "desc_act": True}, r"activation order \(desc_act"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format: marlin"),
        (LAYOUTS["gptq"][0] | {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, r"bits: 8 .* \(dynamic\)"),
        ({"quant_method": "awq", "version": "gemv"}, "version: gemv"),
        ({"quant_method": "awq", "format": "llm-awq"}, "format: llm-awq"),
        ({"quant_method": "awq", "group_size": 24}, "group size of 24"),
        (
            compressed_tensors(
                "nvfp4-pack-quantized", **INT4 | {"type": "float", "group_size": 16}
            ),
            "NVFP4",
        ),
        (compressed_tensors("int-quantized", **INT4 | {"num_bits": 8}), "INT8 weights"),
        (compressed_tensors("pack-quantized", **INT4, actorder="group"), "activation order"),
        (compressed_tensors("pack-quantized", type="int"), "lacks 'num_bits'"),
        (LAYOUTS["compressed int4"][0] | {"transform_config": {"a": 1}}, "transform_config"),
    ],
)
def test_another_scheme_is_refused_by_name_before_weights_load(tmp_path, dense, scheme, message):
    config = json.loads(Path(dense, "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    with pytest.raises(SpecframeError, match=message):
        tiny_llm(tmp_path)


def test_a_heads_scheme_is_refused_before_the_targets_weights_load(tmp_path, dense):
    target = tmp_path / "target"
    target.mkdir()
    shutil.copy(Path(dense, "config.json"), target)
    config = {"quantization_config": {"quant_method": "modelopt"}}
    for name, message in [("fc.weight_scale", "'modelopt'"), ("fc.weight", "has no MTP head")]:
        head = write_checkpoint(tmp_path, {name: torch.ones(1)}, config)
        with pytest.raises(SpecframeError, match=message):
            tiny_llm(target, speculative={"method": "mtp", "model": head})


def test_packed_weights_need_a_quantization_config(tmp_path, dense):
    folder, _ = save_quantized(dense, tmp_path, "gptq", (DOWN,))
    tensors, config = read_checkpoint(folder)
    del config["quantization_config"]
    with pytest.raises(SpecframeError, match=f"{DOWN} of .* has no quantization_config"):
        tiny_llm(write_checkpoint(folder, tensors, config))


def test_gguf_is_refused_by_name(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "q4.gguf").touch()
    for model in (folder, folder / "q4.gguf"):
        with pytest.raises(SpecframeError, match="in the GGUF format"):
            tiny_llm(model)


def test_a_setting_that_cannot_be_honoured_is_refused(tmp_path, dense):
    int4 = {"quantization_config": LAYOUTS["awq"][0]}
    transformers.GPT2Config().save_pretrained(tmp_path)
    for model, settings, message in [
        (dense, {"quantization": "fp8", "hf_overrides": int4}, "is quantized with awq"),
        (dense, {"quantization": "awq"}, "quantization is awq, and .* is not quantized"),
        (dense, {"quantization": "nvfp4"}, "quantization.*nvfp4"),
        (tmp_path, {"quantization": "fp8"}, "'gpt2' runs on transformers"),
    ]:
        with pytest.raises(SpecframeError, match=message):
            tiny_llm(model, **settings)


@pytest.mark.parametrize(
    ("layout", "suffix"),
    [
        ("fp8 by block", "weight_scale_inv"),
        ("compressed fp8 by channel", "weight_scale"),
        ("compressed int4", "weight_scale"),
        ("compressed int4 with zeros", "weight_zero_point"),
        ("gptq", "scales"),
        ("awq", "qzeros"),
    ],
)
def test_a_missing_or_misshapen_scale_names_its_tensor(tmp_path, dense, layout, suffix):
    folder, _ = save_quantized(dense, tmp_path, layout, (DOWN,))
    tensors, config = read_checkpoint(folder)
    name = f"{DOWN}.{suffix}"
    tensor = tensors.pop(name)
    for changed, message in [
        ({}, f"lacks the tensor {name}$"),
        ({name: tensor[1:]}, f"{name} of .* has shape"),
        ({name: tensor.long()}, f"{name} of .* has dtype torch.int64"),
    ]:
        with pytest.raises(SpecframeError, match=message):
            tiny_llm(write_checkpoint(folder, tensors | changed, config))


def test_gptqs_further_tensors_are_checked(tmp_path, dense):
    folder, twin = save_quantized(dense, tmp_path, "gptq")
    tensors, config = read_checkpoint(folder)
    write_checkpoint(folder, tensors | {f"{DOWN}.bias": torch.zeros(96)}, config)
    assert_matches_twin(folder, twin)
    for changed, message in [
        ({f"{DOWN}.bias": torch.ones(96)}, "down_proj.bias, which its config does not call for"),
        ({f"{DOWN}.g_idx": tensors[f"{DOWN}.g_idx"].flip(0)}, "g_idx .* in activation order"),
    ]:
        with pytest.raises(SpecframeError, match=message):
            tiny_llm(write_checkpoint(folder, tensors | changed, config))


@pytest.mark.parametrize(
    ("module", "message"),
    [("3.down_proj", r"experts\.3 .* is not quantized like"), ("0.up_proj", "quantized alike")],
)
def test_experts_that_are_stored_in_different_ways_are_refused(tmp_path, mixture, module, message):
    with pytest.raises(SpecframeError, match=message):
        tiny_llm(save_quantized(mixture, tmp_path, "awq", (module,))[0])


def test_stacked_experts_whose_gate_ends_within_a_band_are_not_rounded(tmp_path):
    options = NATIVE_MIXTURES["qwen3_moe"] | {"moe_intermediate_size": 12}
    tiny_model("qwen3_moe", **options).save_pretrained(tmp_path, save_original_format=False)
    with pytest.raises(SpecframeError, match="a multiple of 8 outputs"):
        tiny_llm(tmp_path, quantization="fp8")


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["fp8 by block", "compressed int4", "awq"])
def test_graphs_match_transformers_and_reproducible_holds_in_bf16(tmp_path, mixture, layout):
    folder, twin = save_quantized(mixture, tmp_path, layout)
    assert assert_matches_twin(folder, twin, device="cuda")._engine.runner.graphs is not None
    assert_reproducible_in_bf16(folder)
