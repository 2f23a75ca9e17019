"""Tiny random Qwen3.5 and Qwen3-Next checkpoints, in their published layouts."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.models import EOS, VOCAB, byte_tokenizer

HYBRIDS = ["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_next"]
_WIDTH = 32
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
_TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": _WIDTH,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,  # unlike the keys', so that a transposed state fails
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
_DENSE = {"intermediate_size": 48}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 24,
}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_VISION |= {"out_hidden_size": _WIDTH, "num_position_embeddings": 4}


def hybrid_model(family, seed=0, sizes=None):
    """`qwen3_5` and `qwen3_5_moe` are multimodal wrappers, and the others text models."""
    text = _TEXT | {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}}
    text |= {"qwen3_5_moe": _EXPERTS, "qwen3_next": _DENSE | _EXPERTS}.get(family, _DENSE)
    text |= sizes or {}
    torch.manual_seed(seed)
    if family in ("qwen3_5", "qwen3_5_moe"):
        config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=_VISION)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        if family == "qwen3_next":
            text |= {"rope_parameters": dict(_ROPE), "mlp_only_layers": [0]}
        config = transformers.AutoConfig.for_model(family, **text)
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # a slow decay, so that a stale state shows
            tensor.uniform_(-4, 0)
        elif tensor.ndim == 1:
            tensor.add_(0.2 * torch.randn_like(tensor))
        else:
            tensor.normal_(std=0.5 if "conv1d" in name else 0.2)
    return model.eval()


def save_hybrid(folder, family="qwen3_5", seed=0, sizes=None, **config_changes):
    """All but `qwen3_5_text` get a random MTP module, which transformers does not know of."""
    hybrid_model(family, seed, sizes).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    if family != "qwen3_5_text":
        shapes = {
            f"mtp.layers.0.{name.partition('layers.1.')[2]}": tensor.shape
            for name, tensor in tensors.items()
            if "layers.1." in name
        }
        shapes["mtp.fc.weight"] = (_WIDTH, 2 * _WIDTH)
        for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            shapes[f"mtp.{norm}.weight"] = (_WIDTH,)
        tensors |= {name: 0.2 * torch.randn(shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(config_changes)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
