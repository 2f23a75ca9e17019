"""The GPU memory of quantised weights against their checkpoint's size. Needs a GPU.

python benchmarks/quantized_memory.py

Each checkpoint is written to a temporary folder, with four random layers of the Llama-3.1-8B shape.
The vocabulary is small, since a large LM head, which loads last, would hide the layers' peak.
"""

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from large_shape import SHAPES
from safetensors.torch import save_file

from specframe import Checkpoint
from specframe.core.math_utils import cdiv
from specframe.models.registry import load_model

GROUP = 128
Tensors = dict[str, torch.Tensor]


def words(*shape: int) -> torch.Tensor:
    return torch.randint(2**31, shape, dtype=torch.int32)


def bf16(outputs: int, inputs: int) -> Tensors:
    return {"weight": torch.rand(outputs, inputs, dtype=torch.bfloat16)}


def fp8(outputs: int, inputs: int) -> Tensors:
    codes = torch.randint(127, (outputs, inputs), dtype=torch.uint8)
    scales = torch.rand(cdiv(outputs, GROUP), inputs // GROUP)
    return {"weight": codes.view(torch.float8_e4m3fn), "weight_scale_inv": scales}


def pack_quantized(outputs: int, inputs: int) -> Tensors:
    scales = torch.rand(outputs, inputs // GROUP).bfloat16()
    return {"weight_packed": words(outputs, inputs // 8), "weight_scale": scales}


def gptq(outputs: int, inputs: int) -> Tensors:
    return {
        "qweight": words(inputs // 8, outputs),
        "qzeros": words(inputs // GROUP, outputs // 8),
        "scales": torch.rand(inputs // GROUP, outputs).half(),
    }


def awq(outputs: int, inputs: int) -> Tensors:
    return gptq(outputs, inputs) | {"qweight": words(inputs, outputs // 8)}


INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP}
COMPRESSED = {"format": "pack-quantized", "config_groups": {"0": {"weights": INT4}}}
# Each format's quantization_config, and what makes a module's tensors.
FORMATS: dict[str, tuple[dict[str, Any] | None, Callable[[int, int], Tensors]]] = {
    "bf16": (None, bf16),
    "fp8": ({"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]}, fp8),
    "compressed-tensors int4": (
        {"quant_method": "compressed-tensors"} | COMPRESSED,
        pack_quantized,
    ),
    "gptq": ({"quant_method": "gptq", "bits": 4, "group_size": GROUP}, gptq),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": GROUP}, awq),
}


def module_shapes(config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    width = config["hidden_size"]
    mlp_size = config["intermediate_size"]
    kv_size = width // config["num_attention_heads"] * config["num_key_value_heads"]
    return {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv_size, width),
        "self_attn.v_proj": (kv_size, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (mlp_size, width),
        "mlp.up_proj": (mlp_size, width),
        "mlp.down_proj": (width, mlp_size),
    }


def write_checkpoint(folder: Path, format: str, **overrides: Any) -> int:
    """Returns the bytes of one layer."""
    scheme, make_module = FORMATS[format]
    config = json.loads((SHAPES / "llama-3.1-8b" / "config.json").read_text())
    config |= {"num_hidden_layers": 4, "vocab_size": 1024} | overrides
    if scheme:
        config["quantization_config"] = scheme
    (folder / "config.json").write_text(json.dumps(config))

    width = config["hidden_size"]
    tensors = {"model.norm.weight": torch.ones(width).bfloat16()}
    for name in ("model.embed_tokens", "lm_head"):
        tensors[f"{name}.weight"] = torch.rand(config["vocab_size"], width).bfloat16()
    for index in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{index}"
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{prefix}.{norm}.weight"] = torch.ones(width).bfloat16()
        for module, shape in module_shapes(config).items():
            tensors |= {f"{prefix}.{module}.{key}": x for key, x in make_module(*shape).items()}
    save_file(tensors, folder / "model.safetensors")
    return sum(x.nbytes for name, x in tensors.items() if name.startswith("model.layers.0."))


def measure(name: str, checkpoint: Checkpoint, layer_bytes: int, device: torch.device) -> None:
    size = (checkpoint.folder / "model.safetensors").stat().st_size
    _ = checkpoint.config  # it imports transformers, which is not to be timed
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    start = time.perf_counter()
    model = load_model(checkpoint, torch.bfloat16, device, num_positions=16)
    seconds = time.perf_counter() - start
    held = torch.cuda.memory_allocated() - before
    peak = torch.cuda.max_memory_allocated() - before
    del model
    print(
        f"{name}: the checkpoint has {size / 2**20:.1f} MiB and the weights take "
        f"{held / 2**20:.1f} ({held / size:.3f}x); loading takes {seconds:.1f} s, and its peak is "
        f"{(peak - held) / 2**20:.1f} MiB above them ({(peak - held) / layer_bytes:.2f} layers)"
    )


def measure_all(device: torch.device, **overrides: Any) -> None:
    for format in FORMATS:
        with tempfile.TemporaryDirectory() as folder:
            layer_bytes = write_checkpoint(Path(folder), format, **overrides)
            measure(format, Checkpoint(folder), layer_bytes, device)
            if format == "bf16":
                rounded = Checkpoint(folder, quantization="fp8")
                measure("bf16 with quantization: fp8", rounded, layer_bytes // 2, device)


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    measure_all(torch.device("cuda"))
