"""The decoder that runs every native family."""

from collections.abc import Sequence

import torch

from specframe.core.cache_spec import CacheSpec, KVShape
from specframe.layers.norm import HiddenAndResidual
from specframe.layers.vocabulary import Vocabulary
from specframe.models.base import CausalModel, ModelOutput, concat_aux_states
from specframe.models.llama import LlamaLayers
from specframe_kernels.decoder.indexing import take_rows
from specframe_kernels.decoder.paged_rows import PagedRows


class NativeModel(CausalModel):
    capturable = True

    def __init__(self, family: LlamaLayers) -> None:
        config = family.config
        load = family.load
        prefixes = [f"model.layers.{index}" for index in range(config.num_hidden_layers)]
        self._cache_specs = tuple(family.cache_specs(config, load.mapping.size))
        self.kv_shapes = [spec for spec in family.cache_specs(config) if isinstance(spec, KVShape)]
        self._vocabulary = Vocabulary(
            load,
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            may_be_tied=config.tie_word_embeddings,
        )
        self._layers = [
            family.layer(prefix, index, family.mixer(prefix, index))
            for index, prefix in enumerate(prefixes)
        ]
        self._norm = family.norm("model.norm")
        load.refuse_unread("lm_head.", "model.norm.", *(f"{prefix}." for prefix in prefixes))

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        return self._cache_specs

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._vocabulary.embed(tokens)

    def forward(
        self,
        tokens: torch.Tensor,
        rows: PagedRows,
        kv_layers: Sequence[torch.Tensor],
        tapped_layers: Sequence[int] = (),
        output_rows: torch.Tensor | None = None,
    ) -> ModelOutput:
        states: HiddenAndResidual = (self.embed(tokens), None)
        aux_states = {}
        for index, (layer, cache) in enumerate(zip(self._layers, kv_layers, strict=True)):
            # Each earlier layer's output gives the next one's keys and values, for every row.
            kept_rows = output_rows if layer is self._layers[-1] else None
            states, tap = layer.forward(states, rows, cache, kept_rows)
            if index in tapped_layers:
                aux_states[index] = tap if output_rows is None else take_rows(tap, output_rows)
        hidden, aux_states[len(self._layers)] = self._norm.of_sum(*states)
        return ModelOutput(hidden=hidden, taps=concat_aux_states(aux_states, tapped_layers))

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._vocabulary.logits(hidden)
