"""How much of the device's memory the caches may take."""

import torch

from specframe.contract.context import Target
from specframe.errors import SpecframeError
from specframe.executor.device import total_memory
from specframe.layers.collectives import smallest
from specframe.model_loader.model_config import mlp_size_of

_GPU_MEMORY_SHARE = 0.85  # of what is free
_MIN_GPU_MEMORY_SHARE = 0.25
_CPU_MEMORY_SHARE = 0.25  # reserved only: the system commits a page when it is first written


class MemoryBudget:
    """Made before the weights load, so that it can tell the engine's memory from any other."""

    def __init__(
        self, target: Target, gpu_memory_utilization: float | None, *, num_sharing: int = 1
    ) -> None:
        self._num_sharing = num_sharing  # the ranks on this device
        self._target = target
        self._share = gpu_memory_utilization if target.device.type == "cuda" else None
        self._reserved_by_others = 0  # such as an earlier `LLM` of this process
        if self._share is None:
            return
        free, total = _gpu_memory(target.device)
        self._reserved_by_others = torch.cuda.memory_reserved(target.device)
        if self._share * total > free:
            raise SpecframeError(
                f"gpu_memory_utilization {self._share} asks for {_gib(self._share * total)}, "
                f"and {target.device} has {_gib(free)} free"
            )

    def cache_bytes(self, *, token_budget: int, max_decode_rows: int) -> float:
        """What caches may still take, beside one step's activations. All ranks get one answer."""
        own = self._own_cache_bytes(token_budget, max_decode_rows) / self._num_sharing
        return smallest(own, self._target.mapping, self._target.device)

    def _own_cache_bytes(self, token_budget: int, max_decode_rows: int) -> float:
        device = self._target.device
        if device.type != "cuda":
            return total_memory(device) * _CPU_MEMORY_SHARE
        free, total = _gpu_memory(device)
        activations = _activation_bytes(self._target, token_budget, max_decode_rows)
        if self._share is None:
            # A small card gets a pool all the same: with few pages, few requests run at once.
            return max(free * _GPU_MEMORY_SHARE - activations, free * _MIN_GPU_MEMORY_SHARE)
        allowed = self._share * total
        used = torch.cuda.memory_reserved(device) - self._reserved_by_others
        if used + activations >= allowed:
            raise SpecframeError(
                f"gpu_memory_utilization {self._share} allows {_gib(allowed)}, which leaves no "
                f"cache beside {_gib(used)} of weights and buffers and {_gib(activations)} for a "
                "step; raise it, or lower max_num_seqs or max_num_batched_tokens"
            )
        return allowed - used - activations


def _gpu_memory(device: torch.device) -> tuple[int, int]:
    """The free and the total bytes, once torch has given back what it does not use."""
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)


def _gib(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:.1f} GiB"


def _activation_bytes(target: Target, num_rows: int, max_decode_rows: int) -> int:
    """A generous bound on the largest step's activations, logits and sampler temporaries."""
    config = target.checkpoint.config
    mlp_size = mlp_size_of(config) or 4 * config.hidden_size
    activations = num_rows * (4 * mlp_size + 16 * config.hidden_size)
    sampled_rows = min(max_decode_rows, num_rows)
    return activations * target.dtype.itemsize + sampled_rows * config.vocab_size * 24
