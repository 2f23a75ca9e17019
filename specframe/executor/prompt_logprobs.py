"""The logprobs of a prompt's own tokens, computed a few rows at a time to bound the logits."""

from typing import NamedTuple

import torch

from specframe.models.base import CausalModel
from specframe.scheduler.output import PrefillChunk
from specframe_kernels import Logprobs, token_logprobs

# 65 rows of a 128k vocabulary. A logit and its temporaries take 32 bytes at worst, so 256 MiB.
_MAX_LOGITS = 2**23


class ScoredChunk(NamedTuple):
    chunk: PrefillChunk
    logprobs: Logprobs  # [1, len(chunk.scored), 1 + top n], of the token after each position


def score_chunk(
    chunk: PrefillChunk,
    hidden: torch.Tensor,
    *,
    model: CausalModel,
    token_table: torch.Tensor,
    vocab_size: int,
) -> ScoredChunk:
    """`hidden` [rows, H] starts with the chunk's rows, and `token_table` is [slots, positions]."""
    scored = chunk.scored
    hidden = hidden[scored.start - chunk.start : scored.stop - chunk.start]
    next_tokens = token_table[chunk.slot, scored.start + 1 : scored.stop + 1]
    max_rows = max(_MAX_LOGITS // vocab_size, 1)
    shape = (1, len(scored), 1 + chunk.num_top_logprobs)
    # Allocated up front: small results between the large logits would fragment the CPU's heap.
    ids = next_tokens.new_empty(shape)
    values = hidden.new_empty(shape, dtype=torch.promote_types(hidden.dtype, torch.float32))
    for start in range(0, len(scored), max_rows):
        rows = slice(start, start + max_rows)
        ids[:, rows], values[:, rows] = token_logprobs(
            model.logits(hidden[rows])[None], next_tokens[None, rows], chunk.num_top_logprobs
        )
    return ScoredChunk(chunk=chunk, logprobs=Logprobs(ids, values))
