import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from specframe import LLM, SamplingParams, SpecframeError
from specframe.testing import check
from specframe_eagle3 import training
from support.graphs import WITH_GRAPHS
from support.heads import (
    NARROW,
    PROMPTS,
    assert_drafts_do_not_depend_on_the_engine,
    assert_graphs_draft_as_the_cpu_does,
    oracle,
    record_rounds,
)
from support.models import VOCAB, count_rows, ids, save_tiny_model, tiny_llm, tiny_model

DEPTH, WIDTH, DRAFT_VOCAB = 8, 32, 60
USUAL_TAPS = [2, 4, 5]
DRAFT_IDS = torch.arange(DRAFT_VOCAB) * 5
LAYER = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "rms_norm_eps": 1e-5,
    "rope_theta": 321.0,
    "num_hidden_layers": 1,
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("target"), num_hidden_layers=DEPTH)


def random_head(draft_vocab=DRAFT_VOCAB, prefix="midlayer"):
    torch.manual_seed(1)
    block = {
        "self_attn.q_proj": (48, 2 * WIDTH),
        "self_attn.k_proj": (24, 2 * WIDTH),
        "self_attn.v_proj": (24, 2 * WIDTH),
        "self_attn.o_proj": (WIDTH, 48),
        "mlp.gate_proj": (40, WIDTH),
        "mlp.up_proj": (40, WIDTH),
        "mlp.down_proj": (WIDTH, 40),
        **dict.fromkeys(["input_layernorm", "hidden_norm", "post_attention_layernorm"], (WIDTH,)),
    }
    shapes = {f"{prefix}.{name}": shape for name, shape in block.items()}
    shapes |= {"fc": (WIDTH, 3 * WIDTH), "norm": (WIDTH,), "lm_head": (draft_vocab, WIDTH)}
    tensors = {f"{n}.weight": 0.2 * torch.randn(s) + ("norm" in n) for n, s in shapes.items()}
    if draft_vocab != VOCAB:
        tensors["d2t"] = DRAFT_IDS - torch.arange(DRAFT_VOCAB)
    return tensors


def save_head(folder, tensors, config=None, file="model.safetensors"):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps({"model_type": "llama"} | LAYER | (config or {}))
    )
    (save_file if file.endswith("safetensors") else torch.save)(tensors, folder / file)
    return {"method": "eagle3", "model": str(folder)}


def draft_logits(target, speculative):
    llm = tiny_llm(target, k=3, speculative=speculative)
    rounds = record_rounds(llm, PROMPTS[:1], replace(NARROW, max_tokens=3))[1]
    return torch.stack(next(iter(rounds.values())).logits)


def speculators_head(target, family, layers, options):
    oracle("speculators")
    from speculators import SpeculatorsConfig, VerifierConfig
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    layer = transformers.AutoConfig.for_model(family, **LAYER | {"num_hidden_layers": layers})
    layer._attn_implementation = "eager"
    shared = SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=target, architectures=["LlamaForCausalLM"]),
    )
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=layer,
        draft_vocab_size=DRAFT_VOCAB,
        speculators_config=shared,
        **options,
    )
    head = Eagle3DraftModel(config).eval()
    for name, parameter in head.named_parameters():
        torch.nn.init.normal_(parameter, float("norm" in name), 0.2)
    in_draft_vocab = torch.zeros(VOCAB, dtype=torch.bool).index_fill_(0, DRAFT_IDS, True)
    head.load_vocab_mappings(in_draft_vocab, DRAFT_IDS - torch.arange(DRAFT_VOCAB))
    return head


@pytest.mark.parametrize(
    ("family", "layers", "options"),
    [
        ("llama", 1, {}),
        ("llama", 1, {"norm_before_residual": True, "eagle_aux_hidden_state_layer_ids": [7, 0]}),
        ("llama", 2, {"norm_before_fc": True, "norm_output": True}),
        ("qwen3", 1, {"fc_norm": True}),
        ("qwen3", 2, {"norm_before_residual": True, "norm_before_fc": True, "norm_output": True}),
    ],
)
@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def test_draft_logits_match_speculators(target, tmp_path, family, layers, options):
    head = speculators_head(target, family, layers, options)
    head.save_pretrained(tmp_path)
    llm = tiny_llm(
        target, k=3, speculative={"method": "eagle3", "model": tmp_path}, dtype="float32"
    )
    outputs, rounds = record_rounds(llm, PROMPTS, NARROW)
    assert any(output.stats.accepted for output in outputs)

    expected, model = [], tiny_model(num_hidden_layers=DEPTH)
    head.lm_head.register_forward_hook(lambda _, __, logits: expected.append(logits[0]))
    for history, drafting in rounds.items():
        tokens = torch.tensor([[*history, *drafting.drafts]])
        states = model(tokens, output_hidden_states=True).hidden_states
        taps = [states[i] for i in options.get("eagle_aux_hidden_state_layer_ids", USUAL_TAPS)]
        expected.clear()
        head(
            torch.cat(taps, -1)[:, :-1], tokens[:, 1:], torch.zeros_like(tokens[:, 1:]), ttt_steps=3
        )
        at_last_token = [logits[len(history) - 2] for logits in expected]
        torch.testing.assert_close(drafting.logits, at_last_token, atol=1e-4, rtol=0)
        assert set(drafting.drafts) <= set(DRAFT_IDS.tolist())


