"""Inputs for the sampling kernels."""

import torch

from specframe_kernels import SamplingBatchInfo, SamplingRequest


def batch_info(backend, vocab, *options, bitmask=None):
    requests = [SamplingRequest(**({"seed": n} | each)) for n, each in enumerate(options)]
    return SamplingBatchInfo.from_requests(requests, vocab, backend.device, bitmask=bitmask)


def random_logits(kind, *shape):
    logits = torch.randn(shape)
    if kind == "gaussian":
        return 3 * logits
    if kind == "flat":
        return 0.05 * logits
    if kind == "tied":
        return (2 * logits).round()
    if kind == "masked":
        logits = logits.masked_fill(torch.rand(shape) < 0.99, -torch.inf)
        logits[..., -1] = 0
        return logits
    assert kind == "peaked"
    favourites = torch.randint(0, min(shape[-1], 700), (*shape[:-1], 6))
    return (2 * logits).scatter(-1, favourites, 14 + torch.randn(favourites.shape))


def pack_bits(allowed):
    """[..., V] bool to a bitmask [..., ceil(V / 32)] int32."""
    padded = torch.nn.functional.pad(allowed, (0, -allowed.shape[-1] % 32))
    return (padded.unflatten(-1, (-1, 32)).long() << torch.arange(32)).sum(-1).int()
