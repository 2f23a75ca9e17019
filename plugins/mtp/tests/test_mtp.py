import copy
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

from specframe import SamplingParams, SpecframeError
from support.heads import (
    NARROW,
    PROMPTS,
    assert_drafts_do_not_depend_on_the_engine,
    assert_graphs_draft_as_the_cpu_does,
    oracle,
    record_rounds,
)
from support.hybrids import hybrid_model, save_hybrid
from support.models import (
    NATIVE_MIXTURES,
    OTHER_FAMILIES,
    ids,
    save_tiny_model,
    tiny_llm,
    tiny_model,
)
from support.quantized import read_checkpoint, save_quantized, write_checkpoint

DEPTH, WIDTH = 2, 32
DEEPSEEK_NAMES = ("enorm", "hnorm", "shared_head.norm", "eh_proj")
MIMO_NAMES = ("token_layernorm", "hidden_layernorm", "final_layernorm", "input_proj")
MTP = {"method": "mtp"}
FAMILIES = OTHER_FAMILIES | NATIVE_MIXTURES


def random_module(folder, family, prefix, names, seed):
    """The last layer of another model as transformers saves it, and the tensors around it."""
    tiny_model(family, seed, **FAMILIES.get(family, {})).save_pretrained(folder / "donor")
    layer = f"model.layers.{DEPTH - 1}"
    saved = load_file(folder / "donor" / "model.safetensors")
    tensors = {k.replace(layer, prefix): v.clone() for k, v in saved.items() if k.startswith(layer)}
    tensors |= {f"{prefix}.{name}.weight": 1 + 0.2 * torch.randn(WIDTH) for name in names[:3]}
    return tensors | {f"{prefix}.{names[3]}.weight": 0.2 * torch.randn(WIDTH, 2 * WIDTH)}


def save_with_modules(folder, family, count=1):
    is_mimo = family == "mimo"
    family = "qwen2" if is_mimo else family
    save_tiny_model(folder, family, **FAMILIES.get(family, {}))
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    for index in range(count):
        prefix = f"model.mtp_layers.{index}" if is_mimo else f"model.layers.{DEPTH + index}"
        names = MIMO_NAMES if is_mimo else DEEPSEEK_NAMES
        tensors |= random_module(folder, family, prefix, names, seed=1 + index)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"num_nextn_predict_layers": count}
    (folder / "config.json").write_text(
        json.dumps(config | ({"model_type": "mimo"} if is_mimo else {}))
    )
    return str(folder)