def test_every_flavour_of_one_head_drafts_alike(target, tmp_path):
    embedding = load_file(f"{target}/model.safetensors")["model.embed_tokens.weight"]
    numbered, taps = random_head(prefix="layers.0"), "eagle_aux_hidden_state_layer_ids"
    as_speculators = {"speculators_model_type": "eagle3", "transformer_layer_config": LAYER}
    flavours = {
        "speculators": (numbered, as_speculators | {taps: USUAL_TAPS}),
        "safeailab": (random_head(), {"num_hidden_layers": 40}, "pytorch_model.bin"),
        "specforge": (
            random_head(),
            {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": {taps: [1, 3, 4]}},
        ),
        "angelslim": (
            random_head() | {"embed_tokens.weight": embedding},
            {"tie_word_embeddings": True, "draft_vocab_size": DRAFT_VOCAB},
        ),
        "nvidia": (numbered, {"eagle_config": {"use_aux_hidden_state": True}}),
    }
    first, *others = (
        draft_logits(target, save_head(tmp_path / name, *files)) for name, files in flavours.items()
    )
    assert all(torch.equal(first, other) for other in others)


def test_named_taps_are_honoured_and_a_guess_is_logged(target, tmp_path, caplog):
    named = save_head(
        tmp_path / "a", random_head(), {"eagle_aux_hidden_state_layer_ids": [0, 1, 8]}
    )
    unusual = draft_logits(target, named)
    assert not caplog.records
    unnamed = save_head(tmp_path / "b", random_head())
    assert not torch.allclose(draft_logits(target, unnamed), unusual)
    assert "assuming the usual [2, 4, 5]" in caplog.text
    assert torch.equal(draft_logits(target, unnamed | {"tapped_layers": [0, 1, 8]}), unusual)
    assert not torch.allclose(draft_logits(target, named | {"norm_before_residual": True}), unusual)


def test_angelslim_names_layers_by_their_outputs(target, tmp_path, caplog):
    inputs = {"eagle_aux_hidden_state_layer_ids": [1, 3, 8]}
    outputs = {"aux_hidden_states_layer_ids": [0, 2, 7]}
    expected = draft_logits(target, save_head(tmp_path, random_head(), inputs))
    for config in (outputs, outputs | inputs):
        assert torch.equal(
            draft_logits(target, save_head(tmp_path, random_head(), config)), expected
        )
    assert not caplog.records


def test_norm_output_has_the_meaning_that_its_trainer_gave_it(target, tmp_path, caplog):
    def logits(prefix="midlayer", **config):
        return draft_logits(target, save_head(tmp_path, random_head(prefix=prefix), config))

    as_speculators = {"speculators_model_type": "eagle3", "transformer_layer_config": LAYER}
    raw = logits("layers.0", **as_speculators)
    normed = logits("layers.0", **as_speculators, norm_output=True)
    assert not torch.allclose(raw[1:], normed[1:])

    specforge = {"architectures": ["LlamaForCausalLMEagle3"]}
    torchspec = specforge | {"_torchspec_version": "0.1.0"}
    assert torch.equal(logits(**torchspec, norm_output=True), normed)
    assert torch.equal(logits(**torchspec, norm_output=False), raw)
    assert torch.equal(logits(**specforge, eagle_config={"norm_output": True}), normed)
    assert "assuming that norm_output" not in caplog.text
    assert torch.equal(logits(**specforge, norm_output=True), raw)
    assert "assuming that norm_output" in caplog.text

    # Without the norm before lm_head, its weights play no part.
    tensors = random_head() | {"norm.weight": torch.zeros(WIDTH)}
    unnormed = save_head(tmp_path / "other", tensors, specforge | {"norm_output": False})
    assert torch.equal(draft_logits(target, unnormed), logits(**specforge, norm_output=False))


@pytest.mark.parametrize("head_dim", [12, None])
def test_the_number_of_heads_need_not_divide_the_width(target, tmp_path, head_dim):
    """Six heads, of which the two that are added write nothing, draft as the four do."""
    tensors = random_head()
    expected = draft_logits(target, save_head(tmp_path, tensors))
    q_proj = "midlayer.self_attn.q_proj.weight"
    o_proj = "midlayer.self_attn.o_proj.weight"
    pad = torch.nn.functional.pad
    tensors[q_proj] = pad(tensors[q_proj].view(2, 24, -1), (0, 0, 0, 12), value=1).flatten(0, 1)
    tensors[o_proj] = pad(tensors[o_proj].view(WIDTH, 2, 24), (0, 12)).flatten(1)
    wider = save_head(tmp_path, tensors, {"num_attention_heads": 6, "head_dim": head_dim})
    torch.testing.assert_close(draft_logits(target, wider), expected)


@pytest.mark.parametrize(
    ("projections", "config"),
    [
        (["fc"], {}),
        (["lm_head"], {}),
        ([f"midlayer.self_attn.{x}_proj" for x in "qkv"], {}),
        ([f"midlayer.self_attn.{x}_proj" for x in "qkv"], {"attention_bias": True}),
        (["midlayer.self_attn.o_proj"], {}),
    ],
)
def test_the_biases_that_a_head_holds_are_added(target, tmp_path, projections, config):
    tensors = random_head()
    unbiased = draft_logits(target, save_head(tmp_path, tensors))
    for value in (0.0, 0.5):
        for name in projections:
            tensors[f"{name}.bias"] = torch.full(tensors[f"{name}.weight"].shape[:1], value)
        actual = draft_logits(target, save_head(tmp_path, tensors, config))
        assert torch.allclose(actual, unbiased) == (value == 0)


def test_a_missing_head_is_borrowed_from_the_target(target, tmp_path):
    own = load_file(f"{target}/model.safetensors")["lm_head.weight"]
    tensors = random_head(VOCAB) | {"lm_head.weight": own}
    expected = draft_logits(target, save_head(tmp_path / "a", tensors))
    del tensors["lm_head.weight"]
    assert torch.equal(draft_logits(target, save_head(tmp_path / "b", tensors)), expected)


def test_drafts_do_not_depend_on_the_engine(target, tmp_path):
    speculative = save_head(tmp_path, random_head())
    assert_drafts_do_not_depend_on_the_engine(target, speculative, {"eagle3_one_model": False})


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"eagle3_one_model": False}])
def test_graphs_draft_as_the_cpu_does(target, tmp_path, options):
    assert_graphs_draft_as_the_cpu_does(target, save_head(tmp_path, random_head()) | options)


