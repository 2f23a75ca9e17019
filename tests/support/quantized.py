"""Rewrites a checkpoint in each quantised layout, with a float32 twin of the same values."""

import json
import shutil
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

GROUP = 32
BLOCK = (32, 64)
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
# K and V have 24 outputs, so they end within a block of scales. 96 inputs end within one too.
# A tensor-parallel rank's part starts within a block, and within a group.
SIZES = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 24, "num_key_value_heads": 1}
SIZES["initializer_range"] = 0.15


def fp8(weight, block, scale_dtype=torch.float32):
    """The codes, a scale for each block, and the values that they stand for."""
    outputs, inputs = weight.shape
    padded = F.pad(weight, (0, -inputs % block[1], 0, -outputs % block[0]))
    peaks = F.max_pool2d(padded.abs()[None], block)[0]
    # Scales differ, so that one from the wrong block shows.
    scales = (peaks / 448 * (1 + 3 * torch.rand_like(peaks))).to(scale_dtype)
    spread = torch.kron(scales.float(), torch.ones(block))[:outputs, :inputs]
    codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def int4(weight, symmetric, scale_dtype):
    """Codes [N, K], scales and zeros [N, G], and the values that they stand for."""
    groups = weight.unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(2, keepdim=True) / 7.5).to(scale_dtype)
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(6, 11, scales.shape)
    codes = ((groups / scales).round() + zeros).clamp(0, 15).long()
    values = (codes - zeros) * scales.float()
    return codes.flatten(1), scales[..., 0], zeros[..., 0], values.flatten(1)


def pack(codes, order=range(8)):
    """Eight codes of the last axis in an int32. Nibble i, from the lowest, is code `order[i]`."""
    nibbles = F.pad(codes, (0, -codes.shape[-1] % 8)).unflatten(-1, (-1, 8))[..., list(order)]
    return (nibbles << 4 * torch.arange(8)).sum(-1).to(torch.int32)


def _fp8_block(weight, suffix="weight_scale_inv"):
    codes, scales, values = fp8(weight, BLOCK)
    return {"weight": codes, suffix: scales}, values


def _fp8_tensor(weight, suffix="weight_scale", unused="input_scale"):
    codes, scales, values = fp8(weight, weight.shape)
    return {"weight": codes, suffix: scales[0, 0], unused: torch.ones(())}, values


def _fp8_channel(weight):
    codes, scales, values = fp8(weight, (1, weight.shape[1]), torch.bfloat16)
    return {"weight": codes, "weight_scale": scales}, values


def _pack_quantized(weight, symmetric):
    codes, scales, zeros, values = int4(weight, symmetric, torch.bfloat16)
    stored = {"weight_packed": pack(codes), "weight_scale": scales}
    stored["weight_shape"] = torch.tensor(weight.shape)
    return stored | ({} if symmetric else {"weight_zero_point": pack(zeros.T).T}), values


def _gptq(weight, offset):
    codes, scales, zeros, values = int4(weight, False, torch.float16)
    stored = {"qweight": pack(codes).T, "scales": scales.T, "qzeros": pack(zeros.T - offset)}
    return stored | {"g_idx": (torch.arange(weight.shape[1]) // GROUP).int()}, values


def _awq(weight):
    codes, scales, zeros, values = int4(weight, False, torch.float16)
    stored = {"qweight": pack(codes.T, AWQ_ORDER), "qzeros": pack(zeros.T, AWQ_ORDER)}
    return stored | {"scales": scales.T}, values


def compressed_tensors(layout, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"0": group}}


_FP8 = {"type": "float", "num_bits": 8}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False}
_GPTQ["dynamic"] = {"-:lm_head": {}, "+:.*mlp.*": {"bits": 4}}  # neither changes the layout
# Each layout's quantization_config, and a function from a weight to (its tensors, their values).
LAYOUTS = {
    "fp8 by block": ({"quant_method": "fp8", "weight_block_size": BLOCK}, _fp8_block),
    "fp8 by tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, _fp8_tensor),
    "fp8 by tensor, from transformers": (
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        lambda weight: _fp8_tensor(weight, "weight_scale_inv", "activation_scale"),
    ),
    "compressed fp8 by channel": (
        compressed_tensors("float-quantized", **_FP8, strategy="channel"),
        _fp8_channel,
    ),
    "compressed fp8 by block": (
        compressed_tensors("float-quantized", **_FP8, strategy="block", block_structure=BLOCK),
        lambda weight: _fp8_block(weight, "weight_scale"),
    ),
    "compressed int4": (
        compressed_tensors("pack-quantized", **INT4, symmetric=True),
        lambda weight: _pack_quantized(weight, symmetric=True),
    ),
    "compressed int4 with zeros": (
        compressed_tensors("pack-quantized", **INT4, symmetric=False),
        lambda weight: _pack_quantized(weight, symmetric=False),
    ),
    "gptq": (_GPTQ, lambda weight: _gptq(weight, offset=1)),
    "gptq_v2": (_GPTQ | {"format": "gptq_v2"}, lambda weight: _gptq(weight, offset=0)),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}, _awq),
}


def read_checkpoint(folder):
    tensors = load_file(Path(folder, "model.safetensors"))
    config = json.loads(Path(folder, "config.json").read_text())
    return {name: tensor.clone() for name, tensor in tensors.items()}, config


def write_checkpoint(folder, tensors, config):
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, Path(folder, "model.safetensors"), metadata={"format": "pt"})
    Path(folder, "config.json").write_text(json.dumps(config))
    return str(folder)


def save_quantized(source, folder, layout, modules=("_proj",)):
    """The folders of the quantised copy and its twin. Modules are given by how their names end."""
    scheme, quantize = LAYOUTS[layout]
    tensors, config = read_checkpoint(source)
    twin = dict(tensors)
    for name in [x for x in tensors if x.removesuffix(".weight").endswith(modules)]:
        if name.endswith(".weight"):
            stored, twin[name] = quantize(tensors.pop(name).float())
            tensors |= {name.removesuffix("weight") + key: value for key, value in stored.items()}
    folders = [shutil.copytree(source, Path(folder, name)) for name in ("quantized", "twin")]
    return (
        write_checkpoint(folders[0], tensors, config | {"quantization_config": scheme}),
        write_checkpoint(folders[1], twin, config),
    )