def save_separately(folder, tensors, **config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return MTP | {"model": folder}


@pytest.fixture(scope="module")
def mimo(tmp_path_factory):
    return save_with_modules(tmp_path_factory.mktemp("mimo"), "mimo")


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
@torch.no_grad()
def test_draft_logits_match_transformers(tmp_path, family):
    folder = save_with_modules(tmp_path, family)
    llm = tiny_llm(folder, k=3, speculative=MTP, dtype="float32")
    outputs, rounds = record_rounds(llm, PROMPTS, NARROW)
    assert any(output.stats.accepted for output in outputs)

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{DEPTH}.*"]
    reference, fed_back = MtpModel.from_pretrained(model), []
    reference.layers[0].register_forward_hook(lambda _, __, out: fed_back.append(out[:, -1:]))
    for history, drafting in rounds.items():
        states = model.model(torch.tensor([history[:-1]])).last_hidden_state
        for index, actual in enumerate(drafting.logits):
            # It drafts once for each module, so the loop over one module is made here.
            tokens = torch.tensor([[*history[1:], *drafting.drafts[:index]]])
            positions = torch.arange(tokens.shape[1])[None]
            cache = MtpCache(config=model.config.get_mtp_config())
            _, logits, _ = reference(tokens, states, torch.ones_like(tokens), positions, cache)
            torch.testing.assert_close(actual, logits[0, 0], atol=1e-4, rtol=0)
            states = torch.cat([states, fed_back[-1]], dim=1)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
@torch.no_grad()
def test_qwen_draft_logits_match_speculators(tmp_path, family):
    folder = save_hybrid(tmp_path, family)
    llm = tiny_llm(folder, k=3, speculative=MTP, dtype="float32")
    outputs, rounds = record_rounds(llm, PROMPTS, NARROW)
    assert any(output.stats.accepted for output in outputs)

    model = hybrid_model(family)
    text_model = getattr(model.model, "language_model", model.model)
    config = copy.deepcopy(text_model.config)
    config._attn_implementation = "sdpa"
    classes = oracle("speculators.models.mtp.model_definitions").mtp_model_classes
    module = classes[config.model_type].first_layer_class(config)
    tensors = (
        oracle("speculators.convert.mtp.converter").MTPConverter().convert_to_state_dict(folder)
    )
    module.load_state_dict({k.removeprefix("mtp_layers.0."): v for k, v in tensors.items()})
    for history, drafting in rounds.items():
        states = text_model(torch.tensor([history[:-1]])).last_hidden_state
        for index, actual in enumerate(drafting.logits):
            tokens = torch.tensor([[*history[1:], *drafting.drafts[:index]]])
            positions = torch.arange(tokens.shape[1])[None]
            if family != "qwen3_next":  # the three sections of multimodal RoPE
                positions = positions.expand(3, 1, -1)
            angles = text_model.rotary_emb(states, positions)
            state = module(states, text_model.embed_tokens(tokens), position_embeddings=angles)[
                :, -1:
            ]
            torch.testing.assert_close(actual, model.lm_head(state)[0, 0], atol=1e-4, rtol=0)
            states = torch.cat([states, state], dim=1)


@pytest.mark.parametrize(
    ("count", "options"),
    [(1, {}), (1, {"target_state": "before_norm", "zero_first_embedding": True}), (2, {})],
)
@torch.no_grad()
def test_mimo_and_vanilla_follow_the_equations(tmp_path, count, options):
    """No library has MiMo's modules, so the reference is transformers' Qwen2 layer, wired here."""
    folder = save_with_modules(tmp_path, "mimo", count)
    tensors, model = load_file(tmp_path / "model.safetensors"), tiny_model("qwen2")
    llm = tiny_llm(folder, k=3, speculative=MTP | options, dtype="float32")
    before_norm = []
    model.model.norm.register_forward_pre_hook(lambda _, inputs: before_norm.append(inputs[0]))
    donors = [tiny_model("qwen2", 1 + index).model for index in range(count)]

    def module(index, tokens, states):
        def weight(name):
            return tensors[f"model.mtp_layers.{index}.{name}.weight"]

        def norm(name, rows):
            return torch.rms_norm(rows, [WIDTH], weight(name), model.config.rms_norm_eps)

        embedded = model.model.embed_tokens(tokens)
        embedded[:, 0] *= not options.get("zero_first_embedding")
        halves = [norm("hidden_layernorm", states), norm("token_layernorm", embedded)]
        joined, donor = torch.cat(halves, -1) @ weight("input_proj").T, donors[index]
        angles = donor.rotary_emb(joined, torch.arange(tokens.shape[1])[None])
        return norm("final_layernorm", donor.layers[-1](joined, position_embeddings=angles))[:, -1:]

    for history, drafting in record_rounds(llm, PROMPTS, NARROW)[1].items():
        states = model.model(torch.tensor([history[:-1]])).last_hidden_state
        states = before_norm[-1] if options else states
        for index, actual in enumerate(drafting.logits):
            state = module(
                index % count, torch.tensor([[*history[1:], *drafting.drafts[:index]]]), states
            )
            torch.testing.assert_close(actual, model.lm_head(state)[0, 0], atol=1e-4, rtol=0)
            states = torch.cat([states, state], dim=1)


def test_drafts_do_not_depend_on_the_engine(mimo, tmp_path):
    """Nor on whether one module is looped, or used in turn, or read from a separate head."""
    own = {k: v for k, v in load_file(Path(mimo) / "model.safetensors").items() if "mtp" in k}
    separate = save_separately(tmp_path / "head", own)
    assert_drafts_do_not_depend_on_the_engine(mimo, MTP, {"use_mtp_vanilla": True}, separate)


def test_vanilla_drafts_do_not_depend_on_the_engine(tmp_path):
    assert_drafts_do_not_depend_on_the_engine(save_with_modules(tmp_path, "llama", 3), MTP)


def test_a_vanilla_tree_is_its_chain_with_the_runners_up_as_leaves(tmp_path):
    folder = save_with_modules(tmp_path, "llama", 3)
    chain = tiny_llm(folder, k=3, speculative=MTP).generate(PROMPTS, NARROW)
    tree_llm = tiny_llm(folder, k=3, speculative=MTP | {"max_total_draft_tokens": 12})
    tree = tree_llm.generate(PROMPTS, NARROW)
    assert ids(tree) == ids(chain)
    assert sum(x.stats.steps for x in tree) < sum(x.stats.steps for x in chain)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "count"), [("mimo", 1), ("llama", 2), ("deepseek_v3", 1), ("glm4_moe", 1)]
)
def test_graphs_draft_as_the_cpu_does(tmp_path, family, count):
    assert_graphs_draft_as_the_cpu_does(save_with_modules(tmp_path, family, count), MTP)