@pytest.mark.parametrize("nodes", [None, 7])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"platform": WITH_GRAPHS},
        pytest.param({"device": "cuda", "dtype": "float32"}, marks=pytest.mark.gpu),
    ],
)
def test_a_request_drafts_the_last_ids_of_its_own_prompt(target, tmp_path, nodes, settings):
    """The head lacks 101 and 202, and every answer is one of them over and over."""
    head = save_head(tmp_path, random_head())
    head |= {"prompt_vocab_size": 2, "max_total_draft_tokens": nodes}
    cases = [
        ([101, 7, 10, 15, 7], 101, True),
        ([101, 7], 202, False),
        ([202], 202, True),
        ([101, 7, 8], 101, False),
        ([5], 101, False),
    ]
    llm = tiny_llm(target, k=2, speculative=head, max_num_seqs=3, **settings)
    outputs = llm.generate(
        [prompt for prompt, _, _ in cases],
        [SamplingParams(max_tokens=7, temperature=0, logit_bias={x: 99.0}) for _, x, _ in cases],
    )
    assert ids(outputs) == [[answer] * 7 for _, answer, _ in cases]
    assert [output.stats.accepted for output in outputs] == [4 * x for _, _, x in cases]


@pytest.mark.parametrize("size", [30, 4096])
def test_an_added_ids_logit_follows_the_heads_drift(target, tmp_path, caplog, size):
    """This head's rows are the target's under a linear map, so the missing ones are known."""
    drifted = tiny_model(num_hidden_layers=DEPTH).lm_head.weight.data.float() @ torch.randn(32, 32)
    whole = save_head(tmp_path / "a", random_head(VOCAB) | {"lm_head.weight": drifted})
    reduced = save_head(tmp_path / "b", random_head() | {"lm_head.weight": drifted[DRAFT_IDS]})
    expected = draft_logits(target, whole)[0]
    added = draft_logits(target, reduced | {"prompt_vocab_size": size})[0, DRAFT_VOCAB:]
    added = added[added.isfinite()]
    expected = expected[[each for each in set(PROMPTS[0]) if each % 5]] + 3
    torch.testing.assert_close(added.sort().values, expected.sort().values, atol=0.01, rtol=0)
    tiny_llm(target, speculative=whole | {"prompt_vocab_size": 8})
    assert "prompt_vocab_size has no effect" in caplog.text


