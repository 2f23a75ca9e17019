import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from specframe import SamplingParams, SpecframeError
from specframe.spec_decode.draft_batch import ChainDraftBatch
from specframe.testing import check
from support.backends import REFERENCE, TRITON
from support.graphs import WITH_GRAPHS
from support.heads import (
    NARROW,
    PROMPTS,
    assert_drafts_do_not_depend_on_the_engine,
    assert_graphs_draft_as_the_cpu_does,
    oracle,
    record_rounds,
    save_untrained_head,
)
from support.models import (
    VOCAB,
    assert_all_pages_free,
    ids,
    save_tiny_model,
    start_llm,
    tiny_llm,
    tiny_model,
)

DEPTH = 8
BLOCK = 9  # longer than the pages that 3 drafts would reserve
MASK = 299
RANK = 6
DRAFT_IDS = torch.arange(60) * 5
LAYER = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "rope_theta": 321.0,
    "num_hidden_layers": 2,
}
SLIDING = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 5,
    "use_sliding_window": True,
}
ZLAB = {"mask_token_id": MASK, "block_size": BLOCK, "target_layer_ids": [0, 3, 6]}
# Whole prompts in a batch; chunked prefill; and a pool so small that requests are preempted.
ENGINES = [{"page_size": 1}, {"max_num_batched_tokens": 7}, {"page_size": 2, "num_pages": 30}]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("target"), num_hidden_layers=DEPTH)


@pytest.fixture(scope="module")
def model():
    return tiny_model(num_hidden_layers=DEPTH)


@pytest.fixture(scope="module")
def dspark(target, tmp_path_factory):
    head = save_untrained_head("dspark", target, tmp_path_factory.mktemp("dspark"))
    return {"method": "dspark", "model": head}


def randomised(head):
    for name, parameter in head.named_parameters():
        if parameter.requires_grad or name == "lm_head.weight":
            torch.nn.init.normal_(parameter, float("norm" in name), 0.2)
    return head.eval()


def zlab_head(dflash_config=ZLAB, **options):
    config = transformers.Qwen3Config(
        **LAYER, **options, num_target_layers=DEPTH, dflash_config=dflash_config
    )
    return randomised(oracle("dflash.model").DFlashDraftModel(config))


def taps(model, tokens, layers):
    states = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return torch.cat([states[layer] for layer in layers], dim=-1)


def zlab_states(head, model, history, embed=None):
    """[BLOCK, H], after the final norm."""
    block = torch.tensor([[history[-1], *[MASK] * (BLOCK - 1)]])
    return head(
        target_hidden=taps(model, history, [i + 1 for i in head.target_layer_ids])[:, :-1],
        noise_embedding=(embed or model.get_input_embeddings())(block),
        position_ids=torch.arange(len(history) - 1 + BLOCK)[None],
    )[0]


def assert_logits_equal(target, head, expected_after):
    """`expected_after(history, drafts)` gives the logits of at least the first three drafts."""
    for settings in ENGINES:
        llm = tiny_llm(target, k=3, speculative={"model": head}, dtype="float32", **settings)
        outputs, rounds = record_rounds(llm, PROMPTS, NARROW)
        assert any(output.stats.accepted for output in outputs)
        assert bool(llm._engine.stats().num_preemptions) == ("num_pages" in settings)
        for history, drafting in rounds.items():
            expected = expected_after(list(history), drafting.drafts)[: len(drafting.logits)]
            torch.testing.assert_close(torch.stack(drafting.logits), expected, atol=1e-4, rtol=0)


def edit_head(folder, config=None, tensors=None):
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored | (config or {})))
    save_file(load_file(folder / "model.safetensors") | (tensors or {}), folder / "other")
    (folder / "other").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    "options",
    [
        {},
        SLIDING,
        SLIDING | {"is_causal": False},
        {"is_causal": True, "attention_bias": True},
        {"dflash_config": {"mask_token_id": MASK}, "block_size": BLOCK},  # the default taps
    ],
)
@torch.no_grad()
def test_draft_logits_match_the_dflash_package(target, model, tmp_path, options):
    head = zlab_head(**options)
    head.save_pretrained(tmp_path)
    assert_logits_equal(
        target, tmp_path, lambda history, _: model.lm_head(zlab_states(head, model, history))[1:]
    )