def test_fp8_weights_are_scaled_by_block(tiny, tmp_path):
    tensors = random_module(tmp_path, "llama", "model.layers.2", DEEPSEEK_NAMES, 1)
    name = "model.layers.2.eh_proj.weight"
    quantized = (tensors[name] * 8).to(torch.float8_e4m3fn)
    heads = [
        save_separately(tmp_path / "a", tensors | {name: quantized.float() / 8}),
        save_separately(
            tmp_path / "b",
            tensors | {name: quantized, f"{name}_scale_inv": torch.tensor([[0.125]])},
        ),
    ]
    first, second = (
        record_rounds(tiny_llm(tiny, speculative=h), PROMPTS, NARROW)[1] for h in heads
    )
    assert all(torch.equal(first[key].logits[0], second[key].logits[0]) for key in first)


@pytest.mark.parametrize("layout", ["compressed int4", "gptq"])
def test_an_int4_module_drafts_as_its_twin_would(tmp_path, layout):
    source = save_tiny_model(tmp_path / "source", intermediate_size=64, head_dim=8)
    tensors, config = read_checkpoint(source)
    layer = {k: v.clone() for k, v in tensors.items() if k.startswith("model.layers.1.")}
    tensors |= random_module(tmp_path, "llama", "model.layers.2", DEEPSEEK_NAMES, 1)
    tensors |= {name.replace("layers.1", "layers.2"): value for name, value in layer.items()}
    write_checkpoint(source, tensors, config | {"num_nextn_predict_layers": 1})
    ours, twin = (
        record_rounds(tiny_llm(folder, speculative=MTP), PROMPTS[:1], NARROW)[1]
        for folder in save_quantized(source, tmp_path, layout)
    )
    assert ours.keys() == twin.keys() != set()
    for key in ours:
        torch.testing.assert_close(ours[key].logits, twin[key].logits)


def test_a_llama_head_may_have_qkv_biases_and_any_number_of_heads(tiny, tmp_path):
    sizes = {"num_attention_heads": 6, "head_dim": 8}
    donor = tiny_model("qwen2", **sizes)
    tensors = random_module(tmp_path, "llama", "model.layers.2", DEEPSEEK_NAMES, 1)
    tensors |= donor.model.layers[1].state_dict(prefix="model.layers.2.")
    head = save_separately(
        tmp_path / "head",
        tensors,
        model_type="llama",
        hidden_size=WIDTH,
        intermediate_size=48,
        num_key_value_heads=2,
        **sizes,
    )
    outputs = tiny_llm(tiny, speculative=head).generate(PROMPTS, NARROW)
    assert ids(outputs) == ids(tiny_llm(tiny).generate(PROMPTS, NARROW))
    assert any(output.stats.accepted for output in outputs)