@pytest.mark.parametrize("acceptance", ["match", "rejection"])
def test_an_unsure_chain_ends_early_and_takes_fewer_rows(target, tmp_path, acceptance):
    head = save_head(tmp_path, random_head()) | {"min_confidence": 0.1, "acceptance": acceptance}
    llm = tiny_llm(target, k=6, speculative=head)
    rows = count_rows(llm)
    params = replace(NARROW, max_tokens=30)
    outputs, rounds = record_rounds(llm, PROMPTS[:1], params)
    if acceptance == "match":
        assert ids(outputs) == ids(tiny_llm(target).generate(PROMPTS[:1], params))
    for drafting, num_rows in zip(rounds.values(), rows[1:], strict=True):
        confidence = torch.stack(drafting.logits).softmax(1).amax(1).cumprod(0)
        assert (confidence[:-1] >= 0.1).all()
        assert confidence[-1] < 0.1 or len(confidence) == 6
        assert num_rows == 1 + len(confidence)
    assert len(set(rows[1:])) > 1


@pytest.mark.parametrize("nodes", [None, 9])
def test_it_passes_the_checks_with_the_prompts_ids(nodes, monkeypatch):
    monkeypatch.setattr(training, "_DEFAULT_DRAFT_VOCAB", 100)
    check("eagle3", prompt_vocab_size=8, max_total_draft_tokens=nodes)


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({"fc.weight": torch.ones(WIDTH, 192)}, {}, "not a head for .*reads 192 tapped values"),
        ({}, {"vocab_size": 999}, "not a head for .*999 ids"),
        ({}, {"eagle_aux_hidden_state_layer_ids": [1, 2, 30]}, "taps layers"),
        ({}, {"hidden_size": 64}, "borrows the target's embedding"),
        ({"midlayer.hidden_norm.weight": None}, {}, "not an EAGLE-3 head"),
        ({"midlayer.mlp.up_proj.weight": None}, {}, "lacks the tensor midlayer.mlp.up_proj"),
        ({"d2t": None}, {}, "lacks the tensor d2t"),
        ({"d2t": DRAFT_IDS.clone()}, {}, "must hold offsets"),
        ({"norm.bias": torch.ones(WIDTH)}, {}, "has the tensor norm.bias"),
        ({"midlayer.self_attn.q_proj.bias": torch.ones(48)}, {}, "lacks the tensor .*k_proj.bias"),
        ({}, {"attention_bias": True}, "lacks the tensor .*q_proj.bias"),
        ({}, {"aux_hidden_states_layer_ids": "1,3,4"}, "must list layer numbers"),
        ({"mask_hidden": torch.ones(1)}, {}, "mask_hidden"),
        ({}, {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ({}, {"eagle_config": {"eh_proj_before_attn": True}}, "eh_proj_before_attn"),
        ({}, {"kv_lora_rank": 512}, "kv_lora_rank"),
        ({}, {"norm_before_fc": True}, "lacks the tensor input_norm"),
        ({}, {"speculators_model_type": "mtp"}, "not EAGLE-3"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(target, tmp_path, tensors, config, message):
    changed = {name: t for name, t in (random_head() | tensors).items() if t is not None}
    with pytest.raises(SpecframeError, match=message):
        tiny_llm(target, speculative=save_head(tmp_path, changed, config))


def test_a_pickle_in_torchs_old_format_loads_too(target, tmp_path):
    speculative = save_head(tmp_path, random_head(), file="pytorch_model.bin")
    expected = draft_logits(target, speculative)
    torch.save(random_head(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    assert torch.equal(draft_logits(target, speculative), expected)


def test_a_pickle_with_more_than_tensors_is_refused(target, tmp_path):
    speculative = save_head(tmp_path, random_head() | {"x": NARROW}, file="pytorch_model.bin")
    with pytest.raises(SpecframeError, match="holds more than tensors"):
        tiny_llm(target, speculative=speculative)


def test_acceptance_near_zero_is_warned_of_once(target, tmp_path, caplog):
    llm = tiny_llm(target, speculative=save_head(tmp_path, random_head()))
    llm.generate(PROMPTS, replace(NARROW, max_tokens=80))
    assert "almost no drafts" not in caplog.text
    llm = tiny_llm(target, speculative=save_head(tmp_path, random_head()))
    llm.generate(PROMPTS, SamplingParams(max_tokens=80, temperature=0, ignore_eos=True))
    assert caplog.text.count("almost no drafts") == caplog.text.count("another target") == 1


def test_random_weights_need_only_the_heads_config(target, tmp_path):
    speculative = save_head(tmp_path, {}, {"draft_vocab_size": DRAFT_VOCAB})
    llm = LLM(target, speculative_config=speculative, load_format="dummy", max_num_seqs=1)
    assert llm.generate(PROMPTS[:1], NARROW)[0].stats.drafted > 0