@torch.no_grad()
def test_causal_attention_in_the_block_would_not_match(target, model, tmp_path, monkeypatch):
    head = zlab_head()
    head.save_pretrained(tmp_path)
    rows = ChainDraftBatch.rows
    monkeypatch.setattr(
        ChainDraftBatch, "rows", lambda batch, offset, width, **_: rows(batch, offset, width)
    )
    with pytest.raises(AssertionError, match="not close"):
        assert_logits_equal(
            target, tmp_path, lambda text, _: model.lm_head(zlab_states(head, model, text))[1:]
        )


@pytest.mark.parametrize("flavour", ["specforge", "deepspec", "deepspec without a bias"])
@torch.no_grad()
def test_dspark_on_the_dflash_packages_layers(target, model, tmp_path, flavour):
    head = zlab_head()
    head.save_pretrained(tmp_path)
    w1 = torch.randn(VOCAB, RANK) * ("without" not in flavour)
    w2 = torch.randn(VOCAB, RANK)
    tensors = {"confidence_head.proj.weight": torch.ones(1, 32 + RANK)}
    if w1.any():
        tensors |= {"markov_head.markov_w1.weight": w1, "markov_head.markov_w2.weight": w2}
    rank = {"markov_rank": RANK if w1.any() else 0}
    config = {"dflash_config": ZLAB | rank | {"projector_type": "dspark"}}
    embed = None
    lm_head = model.lm_head
    if flavour != "specforge":
        config = ZLAB | rank | {"architectures": ["Qwen3DSparkModel"], "dflash_config": None}
        embed = torch.nn.Embedding(VOCAB, 32)
        lm_head = torch.nn.Linear(32, VOCAB, bias=False)
        tensors |= {"embed_tokens.weight": embed.weight, "lm_head.weight": lm_head.weight}
    edit_head(tmp_path, config, tensors)

    def expected_after(history, drafts):
        previous = [history[-1], *drafts[:-1]]
        logits = lm_head(zlab_states(head, model, history, embed))
        return logits[: len(previous)] + w1[previous] @ w2.T

    assert_logits_equal(target, tmp_path, expected_after)


def speculators_logits(head, model, history, drafts):
    """Of the block that is anchored at the history's last token."""
    tokens = [*history, *drafts, *[0] * head.block_size, 0]
    states = taps(model, tokens, head.target_layer_ids)
    is_anchor = (torch.arange(len(tokens)) == len(history) - 1)[None]
    inputs = (states, torch.tensor([tokens]), is_anchor, states[..., :32], is_anchor.long() * 0)
    hidden, logits, *_ = head._backbone_forward(*inputs, max_anchors=1)
    logits = logits[0, 0 if head.config.sample_from_anchor else 1 :][: len(drafts)]
    if getattr(head, "markov_head", None) is not None:
        previous = torch.tensor([[history[-1], *drafts[:-1]]])
        logits += head.markov_head.block_bias(prev_token_ids=previous, hidden_states=hidden)[0]
    return logits


def load_in_speculators(folder):
    head = oracle("speculators").SpeculatorModel.from_pretrained(folder, dtype=torch.float32)
    head.config.transformer_layer_config._attn_implementation = "eager"
    eager = type(head)(head.config)
    eager.load_state_dict(head.state_dict())
    return eager.eval()


