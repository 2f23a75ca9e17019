"""Packing a step's prefill chunks into device tensors."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from specframe.executor.cuda_graphs import CaptureSizes
from specframe.executor.input_batch import InputBatch
from specframe.scheduler.output import PrefillChunk
from specframe_kernels.decoder.paged_rows import PagedRows, RowGroup

_MIN_GRAPH_ROWS = 32
_MAX_GRAPH_ROWS = 8192
_GRAPH_CHUNK_COUNTS = (2, 8, 32)
# Launching a layer from Python can take as long as an H200 needs for this many rows times the
# square of the hidden size. A larger prefill gains nothing from a graph.
_LAUNCH_WORK = 2.2e10


def prefill_graph_rows(hidden_size: int, token_budget: int) -> list[int]:
    """The row counts that get graphs. Padding up to one costs a tenth of the launches, at most."""
    step = max(int(_LAUNCH_WORK / 10 / hidden_size**2) // _MIN_GRAPH_ROWS, 1) * _MIN_GRAPH_ROWS
    largest = min(10 * step, _MAX_GRAPH_ROWS, token_budget)
    small = CaptureSizes(min(2 * step, largest)).sizes
    sizes = {*small, *range(2 * step, largest, step), largest}
    return sorted(size for size in sizes if size >= _MIN_GRAPH_ROWS)


class PrefillSize(NamedTuple):
    """The padded size that a prefill graph is captured for."""

    num_rows: int
    num_chunks: int


@dataclass(frozen=True, kw_only=True)
class PrefillInputs:
    tokens: torch.Tensor  # [rows]
    positions: torch.Tensor  # [rows]
    row_slots: torch.Tensor  # [rows]
    slots: torch.Tensor  # [chunks]
    group: RowGroup
    sampled_slots: torch.Tensor  # of the leading chunks, which end their prompts
    sampled_rows: torch.Tensor  # of the whole step: all decode rows, then those chunks' last rows
    opening_rows: PagedRows | None  # for `StepOutcome.opening_rows`
    scored_chunks: dict[int, PrefillChunk]  # those with prompt logprobs, by their first row


class PrefillPacker:
    def __init__(self, batch: InputBatch, graph_rows: Sequence[int]) -> None:
        """Chunks that fit one of `graph_rows` are padded to it, and kept at fixed addresses."""
        self._batch = batch
        self._row_counts = graph_rows
        self._chunk_counts = [n for n in _GRAPH_CHUNK_COUNTS if n <= max(batch.max_num_running, 2)]
        max_rows = max(graph_rows, default=0)
        self._buffer = batch.upload([0] * (3 * max_rows + 6 * _GRAPH_CHUNK_COUNTS[-1] + 1))

    @property
    def sizes(self) -> list[PrefillSize]:
        return [
            PrefillSize(*each) for each in itertools.product(self._row_counts, self._chunk_counts)
        ]

    @property
    def sizes_for_one_chunk(self) -> list[PrefillSize]:
        return [
            PrefillSize(num_rows=num_rows, num_chunks=self._chunk_counts[0])
            for num_rows in self._row_counts
            if num_rows <= self._batch.max_model_len
        ]

    def graph_size(self, chunks: Sequence[PrefillChunk]) -> PrefillSize | None:
        """The smallest captured size that holds `chunks`, if there is one."""
        if any(chunk.scored for chunk in chunks):  # their logits have no fixed shape
            return None
        # The padding needs a chunk of its own, and every chunk needs a row.
        num_chunks = next((n for n in self._chunk_counts if n > len(chunks)), None)
        if num_chunks is None or not chunks:
            return None
        min_rows = sum(len(chunk.token_ids) for chunk in chunks) + num_chunks - len(chunks)
        num_rows = next((n for n in self._row_counts if n >= min_rows), None)
        if num_rows is None or num_rows - min_rows >= self._batch.max_model_len:
            return None
        return PrefillSize(num_rows=num_rows, num_chunks=num_chunks)

    def pack(
        self, chunks: Sequence[PrefillChunk], *, first_row: int, size: PrefillSize | None
    ) -> PrefillInputs:
        chunks = list(chunks)
        sampled = [chunk for chunk in chunks if chunk.is_last]
        opening = [chunk for chunk in chunks if chunk.is_first]
        if size is not None:
            one_row = padding_chunk(self._batch, 1)
            chunks += [one_row] * (size.num_chunks - len(chunks) - 1)
            num_rows = sum(len(chunk.token_ids) for chunk in chunks)
            chunks.append(padding_chunk(self._batch, size.num_rows - num_rows))
            sampled += [one_row] * (size.num_chunks - len(sampled))
            opening += [one_row] * (size.num_chunks - len(opening))
        lengths = [len(chunk.token_ids) for chunk in chunks]
        slots = [chunk.slot for chunk in chunks]
        starts = list(itertools.accumulate(lengths, initial=first_row))
        positions = [chunk.start + np.arange(len(chunk.token_ids)) for chunk in chunks]
        last_rows = np.array(starts)[1 : 1 + len(sampled)] - 1
        arrays = {
            "tokens": np.concatenate([np.fromiter(chunk.token_ids, np.int32) for chunk in chunks]),
            "positions": np.concatenate(positions),
            "row_slots": np.repeat(slots, lengths),
            "slots": np.array(slots),
            "starts": np.array(starts),
            "sampled_slots": np.array([chunk.slot for chunk in sampled], dtype=int),
            "sampled_rows": np.concatenate([np.arange(first_row), last_rows]),
            "opening_slots": np.array([chunk.slot for chunk in opening], dtype=int),
            "opening_positions": np.array([chunk.start for chunk in opening], dtype=int),
        }
        tensors = self._batch.upload_together(arrays, None if size is None else self._buffer)

        opening_rows = None
        if opening:
            opening_rows = self._batch.rows(
                tensors["opening_slots"],
                tensors["opening_positions"],
                self._batch.uniform_group(len(opening), 1),
            )
        return PrefillInputs(
            tokens=tensors["tokens"],
            positions=tensors["positions"],
            row_slots=tensors["row_slots"],
            slots=tensors["slots"],
            group=RowGroup(
                starts=tensors["starts"],
                first_row=first_row,
                num_rows=sum(lengths),
                max_rows=size.num_rows if size else max(lengths),
            ),
            sampled_slots=tensors["sampled_slots"],
            sampled_rows=tensors["sampled_rows"],
            opening_rows=opening_rows,
            scored_chunks={row: x for row, x in zip(starts, chunks, strict=False) if x.scored},
        )


def padding_chunk(batch: InputBatch, num_rows: int) -> PrefillChunk:
    return PrefillChunk(
        request_id=-1,
        slot=batch.padding_slot,
        start=0,
        token_ids=[0] * num_rows,
        is_first=False,
        is_last=False,
    )
