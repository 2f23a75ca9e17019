"""Tiny random models with a byte-level tokenizer, written by transformers."""

import torch
import transformers

from specframe import LLM
from specframe.config.settings import load_settings
from specframe.testing import tiny

EOS = 0
VOCAB = 300  # two sampling blocks, and wider than the tokenizer
MERGES = [("a", "b"), ("ab", "c"), ("{", '"'), ("Ġ", "t"), ("!", "Ã")]
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_ROUTED = _EXPERTS | {
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_GEMMA = {
    "head_dim": 16,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention"],
}
# Families that run on the transformers backend, with what makes each small or different.
OTHER_FAMILIES = {
    "gpt2": {"num_key_value_heads": 4, "scale_attn_by_inverse_layer_idx": True},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gemma3_text": _GEMMA,
    "qwen2_moe": _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 24},
    "deepseek_v3": _ROUTED
    | {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16}
    | {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6},
}
NATIVE_MIXTURES = {
    "qwen3_moe": _EXPERTS | {"num_experts": 6, "norm_topk_prob": True, "mlp_only_layers": [0]},
    "glm4_moe": _ROUTED
    | {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
    | {"routed_scaling_factor": 2.5, "head_dim": 16, "use_qk_norm": True, "attention_bias": True},
}


def byte_tokenizer(merges=MERGES):
    return tiny.byte_tokenizer(merges)


def tiny_model(family="llama", seed=0, **overrides):
    sizes = {
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "initializer_range": 0.3,
        "bos_token_id": None,
        "eos_token_id": EOS,
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **(sizes | overrides))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        # Left at 1 and 0, a swapped norm or a dropped bias would go unnoticed.
        if parameter.ndim == 1:
            torch.nn.init.normal_(parameter, 1.0 if "norm" in name else 0.0, 0.2)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            torch.nn.init.normal_(buffer, 0.0, 0.2)
    return model


def save_tiny_model(folder, family="llama", seed=0, *, tokenizer=None, shard="1GB", **overrides):
    tiny_model(family, seed, **overrides).save_pretrained(folder, max_shard_size=shard)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return str(folder)


def start_llm(folder, drafter=None, platform=None, **settings):
    """An `LLM` on a simulated clock or with imitated graphs, if `platform` has those."""
    llm = LLM.__new__(LLM)
    llm._start(load_settings(None, {"model": folder, **settings}), drafter, platform)
    return llm


def tiny_llm(folder, drafter=None, k=4, speculative=None, **settings):
    """In float64 on the CPU with a fixed draft length, so that runs are exactly comparable."""
    if drafter is not None or speculative is not None:
        fixed = {"num_speculative_tokens": k, "adaptive": False}
        settings["speculative_config"] = fixed | (speculative or {})
    defaults = {"device": "cpu", "dtype": "float64", "max_num_seqs": 8}
    return start_llm(folder, drafter, **(defaults | settings))


def random_prompts(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(1, 257, (n,), generator=generator).tolist() for n in lengths]


def ids(outputs):
    return [output.token_ids for output in outputs]


def count_rows(llm):
    """A list that gains the number of rows in each of the target's passes."""
    model, rows = llm._engine.runner.model, []
    forward = model.forward
    model.forward = lambda tokens, *more: rows.append(len(tokens)) or forward(tokens, *more)
    return rows


def poison_embedding(llm, token):
    llm._engine.runner.model._vocabulary.embedding[token] = torch.nan


def assert_all_pages_free(llm):
    scheduler = llm._engine.scheduler
    scheduler.audit()
    assert scheduler.pages.num_free == scheduler.pages.num_pages
    assert not llm._engine.has_requests
