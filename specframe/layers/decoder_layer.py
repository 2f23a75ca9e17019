"""A pre-norm decoder layer: a token mixer, then an MLP."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from specframe.layers.mlp import MLP
from specframe.layers.norm import HiddenAndResidual, Norm
from specframe_kernels.decoder.indexing import take_rows
from specframe_kernels.decoder.paged_rows import PagedRows

# A decoder layer of any backend. It takes its input, the rows and its layer of the cache.
Layer = Callable[[HiddenAndResidual, PagedRows, torch.Tensor], HiddenAndResidual]
# Attention or a recurrent layer. It takes normed [T, H], the rows and its layer of the cache.
TokenMixer = Callable[[torch.Tensor, PagedRows, torch.Tensor], torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class FeedForward:
    """The second half of a decoder layer."""

    norm: Norm
    mlp: MLP

    def __call__(self, hidden: torch.Tensor, residual: torch.Tensor) -> HiddenAndResidual:
        normed, residual = self.norm.of_sum(hidden, residual)
        return self.mlp(normed), residual


@dataclass(frozen=True, kw_only=True)
class DecoderLayer:
    input_norm: Norm
    mixer: TokenMixer
    feed_forward: FeedForward

    def __call__(
        self, states: HiddenAndResidual, rows: PagedRows, cache: torch.Tensor
    ) -> HiddenAndResidual:
        return self.forward(states, rows, cache)[0]

    def forward(
        self,
        states: HiddenAndResidual,
        rows: PagedRows,
        cache: torch.Tensor,
        output_rows: torch.Tensor | None = None,
    ) -> tuple[HiddenAndResidual, torch.Tensor]:
        """The layer's output, and its summed input, which heads use as auxiliary hidden states.

        With `output_rows` [N], the output is [N, H]. The mixer still reads and caches every row.
        """
        normed, summed_input = self.input_norm.of_sum(*states)
        mixed = self.mixer(normed, rows, cache)
        residual = summed_input
        if output_rows is not None:
            mixed = take_rows(mixed, output_rows)
            residual = take_rows(residual, output_rows)
        return self.feed_forward(mixed, residual), summed_input
