"""Sampling options in device tensors indexed by slot, and a batch's view of them."""

import functools
import operator
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import ArrayLike, NDArray

from specframe_kernels.checks import FLOATS, INTEGERS, check_tensor
from specframe_kernels.launch import upload
from specframe_kernels.sampling.ancestors import path_mask_reference
from specframe_kernels.sampling.edits import LANE, count_lanes
from specframe_kernels.sampling.options import Features, InvalidOptionError, SamplingRequest

# A slot's options are one row of `reals` and one of `integers`, so that admission is two copies.
NUM_REALS = tl.constexpr(6)
TEMPERATURE, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY = map(tl.constexpr, range(6))
NUM_INTEGERS = tl.constexpr(5)
SEED, TOP_K, MIN_LENGTH, IS_ADJUSTED, IS_CONSTRAINED = map(tl.constexpr, range(5))
# Bits of `SamplingPools.token_flags`.
IN_PROMPT = tl.constexpr(1)
IS_STOP = tl.constexpr(2)

# Within these a temperature and its reciprocal are normal float32 numbers.
_TEMPERATURE_RANGE = (1e-20, 1e20)


class SamplingPools:
    """Per-slot sampling state. Kernels index it by slot, so a graph follows every later change.

    `lengths[slot]` counts the request's prompt and output tokens. It is the position of the next
    token, which keys the noise: advance it on the device as tokens are emitted.
    """

    def __init__(
        self, num_slots: int, vocab_size: int, device: torch.device | str, *, max_rows: int = 1
    ) -> None:
        self.num_slots = num_slots
        self.vocab_size = vocab_size
        self.max_rows = max_rows
        self.lengths = torch.zeros(num_slots, dtype=torch.int32, device=device)
        self.device = self.lengths.device
        self.reals = self._zeros(torch.float32, NUM_REALS.value)
        self.integers = self._zeros(torch.int64, NUM_INTEGERS.value)

    # The tables as wide as the vocabulary are allocated by the first request that needs them.

    @functools.cached_property
    def bias(self) -> torch.Tensor:
        return self._zeros(torch.float32, self.vocab_size)

    @functools.cached_property
    def output_counts(self) -> torch.Tensor:
        return self._zeros(torch.int32, self.vocab_size)

    @functools.cached_property
    def token_flags(self) -> torch.Tensor:
        return self._zeros(torch.int8, self.vocab_size)

    @functools.cached_property
    def adjusted_lanes(self) -> torch.Tensor:
        """1 for each lane of ids where the three tables above may change a logit."""
        return self._zeros(torch.int8, count_lanes(self.vocab_size))

    @functools.cached_property
    def bitmask(self) -> torch.Tensor:
        """[slots, max_rows, ceil(vocab / 32)] int32: bit i % 32 of word i // 32 allows id i."""
        return self._zeros(torch.int32, self.max_rows, triton.cdiv(self.vocab_size, 32))

    def assign(self, slot: int, request: SamplingRequest) -> None:
        """Give `slot` to `request`. A request without a seed draws one."""
        self.assign_many({operator.index(slot): request})

    def assign_many(self, requests: Mapping[int, SamplingRequest]) -> None:
        """Give each slot to its request, in a fixed number of launches."""
        if not requests:
            return
        # A narrow numpy integer would overflow as an offset into the tables.
        requests = {operator.index(slot): x for slot, x in requests.items()}
        for slot in requests:
            if not 0 <= slot < self.num_slots:
                raise ValueError(f"slot must be between 0 and {self.num_slots - 1}, got {slot}")
        if adjusted := {slot: x for slot, x in requests.items() if Features.ADJUSTED in x.features}:
            self._fill_tables(adjusted)
        if constrained := [slot for slot, x in requests.items() if x.constrained]:
            self.bitmask.index_fill_(0, self._indices(constrained), -1)
        reals = [_real_options(x) for x in requests.values()]
        integers = [_integer_options(x, self.vocab_size) for x in requests.values()]
        lengths = [len(x.prompt_token_ids) + len(x.output_token_ids) for x in requests.values()]
        slots, new_lengths = self._indices([list(requests), lengths])
        self.reals.index_copy_(0, slots, upload(reals, torch.float32, self.device))
        self.integers.index_copy_(0, slots, upload(integers, torch.int64, self.device))
        self.lengths.index_copy_(0, slots, new_lengths.int())

    def _fill_tables(self, requests: Mapping[int, SamplingRequest]) -> None:
        prompt = self._entries(requests, "prompt_token_ids")
        output = self._entries(requests, "output_token_ids")
        stop = self._entries(requests, "stop_token_ids")
        biased = self._entries(requests, "logit_bias")
        biases = [bias for x in requests.values() for bias in x.logit_bias.values()]
        penalising = [slot for slot, x in requests.items() if x.repetition_penalty != 1]
        penalised = prompt[np.isin(prompt // self.vocab_size, penalising)]
        owners, ids = np.divmod(np.concatenate([output, stop, biased, penalised]), self.vocab_size)
        lanes = owners * self.adjusted_lanes.shape[1] + ids // LANE.value

        slots = self._indices(list(requests))
        for table in (self.bias, self.output_counts, self.token_flags, self.adjusted_lanes):
            table.index_fill_(0, slots, 0)
        self.bias.view(-1)[self._indices(biased)] = upload(biases, torch.float32, self.device)
        ones = self.output_counts.new_ones(len(output))
        self.output_counts.view(-1).index_add_(0, self._indices(output), ones)
        flags = self.token_flags.view(-1).index_fill_(0, self._indices(prompt), IN_PROMPT.value)
        flags[self._indices(stop)] |= IS_STOP.value
        self.adjusted_lanes.view(-1).index_fill_(0, self._indices(lanes), 1)

    def _entries(self, requests: Mapping[int, SamplingRequest], name: str) -> NDArray[np.int64]:
        """Where the ids in each request's field `name` lie in a flattened [slots, vocab] table."""
        vocab_size = self.vocab_size
        entries = []
        for slot, request in requests.items():
            ids = getattr(request, name)
            for token in (min(ids, default=0), max(ids, default=0)):
                if not 0 <= token < vocab_size:
                    message = f"{name} holds id {token}, outside the vocabulary of {vocab_size}"
                    raise InvalidOptionError(message, param=name)
            entries.append(slot * vocab_size + np.fromiter(ids, np.int64))
        return np.concatenate(entries)

    def _indices(self, values: ArrayLike) -> torch.Tensor:
        return upload(values, torch.int64, self.device)

    def _zeros(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.zeros(self.num_slots, *shape, dtype=dtype, device=self.device)


def _real_options(request: SamplingRequest) -> list[float]:
    lowest, highest = _TEMPERATURE_RANGE
    return [
        request.temperature and min(max(request.temperature, lowest), highest),
        max(request.top_p, 1e-30),
        request.min_p,
        request.repetition_penalty,
        request.presence_penalty,
        request.frequency_penalty,
    ]


def _integer_options(request: SamplingRequest, vocab_size: int) -> list[int]:
    seed = secrets.randbits(63) if request.seed is None else request.seed
    return [
        seed - 2**64 if seed >= 2**63 else seed,
        request.top_k if 0 < request.top_k < vocab_size else 0,
        len(request.prompt_token_ids) + request.min_tokens,
        Features.ADJUSTED in request.features,
        request.constrained,
    ]


@dataclass(frozen=True)
class SamplingBatchInfo:
    """A batch of requests as slots of a pool.

    `features` must cover every request in the batch; it selects the kernels.
    """

    pools: SamplingPools
    slots: torch.Tensor  # [B] int32 or int64, each a valid slot
    features: Features

    def __post_init__(self) -> None:
        check_tensor("slots", self.slots, ["batch"], INTEGERS, self.pools.device)

    @classmethod
    def from_requests(
        cls,
        requests: Sequence[SamplingRequest],
        vocab_size: int,
        device: torch.device | str,
        *,
        bitmask: torch.Tensor | None = None,
    ) -> Self:
        """Build a batch, with a pool of its own, for a caller that keeps no pools.

        `bitmask` is [B, rows, ceil(vocab / 32)] int32, and applies to the `constrained` requests.
        """
        features = functools.reduce(
            operator.or_, (request.features for request in requests), Features.GREEDY
        )
        if (bitmask is not None) != (Features.CONSTRAINED in features):
            raise ValueError("give a bitmask if, and only if, a request has constrained=True")
        if bitmask is not None:
            shape = (len(requests), "rows", triton.cdiv(vocab_size, 32))
            check_tensor("bitmask", bitmask, shape, [torch.int32])
        max_rows = 1 if bitmask is None else bitmask.shape[1]
        pools = SamplingPools(len(requests), vocab_size, device, max_rows=max_rows)
        pools.assign_many(dict(enumerate(requests)))
        if bitmask is not None:
            pools.bitmask.copy_(bitmask)
        return cls(pools, torch.arange(len(requests), dtype=torch.int32, device=device), features)

    def __len__(self) -> int:
        return self.slots.shape[0]

    def __getitem__(self, requests: slice) -> Self:
        """A slice of the batch, such as the verifying part of a mixed batch."""
        return replace(self, slots=self.slots[requests].contiguous())

    def real(self, column: tl.constexpr) -> torch.Tensor:
        """One option of each request as [B, 1, 1], for the reference implementations."""
        return self.pools.reals[self.slots, column.value, None, None]

    def integer(self, column: tl.constexpr) -> torch.Tensor:
        return self.pools.integers[self.slots, column.value, None, None]

    def positions(
        self, first_row: int, num_rows: int, parents: torch.Tensor | None = None
    ) -> torch.Tensor:
        """[B, rows, 1]: the position of the token that each row of logits predicts."""
        if parents is None:
            depths = torch.arange(first_row, first_row + num_rows, device=self.slots.device)
        else:
            depths = path_mask_reference(parents)[:, first_row:].sum(-1)
        return (self.pools.lengths[self.slots, None] + depths)[..., None]

    def check_logits(self, logits: torch.Tensor) -> None:
        shape = (len(self), "rows", self.pools.vocab_size)
        check_tensor("logits", logits, shape, FLOATS, self.pools.device)
        if 0 in logits.shape[1:]:
            raise ValueError(f"logits need a row and an id per request, got {list(logits.shape)}")