@pytest.mark.parametrize(
    ("kind", "family", "layer", "options"),
    [
        ("DFlash", "qwen3", {}, {"draft_vocab_size": VOCAB}),
        ("DFlash", "llama", SLIDING, {}),
        ("DSpark", "qwen3", SLIDING, {"markov_rank": RANK, "sliding_window_non_causal": True}),
        ("DSpark", "qwen3", {}, {"markov_rank": RANK, "sample_from_anchor": False}),
    ],
)
@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def test_draft_logits_match_speculators(target, model, tmp_path, kind, family, layer, options):
    speculators = oracle("speculators")
    module = oracle(f"speculators.models.{kind.lower()}")
    layer_config = transformers.AutoConfig.for_model(family, **LAYER, **layer)
    layer_config._attn_implementation = "eager"
    shared = speculators.SpeculatorsConfig(
        algorithm=kind.lower(),
        proposal_methods=[oracle("speculators.proposals.greedy").GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=speculators.VerifierConfig(name_or_path=target, architectures=[]),
    )
    config = getattr(module, f"{kind}SpeculatorConfig")(
        transformer_layer_config=layer_config,
        speculators_config=shared,
        aux_hidden_state_layer_ids=[0, 4, 7],
        block_size=BLOCK,
        mask_token_id=MASK,
        **{"draft_vocab_size": len(DRAFT_IDS)} | options,
    )
    head = randomised(getattr(module, f"{kind}DraftModel")(config))
    if head.use_draft_vocab:
        in_draft_vocab = torch.isin(torch.arange(VOCAB), DRAFT_IDS)
        head.load_vocab_mappings(in_draft_vocab, DRAFT_IDS - torch.arange(len(DRAFT_IDS)))
    head.load_verifier_weights()
    head.save_pretrained(tmp_path)
    assert_logits_equal(target, tmp_path, lambda *text: speculators_logits(head, model, *text))


@pytest.mark.parametrize(
    ("method", "more"), [("dflash", []), ("dspark", ["--draft-vocab-size", 99])]
)
@torch.compiler.set_stance("force_eager")
def test_a_trained_head_gives_the_same_logits_in_speculators(
    target, model, tmp_path, run, method, more
):
    arguments = ["--model", target, "--out", tmp_path, "--steps", 2, "--max-length", 64, *more]
    assert run("train", method, *arguments)[0] == 0
    head = load_in_speculators(tmp_path)
    llm = tiny_llm(target, k=5, speculative={"model": tmp_path}, dtype="float32")
    with torch.no_grad():
        for history, drafting in record_rounds(llm, PROMPTS, replace(NARROW, max_tokens=4))[
            1
        ].items():
            expected = speculators_logits(head, model, list(history), drafting.drafts)
            torch.testing.assert_close(torch.stack(drafting.logits), expected, atol=1e-4, rtol=0)


def test_drafts_do_not_depend_on_the_engine(target, dspark):
    assert_drafts_do_not_depend_on_the_engine(target, dspark)


@pytest.mark.parametrize("method", ["dflash", "dspark"])
@pytest.mark.parametrize("platform", [None, WITH_GRAPHS])
def test_a_tree_holds_every_likely_continuation(target, tmp_path, method, platform):
    """Two ids are in play, so a full tree of depth 2 is always accepted to its end."""
    params = replace(NARROW, max_tokens=19, temperature=30.0, top_k=2)
    tree = {"model": save_untrained_head(method, target, tmp_path), "max_total_draft_tokens": 63}
    outputs = tiny_llm(target, k=2, speculative=tree, platform=platform).generate(PROMPTS, params)
    assert ids(outputs) == ids(tiny_llm(target).generate(PROMPTS, params))
    assert [output.stats.steps for output in outputs] == [7] * 3


def test_a_trees_first_children_are_the_chain(target, tmp_path, monkeypatch):
    head = {"model": save_untrained_head("dspark", target, tmp_path)}
    w2 = "markov_head.markov_w2.weight"
    shape = load_file(tmp_path / "model.safetensors")[w2].shape
    edit_head(tmp_path, tensors={w2: 50 * torch.randn(shape)})  # so that the bias decides
    drafted = []
    sample_block = ChainDraftBatch.sample_block

    def recording(*arguments, **options):
        drafts = sample_block(*arguments, **options)
        drafted.append(drafts.tokens[:, :3].tolist())
        return drafts

    monkeypatch.setattr(ChainDraftBatch, "sample_block", recording)
    first_steps = []
    for nodes in (None, 9):
        llm = tiny_llm(target, k=3, speculative=head | {"max_total_draft_tokens": nodes})
        drafted.clear()
        llm.generate(PROMPTS, SamplingParams(max_tokens=6, temperature=0))
        first_steps.append(drafted[0])
    assert first_steps[0] == first_steps[1]


@pytest.mark.parametrize("nodes", [None, 9])
def test_the_default_pool_holds_every_block_up_to_the_contexts_end(target, dspark, nodes):
    settings = {"device": "cpu", "max_model_len": 32, "page_size": 1, "max_num_seqs": 2}
    head = dspark | {"adaptive": False, "max_total_draft_tokens": nodes}
    llm = start_llm(target, speculative_config=head, **settings)
    llm.generate([[5] * 9, [6] * 9], SamplingParams(max_tokens=None, seed=1, ignore_eos=True))
    assert llm._engine.stats().num_preemptions == 0


@pytest.mark.parametrize("nodes", [None, 15])
def test_it_drafts_in_an_adaptive_cascade_up_to_the_contexts_end(target, dspark, nodes):
    cascade = [{"method": "ngram", "prompt_lookup_min": 4, "max_total_draft_tokens": nodes}, dspark]
    settings = {"device": "cpu", "dtype": "float64", "max_model_len": 48, "page_size": 1}
    llm = start_llm(target, speculative_config=cascade, num_pages=48, **settings)
    params = replace(NARROW, max_tokens=None)
    assert ids(llm.generate(PROMPTS, params)) == ids(
        tiny_llm(target, **settings).generate(PROMPTS, params)
    )
    assert llm._engine.stats().draft_counts["dspark"].num_drafts > 0
    assert_all_pages_free(llm)


@pytest.mark.parametrize("options", [{}, {"max_total_draft_tokens": 9}])
def test_it_passes_the_checks(options):
    check("dspark", **options)


def test_the_kernels_draft_as_the_reference_does(tmp_path):
    target = save_tiny_model(tmp_path / "target", num_hidden_layers=1)
    head = {"model": save_untrained_head("dspark", target, tmp_path / "head")}
    logits = []
    for backend in (REFERENCE, TRITON):
        with backend.active():
            settings = {"device": backend.device, "dtype": "float32", "enforce_eager": True}
            llm = tiny_llm(target, k=2, speculative=head, **settings)
            rounds = record_rounds(llm, PROMPTS[2:], replace(NARROW, max_tokens=3))[1]
            logits.append(next(iter(rounds.values())).logits)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


def test_more_drafts_than_the_block_has_are_lowered_with_a_warning(target, dspark, caplog):
    (output,) = tiny_llm(target, k=9, speculative=dspark).generate(PROMPTS[:1], NARROW)
    assert 0 < output.stats.drafted <= 5 * (output.stats.steps - 1)
    assert "drafts 5 tokens at most" in caplog.text


def test_random_weights_need_a_config_alone(target, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LAYER | {"dflash_config": ZLAB}))
    llm = tiny_llm(target, speculative={"model": tmp_path}, load_format="dummy")
    assert llm.generate(PROMPTS[:1], NARROW)[0].stats.drafted


