"""Held-out tokens per step, without running the engine.

On a greedy text the accepted drafts are the text itself, so unrolling the head over the text shows
exactly which drafts the engine would have kept.
"""

from collections.abc import Iterable

import torch

from specframe.contract.training import TrainableHead, TrainingBatch

DRAFTS = 4


@torch.no_grad()
def tokens_per_step(head: TrainableHead, batches: Iterable[TrainingBatch]) -> float:
    tokens = steps = 0
    for batch in batches:
        # Row t drafts after token t + 1, if that is of the answer.
        drafting = batch.ahead(batch.is_answer, 1)
        hits = []
        for step, states in enumerate(head.unroll(batch, DRAFTS)):
            choices = head.logits(states[drafting]).argmax(-1)
            drafts = choices if head.target_ids is None else head.target_ids[choices]
            hits.append(drafts == batch.ahead(batch.tokens, step + 2)[drafting])
        runs = torch.stack(hits).cumprod(0).sum(0)
        for accepted in runs.split(drafting.sum(1).tolist()):
            position, lengths = 0, accepted.tolist()
            while position < len(lengths) - 1:
                position, steps = position + lengths[position] + 1, steps + 1
            tokens += len(lengths) - 1
    return tokens / steps if steps else 1.0
