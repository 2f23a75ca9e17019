"""Placing tensor-parallel ranks on devices, and joining them in a group."""

from dataclasses import replace

import torch

from specframe.config.settings import Settings
from specframe.contract.context import Target
from specframe.distributed.groups import join_group
from specframe.distributed.messages import Build
from specframe.distributed.torchrun import find_launch
from specframe.errors import SpecframeError
from specframe.executor.device import device_context, resolve_device
from specframe.logs import log


def device_of_rank(settings: Settings, local_rank: int) -> torch.device:
    device = resolve_device(settings.device)
    if settings.tensor_parallel_size == 1 or device.type == "cpu":
        return device
    if ranks_per_device(settings, device) > 1:
        log.warning(
            "all ranks share one GPU, over gloo and without graphs, which is for tests only; "
            "to choose GPUs, set CUDA_VISIBLE_DEVICES and not device",
            device=settings.device,
        )
    if settings.device.startswith("cuda:"):
        return device
    if _num_local_ranks(settings) > torch.cuda.device_count():
        raise SpecframeError(
            f"tensor_parallel_size {settings.tensor_parallel_size} needs "
            f"{_num_local_ranks(settings)} GPUs on this machine, and torch finds "
            f"{torch.cuda.device_count()}"
        )
    return torch.device("cuda", local_rank)


def with_group(target: Target, settings: Settings, build: Build, *, rank: int) -> Target:
    """The same target as one rank of several. It returns once they have all called this."""
    device = target.device
    with device_context(device):
        mapping = join_group(
            build.store,
            name=str(build.engine_id),
            rank=rank,
            size=settings.tensor_parallel_size,
            device=device,
            uses_nccl=device.type == "cuda" and ranks_per_device(settings, device) == 1,
        )
    return replace(target, mapping=mapping)


def ranks_per_device(settings: Settings, device: torch.device) -> int:
    """Each rank has a GPU to itself, unless the settings name one for all."""
    is_shared = device.type == "cpu" or settings.device.startswith("cuda:")
    return _num_local_ranks(settings) if is_shared else 1


def _num_local_ranks(settings: Settings) -> int:
    launch = find_launch(settings.tensor_parallel_size)
    return launch.num_local_ranks if launch else settings.tensor_parallel_size
