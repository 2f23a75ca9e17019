"""The interface of a causal language model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from specframe.core.cache_spec import CacheSpec, KVShape
from specframe_kernels.decoder.indexing import take_rows
from specframe_kernels.decoder.paged_rows import PagedRows
from specframe_kernels.decoder.pointwise import concat_rows


@dataclass(frozen=True)
class ModelOutput:
    hidden: torch.Tensor  # [T, H], after the final norm
    taps: torch.Tensor | None  # [T, len(tapped_layers) * H]: the auxiliary hidden states


class CausalModel(ABC):
    """What the engine and the drafters call."""

    kv_shapes: list[KVShape]  # one for each attention layer, with the heads of all ranks
    capturable: bool  # in a CUDA graph

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        """This rank's, for each of the `kv_layers` that `forward` takes, recurrent ones too."""
        return tuple(self.kv_shapes)

    @abstractmethod
    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        """[T] ids to [T, H]."""

    @abstractmethod
    def forward(
        self,
        tokens: torch.Tensor,
        rows: PagedRows,
        kv_layers: Sequence[torch.Tensor],
        tapped_layers: Sequence[int] = (),
        output_rows: torch.Tensor | None = None,
    ) -> ModelOutput:
        """Run `tokens` [T] at `rows`, and write their keys and values into `kv_layers`.

        With `output_rows` [N], the output has only those rows, which can save work on the others.
        """

    @abstractmethod
    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """[T, H] to [T, V]."""


def take_output_rows(output: ModelOutput, rows: torch.Tensor) -> ModelOutput:
    taps = None if output.taps is None else take_rows(output.taps, rows)
    return ModelOutput(hidden=take_rows(output.hidden, rows), taps=taps)


def concat_aux_states(
    layer_inputs: dict[int, torch.Tensor], tapped_layers: Sequence[int]
) -> torch.Tensor | None:
    """`ModelOutput.taps`, from the hidden states that entered each tapped layer."""
    if len(tapped_layers) == 1:
        return layer_inputs[tapped_layers[0]]
    return concat_rows([layer_inputs[index] for index in tapped_layers]) if tapped_layers else None