@pytest.mark.parametrize(
    ("config", "tensor", "message"),
    [
        ({"architectures": ["DFlash2DraftModel"]}, None, "architecture DFlash2DraftModel"),
        ({"speculators_model_type": "dflash2"}, None, "speculators_model_type: dflash2"),
        ({"dflash_config": {"projector_type": "domino"}}, None, "projector_type: domino"),
        ({"dflash_config": {"use_swa": True}}, None, "use_swa"),
        ({"markov_head_type": "rnn"}, None, "markov_head_type: rnn"),
        ({"input_embedding_scale": 2.0}, None, "input_embedding_scale"),
        ({"output_multiplier": 0.5}, None, "output_multiplier"),
        ({"final_logit_softcapping": 30.0}, None, "final_logit_softcapping"),
        ({"mask_token_id": None}, None, "needs a number for mask_token_id"),
        ({"mask_token_id": VOCAB}, None, "its mask_token_id is 300"),
        ({"block_size": 999}, None, "999 lookahead tokens"),
        ({"aux_hidden_state_layer_ids": [2, 9]}, None, r"taps layers \[2, 9\]"),
        ({"aux_hidden_state_layer_ids": [2]}, None, "fc.weight"),
        ({"hidden_size": 64}, None, "its hidden_size is 64"),
        ({}, "layers.0.self_attn.qkv_proj.weight", "a fused qkv_proj"),
        ({}, "layers.0.self_attn.sinks", "attention sinks"),
        ({}, "mask_embedding", "a mask embedding"),
        ({}, "prefix_gru.weight", "the tensor prefix_gru.weight"),
    ],
)
def test_what_it_cannot_run_is_refused_by_name(target, tmp_path, config, tensor, message):
    save_untrained_head("dspark", target, tmp_path)
    edit_head(tmp_path, config, tensor and {tensor: torch.zeros(1)})
    with pytest.raises(SpecframeError, match=message):
        tiny_llm(target, speculative={"method": "dspark", "model": tmp_path})


def test_a_hub_heads_mask_embedding_file_is_refused(target, tmp_path, monkeypatch):
    save_untrained_head("dspark", target, tmp_path / "hub")
    torch.save(torch.zeros(32), tmp_path / "hub/mask_embedding.pt")

    def download(name, *, allow_patterns, **options):
        (tmp_path / "cache").mkdir(exist_ok=True)
        for pattern in allow_patterns:
            for path in (tmp_path / "hub").glob(pattern):
                shutil.copy(path, tmp_path / "cache")
        return tmp_path / "cache"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(SpecframeError, match="a mask embedding"):
        tiny_llm(target, speculative={"method": "dspark", "model": "example/masked-head"})


@pytest.mark.gpu
def test_graphs_draft_as_the_cpu_does(target, dspark):
    assert_graphs_draft_as_the_cpu_does(target, dspark)
