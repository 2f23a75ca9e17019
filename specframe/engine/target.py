"""Resolving the settings to a `Target`: its checkpoint, device, dtype and limits."""

import jinja2
import torch

from specframe.config.settings import Settings
from specframe.contract.context import Target
from specframe.engine.ranks import device_of_rank, ranks_per_device
from specframe.errors import SpecframeError
from specframe.executor.device import default_dtype, starting_device, total_memory
from specframe.logs import log
from specframe.model_loader.checkpoint import Checkpoint
from specframe.models.memory import min_weight_bytes
from specframe.models.registry import check_splits, check_supported, is_native

_DEFAULT_TOKEN_BUDGET = {"cuda": 8192, "cpu": 2048}


def resolve_target(settings: Settings, *, local_rank: int = 0) -> Target:
    """Its `mapping` is that of a single rank: see `with_group`."""
    size = settings.tensor_parallel_size
    device = device_of_rank(settings, local_rank)
    dtype = default_dtype(device) if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if dtype == torch.float64 and device.type == "cuda":
        raise SpecframeError("dtype float64 runs on the CPU only")
    if settings.reproducible and device.type == "cpu":
        _check_reproducible_on_cpu(dtype, size)
    checkpoint = Checkpoint(
        settings.model,
        random_weights=settings.load_format == "dummy",
        trust_remote_code=settings.trust_remote_code,
        revision=settings.revision,
        tokenizer=settings.tokenizer,
        hf_overrides=settings.hf_overrides,
        quantization=settings.quantization,
    )
    with starting_device(device):  # reading the config imports transformers, which takes seconds
        check_supported(checkpoint)
    check_splits(checkpoint, size)
    reproducible = _is_reproducible(settings, checkpoint, device)
    _check_memory(checkpoint, device, dtype, num_devices=size // ranks_per_device(settings, device))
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
        reproducible=reproducible,
    )


def _check_reproducible_on_cpu(dtype: torch.dtype, num_ranks: int) -> None:
    if dtype.itemsize == 2:
        raise SpecframeError("reproducible: true in 16 bits needs a GPU; use dtype float32")
    if num_ranks == 1:  # with more, it still orders their sums
        log.warning("reproducible changes GPU kernels only; on the CPU rounding almost never shows")


def _is_reproducible(settings: Settings, checkpoint: Checkpoint, device: torch.device) -> bool:
    """By default, wherever it is supported."""
    if settings.reproducible is None:
        return device.type == "cuda" and is_native(checkpoint.config)
    if settings.reproducible and device.type == "cuda" and not is_native(checkpoint.config):
        raise SpecframeError(
            f"reproducible: true needs the native decoder, and {checkpoint.name} runs on "
            "transformers' kernels; in float32, rounding almost never shows"
        )
    return settings.reproducible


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


def _check_memory(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, *, num_devices: int
) -> None:
    """By a lower bound, before the download. On the CPU, running out kills without a message."""
    needed = min_weight_bytes(checkpoint, dtype, device) / num_devices
    if needed > (available := total_memory(device)):
        raise SpecframeError(
            f"{checkpoint.name} does not fit on {device}: its weights need at least "
            f"{needed / 2**30:.1f} GiB, of {available / 2**30:.1f}"
        )
