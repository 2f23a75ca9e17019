"""The embedding and the LM head, which tensor parallelism splits by id."""

import torch
import torch.nn.functional as F

from specframe.core.mapping import Mapping
from specframe.core.math_utils import cdiv
from specframe.layers.collectives import all_gather, all_reduce
from specframe.layers.parameters import ParameterLoader
from specframe.model_loader.shards import Shard
from specframe_kernels.decoder.indexing import take_rows


class Vocabulary:
    """Each rank holds a run of ids. The last runs may be shorter, so any vocabulary divides."""

    def __init__(
        self, load: ParameterLoader, *, vocab_size: int, hidden_size: int, may_be_tied: bool
    ) -> None:
        self._mapping = load.mapping
        self._vocab_size = vocab_size
        self._ids = _own_ids(vocab_size, load.mapping)
        shard = Shard(vocab_size, (self._ids,))
        self.embedding = load.tensor("model.embed_tokens.weight", shard, hidden_size)
        self._lm_head = load.lm_head(self.embedding, shard, may_be_tied=may_be_tied)

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        if self._mapping.group is None:
            return take_rows(self.embedding, tokens)
        rows = tokens - self._ids.start
        own_rows = rows.clamp(0, len(self._ids) - 1)
        embedded = take_rows(self.embedding, own_rows)
        embedded.masked_fill_((rows != own_rows)[..., None], 0)
        return all_reduce(embedded, self._mapping)  # exact in any order: all but one term are 0

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = self._lm_head(hidden)
        if self._mapping.group is None:
            return logits
        if padding := cdiv(self._vocab_size, self._mapping.size) - len(self._ids):
            logits = F.pad(logits, (0, padding))
        by_rank = all_gather(logits, self._mapping)  # [size, T, ids]
        return by_rank.movedim(0, -2).flatten(-2)[..., : self._vocab_size].contiguous()


def _own_ids(vocab_size: int, mapping: Mapping) -> range:
    run = cdiv(vocab_size, mapping.size)
    return range(vocab_size)[mapping.rank * run : (mapping.rank + 1) * run]
