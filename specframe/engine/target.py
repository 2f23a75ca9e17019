"""Resolving the settings to a `Target`: its checkpoint, device, dtype and limits."""

import jinja2
import torch

from specframe.config.settings import Settings
from specframe.contract.context import Target
from specframe.errors import SpecframeError
from specframe.executor.device import default_dtype, resolve_device, total_memory
from specframe.logs import log
from specframe.model_loader.checkpoint import Checkpoint
from specframe.models.memory import min_weight_bytes
from specframe.models.registry import check_supported, is_native

_DEFAULT_TOKEN_BUDGET = {"cuda": 8192, "cpu": 2048}


def resolve_target(settings: Settings) -> Target:
    device = resolve_device(settings.device)
    dtype = default_dtype(device) if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if dtype == torch.float64 and device.type == "cuda":
        raise SpecframeError("dtype float64 runs on the CPU only")
    if settings.reproducible and device.type == "cpu":
        if dtype.itemsize == 2:
            raise SpecframeError("reproducible: true in 16 bits needs a GPU; use dtype float32")
        log.warning("reproducible changes GPU kernels only; on the CPU rounding almost never shows")
    checkpoint = Checkpoint(
        settings.model,
        random_weights=settings.load_format == "dummy",
        trust_remote_code=settings.trust_remote_code,
        revision=settings.revision,
        tokenizer=settings.tokenizer,
        hf_overrides=settings.hf_overrides,
        quantization=settings.quantization,
    )
    check_supported(checkpoint)
    if settings.reproducible and device.type == "cuda" and not is_native(checkpoint.config):
        raise SpecframeError(
            f"reproducible: true needs the native decoder, and {checkpoint.name} runs on "
            "transformers' kernels; in float32, rounding almost never shows"
        )
    _check_memory(checkpoint, device, dtype)
    _ = checkpoint.tokenizer, checkpoint.eos_token_ids  # damage should show before the weights load
    if settings.chat_template is not None:
        _set_chat_template(checkpoint, settings.chat_template)
    max_model_len = settings.max_model_len or checkpoint.max_positions
    if max_model_len > checkpoint.max_positions:
        raise SpecframeError(
            f"max_model_len is {max_model_len}, "
            f"and {checkpoint.name} was made for {checkpoint.max_positions} positions"
        )
    return Target(
        checkpoint=checkpoint,
        device=device,
        dtype=dtype,
        max_model_len=max_model_len,
        num_slots=min(settings.max_num_seqs, token_budget(settings, device)) + 1,
        reproducible=settings.reproducible,
    )


def token_budget(settings: Settings, device: torch.device) -> int:
    return settings.max_num_batched_tokens or _DEFAULT_TOKEN_BUDGET[device.type]


def _set_chat_template(checkpoint: Checkpoint, template: str) -> None:
    tokenizer = checkpoint.require_tokenizer("chat_template")
    tokenizer.chat_template = template
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    except jinja2.TemplateSyntaxError as error:
        raise SpecframeError(f"chat_template, line {error.lineno}: {error.message}") from None
    except Exception:  # it has compiled, and may well refuse this one conversation
        return


def _check_memory(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
    """By a lower bound, before the download. On the CPU, running out kills without a message."""
    needed = min_weight_bytes(checkpoint, dtype, device)
    if needed > (available := total_memory(device)):
        raise SpecframeError(
            f"{checkpoint.name} does not fit on {device}: its weights need at least "
            f"{needed / 2**30:.1f} GiB, of {available / 2**30:.1f}"
        )