@pytest.mark.parametrize("family", ["llama", "glm4_moe"])
def test_a_head_that_does_not_fit_is_refused(tmp_path, family):
    target = save_tiny_model(tmp_path, family, **FAMILIES.get(family, {}))
    with pytest.raises(SpecframeError, match="has no MTP head"):
        tiny_llm(target, speculative=MTP)
    tensors = random_module(tmp_path, family, "model.layers.2", DEEPSEEK_NAMES, 1)
    output = "model.layers.2.self_attn.o_proj.weight"
    for index, (changed, config, message) in enumerate(
        [
            (tensors, {"hidden_size": 64}, "not a head for .*hidden_size is 64"),
            ({k.replace("s.2", "s.61"): v for k, v in tensors.items()}, {}, "is it a head for"),
            ({k: v for k, v in tensors.items() if k != output}, {}, "lacks the tensor .*o_proj"),
            (tensors | {output: torch.ones(3, 3)}, {}, r"o_proj.* has shape \[3, 3\]"),
            (
                tensors | {"model.layers.2.mlp.extra": torch.ones(1)},
                {},
                "has the tensor .*mlp.extra",
            ),
        ]
    ):
        with pytest.raises(SpecframeError, match=message):
            tiny_llm(target, speculative=save_separately(tmp_path / str(index), changed, **config))


BEGIN, END = 30, 20
RELAXED = MTP | {
    "use_relaxed_acceptance_for_thinking": True,
    "relaxed_topk": 2,
    "relaxed_delta": 1.0,
    "begin_thinking_phase_token": BEGIN,
    "end_thinking_phase_token": END,
}
TWO_IDS = SamplingParams(max_tokens=25, temperature=0, logit_bias={10: 300.0, 11: 300.0})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_relaxed_acceptance_applies_only_while_thinking(mimo, caplog, device):
    prompts = [[5, BEGIN, END, 6], [5, 6, 7]]
    plain = tiny_llm(mimo).generate(prompts, TWO_IDS)
    llm = tiny_llm(mimo, speculative=RELAXED, device=device, dtype="float32")
    thinking, answering = llm.generate(prompts, TWO_IDS)
    assert caplog.text.count("lossy") == 1
    assert thinking.stats.accepted == thinking.stats.drafted
    assert thinking.token_ids != plain[0].token_ids
    assert answering.token_ids == plain[1].token_ids
    assert answering.stats.accepted < answering.stats.drafted


@pytest.mark.parametrize("strict", [{"relaxed_topk": 1}, {"relaxed_delta": 0.0}])
def test_either_limit_alone_keeps_the_greedy_text(mimo, strict):
    outputs = tiny_llm(mimo, speculative=RELAXED | strict).generate([[BEGIN]], TWO_IDS)
    assert ids(outputs) == ids(tiny_llm(mimo).generate([[BEGIN]], TWO_IDS))


def test_emitted_tokens_switch_thinking_and_a_grammar_still_binds(mimo):
    llm = tiny_llm(mimo, speculative=RELAXED | {"relaxed_topk": 300})
    manager = llm._engine.spec.entries[0].context.resource_manager
    for prompt, forced, expected in [([5], BEGIN, True), ([BEGIN], END, False), ([BEGIN], 9, True)]:
        llm.generate([prompt], replace(TWO_IDS, max_tokens=3, logit_bias={forced: 300.0}))
        assert manager.is_thinking[0] == expected
    (output,) = llm.generate([[BEGIN]], SamplingParams(regex="[x-z]{12}", seed=0))
    assert set(output.text) <= set("xyz")
    assert output.finish_reason == "stop"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"relaxed_topk": 3}, "relaxed_topk needs"),
        (RELAXED | {"acceptance": "rejection"}, "cannot be combined"),
        ({"use_relaxed_acceptance_for_thinking": True}, "begin_thinking_phase_token is 128798"),
    ],
)
def test_options_that_cannot_work_are_refused(mimo, options, message):
    with pytest.raises(SpecframeError, match=message):
        tiny_llm(mimo, speculative=MTP | options)
