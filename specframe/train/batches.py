"""Batching the training texts, and computing the target's hidden states for them."""

import random
from collections.abc import Iterator, Sequence

import torch

from specframe.contract.context import Target
from specframe.contract.training import Teacher, TrainingBatch
from specframe.core.cache_spec import CacheSpec, KVShape
from specframe.layers.recurrent_cache import entry_bytes
from specframe.models.registry import load_model
from specframe.train.corpus import Text
from specframe_kernels.decoder.paged_rows import PagedRows

TOKENS_PER_BATCH = {"cuda": 8192, "cpu": 1024}


class Batcher:
    """Runs the target on each batch. Stored hidden states would be larger than the model."""

    def __init__(self, target: Target, tapped_layers: Sequence[int]) -> None:
        self._target = target
        self._tapped_layers = tapped_layers
        with torch.no_grad():
            self._model = load_model(
                target.checkpoint, target.dtype, target.device, target.max_model_len
            )

    @torch.no_grad()
    def teacher(self, texts: Sequence[Text]) -> Teacher:
        target = self._target
        model = self._model
        answers = torch.tensor(
            [token for text in texts for token in text.tokens[text.prompt_length :]]
        )
        counts = answers.bincount(minlength=target.checkpoint.vocab_size)
        identity = torch.eye(target.checkpoint.config.hidden_size).to(target.device, target.dtype)
        # Any backend's LM head can be read from what it makes of zeros and of the identity.
        bias = model.logits(torch.zeros_like(identity[:1]))[0].float()
        return Teacher(
            embed=model.embed,
            logits=torch.no_grad()(model.logits),
            head_weight=(model.logits(identity).float() - bias).T.contiguous(),
            head_bias=bias if bias.any() else None,
            token_counts=counts.to(target.device),
        )

    def groups(self, texts: Sequence[Text], generator: random.Random) -> list[list[Text]]:
        """Buckets the texts by length, which keeps padding low, and shuffles the buckets."""
        budget = TOKENS_PER_BATCH[self._target.device.type]
        groups: list[list[Text]] = [[]]
        for text in sorted(texts, key=lambda text: len(text.tokens) * generator.uniform(1, 1.1)):
            if groups[-1] and (len(groups[-1]) + 1) * len(text.tokens) > budget:
                groups.append([])
            groups[-1].append(text)
        return generator.sample(groups, len(groups))

    def endless(self, texts: Sequence[Text], seed: int, skip: int) -> Iterator[TrainingBatch]:
        """Batches for epoch after epoch. A resumed run gives the same seed, and `skip`."""
        generator = random.Random(seed)
        while True:
            groups = self.groups(texts, generator)
            yield from map(self.batch, groups[skip:])
            skip = max(skip - len(groups), 0)

    @torch.no_grad()
    def batch(self, texts: Sequence[Text]) -> TrainingBatch:
        device = self._target.device
        length = max(len(text.tokens) for text in texts)
        padded = [text.tokens + [0] * (length - len(text.tokens)) for text in texts]
        tokens = torch.tensor(padded, device=device)
        bounds = torch.tensor(
            [(text.prompt_length, len(text.tokens)) for text in texts], device=device
        )
        positions = torch.arange(length, device=device)
        # A layer reads only what it has just written, so layers of one shape can share a cache.
        caches = {spec: self._new_cache(spec, tokens) for spec in set(self._model.cache_specs)}
        output = self._model.forward(
            tokens.flatten(),
            PagedRows.whole_texts(len(texts), length, device),
            [caches[spec] for spec in self._model.cache_specs],
            self._tapped_layers,
        )
        return TrainingBatch(
            tokens=tokens,
            is_answer=(positions >= bounds[:, :1]) & (positions < bounds[:, 1:]),
            hidden=output.hidden.unflatten(0, tokens.shape),
            taps=None if output.taps is None else output.taps.unflatten(0, tokens.shape),
        )

    def _new_cache(self, spec: CacheSpec, tokens: torch.Tensor) -> torch.Tensor:
        dtype = self._target.dtype
        if isinstance(spec, KVShape):
            return tokens.new_zeros(
                2, spec.num_heads, tokens.numel() + 1, spec.head_dim, dtype=dtype
            )
        return tokens.new_zeros(len(tokens), entry_bytes(spec, dtype, 0), dtype=torch.uint8)
