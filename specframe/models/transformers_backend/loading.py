"""Loads weights through transformers, with our errors for its load report, or makes random ones."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from specframe.errors import SpecframeError, first_line


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' progress bar and load report: what matters in it, we raise."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def load_pretrained(name: str, model_class: Any, source: object, **options: Any) -> tuple[Any, Any]:
    """The model, and the names of the tensors that it had no use for."""
    try:
        with quietly():
            model, report = model_class.from_pretrained(
                source, output_loading_info=True, ignore_mismatched_sizes=True, **options
            )
    except (OSError, RuntimeError, ValueError) as error:
        raise SpecframeError(f"cannot load {name}: {first_line(error)}") from None
    if report["missing_keys"]:
        raise SpecframeError(f"{name} lacks the tensor {min(report['missing_keys'])}")
    if report["mismatched_keys"]:
        tensor, found, wanted = min(report["mismatched_keys"])
        raise SpecframeError(
            f"{tensor} of {name} has shape {list(found)}, and the config calls for {list(wanted)}"
        )
    return model, report["unexpected_keys"]


@contextlib.contextmanager
def random_weights_on(device: torch.device) -> Iterator[None]:
    """A model that is built within this gets its weights on `device`, the same ones each time."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus, device_type="cuda"), device:
        torch.default_generator.manual_seed(0)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(0)
        yield


def experts_for(dtype: torch.dtype) -> dict[str, str]:
    """The grouped GEMM that mixtures of experts default to has no float64."""
    return {"experts_implementation": "eager"} if dtype == torch.float64 else {}
