"""The uploads that run before any request, since torch loads a kernel on its first use."""

import numpy as np

from specframe.core.math_utils import cdiv
from specframe.executor.input_batch import InputBatch, NewRequest
from specframe.scheduler.output import AdmittedRequest, NewPage, NewSnapshot
from specframe_kernels import SamplingRequest


def warm_up_uploads(batch: InputBatch) -> None:
    """They leave no trace: each admission overwrites all of its slot's state."""
    sampling = SamplingRequest(seed=0, logit_bias={0: 1.0}, stop_token_ids=[0], constrained=True)
    for shift in range(batch.max_model_len.bit_length()):  # pinned memory comes in powers of two
        length = batch.max_model_len >> shift
        request = AdmittedRequest(
            request_id=-1,
            slot=0,
            pages=[0],
            token_ids=[0] * length,
            prompt_len=cdiv(length, 2),
            max_len=0,
        )
        batch.add_requests([NewRequest(admitted=request, sampling=sampling, num_logprobs=None)])
    slot = batch.padding_slot
    batch.add_pages([NewPage(slot=slot, column=0, page=0)])
    if batch.states is not None and batch.states.size.num_snapshots:
        batch.states.add_snapshots([NewSnapshot(slot=slot, column=0, entry=0)])
    batch.set_grammar_masks([slot], np.full((1, 1, cdiv(batch.vocab_size, 32)), -1, np.int32))
