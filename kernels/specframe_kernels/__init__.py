"""Sampling and draft verification for speculative decoding: tensors in, tensors out.

Each op runs a Triton kernel on CUDA tensors and a PyTorch reference implementation on others, and
can be captured in a CUDA graph. Only the names below are public.
"""

from specframe_kernels.decoder.subset_logits import subset_logits
from specframe_kernels.decoder.tree_attention import tree_attention
from specframe_kernels.sampling.counting import count_tokens
from specframe_kernels.sampling.drop_in import (
    chain_speculative_sampling_target_only,
    verify_chain_greedy,
)
from specframe_kernels.sampling.logprobs import Logprobs, token_logprobs
from specframe_kernels.sampling.options import Features, SamplingRequest
from specframe_kernels.sampling.pools import SamplingBatchInfo, SamplingPools
from specframe_kernels.sampling.probabilities import token_probabilities
from specframe_kernels.sampling.processing import process_logits
from specframe_kernels.sampling.sample import Samples, sample_tokens
from specframe_kernels.sampling.tree_matching import TreeVerdict, verify_tree
from specframe_kernels.sampling.verify import (
    Verdict,
    verify_match,
    verify_rejection,
    verify_threshold,
)

__all__ = [
    "Features",
    "Logprobs",
    "Samples",
    "SamplingBatchInfo",
    "SamplingPools",
    "SamplingRequest",
    "TreeVerdict",
    "Verdict",
    "chain_speculative_sampling_target_only",
    "count_tokens",
    "process_logits",
    "sample_tokens",
    "subset_logits",
    "token_logprobs",
    "token_probabilities",
    "tree_attention",
    "verify_chain_greedy",
    "verify_match",
    "verify_rejection",
    "verify_threshold",
    "verify_tree",
]
