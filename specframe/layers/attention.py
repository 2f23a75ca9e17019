"""Self-attention over the paged KV cache."""

from dataclasses import dataclass

import torch

from specframe.layers.linear import Linear
from specframe_kernels.decoder.attention import paged_attention
from specframe_kernels.decoder.paged_rows import PagedRows
from specframe_kernels.decoder.pointwise import sigmoid_gate
from specframe_kernels.decoder.rotary import QKNorm, rope_and_cache


@dataclass(frozen=True, kw_only=True)
class Attention:
    qkv_proj: Linear
    o_proj: Linear
    qk_norm: QKNorm | None
    cos_sin_cache: torch.Tensor
    sliding_window: int | None
    has_gates: bool = False  # each query head is followed by a sigmoid gate for its output

    def __call__(self, normed: torch.Tensor, rows: PagedRows, cache: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv_proj(normed).unflatten(1, (-1, cache.shape[-1]))
        queries = rope_and_cache(
            qkv, rows, cache, self.cos_sin_cache, self.qk_norm, has_gates=self.has_gates
        )
        attended = paged_attention(queries, rows, cache, self.sliding_window)
        if self.has_gates:
            attended = sigmoid_gate(attended, qkv[:, 1 : 2 * queries.shape[1] : 2])
        return self.o_proj(attended.flatten(1))


@dataclass(frozen=True, kw_only=True)
class KVWriter:
    """An attention layer's K and V alone, for states that are attended to and never attend."""

    kv_proj: Linear
    qk_norm: QKNorm | None
    cos_sin_cache: torch.Tensor

    def __call__(self, states: torch.Tensor, rows: PagedRows, cache: torch.Tensor) -> None:
        kv = self.kv_proj(states).unflatten(1, (-1, cache.shape[-1]))
        rope_and_cache(kv, rows, cache, self.cos_sin_cache, self.qk_norm)
