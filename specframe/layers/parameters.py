"""Reading a checkpoint's tensors as the parameters of layers."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import ParamSpec

import torch

from specframe import interrupts
from specframe.core.mapping import ONE_RANK, Mapping
from specframe.errors import SpecframeError
from specframe.layers.collectives import all_reduce, sum_in_rank_order
from specframe.layers.linear import Linear
from specframe.layers.quantization.rounding import quantize
from specframe.layers.quantization.stored import StoredModule, is_quantized
from specframe.model_loader.checkpoint import Checkpoint
from specframe.model_loader.quantization import Scheme, scheme_at_load, stored_schemes
from specframe.model_loader.shards import Axis, Shard, as_shard, concat_shards, split, whole_shape
from specframe_kernels.decoder.quantized_weight import (
    QuantizedWeight,
    Weight,
    can_concat,
    concat_weights,
    have_one_format,
    stack_weights,
)

# RoPE's frequencies are computed from the config, and the KV cache is not quantised.
_NEVER_READ = ("rotary_emb.inv_freq", ".k_scale", ".v_scale", ".q_scale", ".kv_scale")

Arguments = ParamSpec("Arguments")
Outputs = dict[str, Axis]  # of each module, by its name


class ParameterLoader:
    """A missing or misshapen tensor raises, by name. Of a `Shard`, only the rank's part is read."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        dtype: torch.dtype,
        device: torch.device,
        reproducible: bool,
        mapping: Mapping = ONE_RANK,
        is_draft_head: bool = False,
    ) -> None:
        self.name = checkpoint.name
        self.weights = checkpoint.open_weights()
        self.dtype = dtype
        self.device = device
        self.mapping = mapping
        # Trainers give heads biases that a Llama config cannot describe, so their tensors decide.
        self.infers_biases = is_draft_head and not checkpoint.random_weights
        self.linear_bytes = 0  # of the linear layers and experts that it has built
        self._checkpoint = checkpoint
        self._reproducible = reproducible
        self._scheme_at_load = scheme_at_load(checkpoint)

    def has(self, full_name: str) -> bool:
        """A quantised module has its `weight`, under whatever names it is stored."""
        return full_name in self.weights.shapes or self._is_quantized(full_name)

    def split(self, count: int, width: int = 1) -> Shard:
        """This rank's share of an axis that has `count` units of `width` each."""
        return split(self.mapping, count, width)

    def summed(
        self, module: Callable[Arguments, torch.Tensor]
    ) -> Callable[Arguments, torch.Tensor]:
        """For a module that ends in row-parallel layers: it adds up the ranks' outputs."""
        mapping = self.mapping
        if mapping.group is None:
            return module
        add = sum_in_rank_order if self._reproducible else all_reduce
        return lambda *args, **kwargs: add(module(*args, **kwargs), mapping)

    def tensor(
        self, full_name: str, *shape: Axis, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """A quantised `weight`, such as a router's, is dequantised."""
        dtype = dtype or self.dtype
        if len(shape) == 2 and self._is_quantized(full_name):
            parts = self._stored(full_name, *map(as_shard, shape))
            return torch.cat([part.dequantize(dtype) for part in parts])
        return self.weights.read(full_name, shape, dtype, self.device)

    def linear(self, outputs: Outputs, inputs: Axis, *, has_bias: bool = False) -> Linear:
        """Projections of one input. They run as one GEMM, as far as they are stored alike.

        With shards of its outputs the layer is column-parallel. With a shard of its inputs it is
        row-parallel, and gives a partial sum: see `summed`.
        """
        interrupts.poll()  # a large model loads for minutes
        if self.infers_biases and any(self.has(f"{name}.bias") for name in outputs):
            has_bias = True
        weights = _merged(self._matrices("", outputs, inputs))
        biases = [self.tensor(f"{name}.bias", axis) for name, axis in outputs.items() if has_bias]
        adds_bias = has_bias and (as_shard(inputs).is_whole or self.mapping.rank == 0)
        bias = torch.cat(biases) if adds_bias else None
        linear = Linear(weights, bias, reproducible=self._reproducible)
        self.linear_bytes += linear.method.nbytes
        return linear

    def experts(
        self, *, prefix: str, num_experts: int, stacked_name: str, outputs: Outputs, inputs: Axis
    ) -> Weight:
        """[E, sum of `outputs`, inputs], from the tensor `stacked_name` or from each expert."""
        stacked = f"{prefix}.{stacked_name}"
        shape = (num_experts, concat_shards(*outputs.values()), inputs)
        weight: Weight
        if not self.has(stacked):
            experts = (
                self._matrices(f"{prefix}.{x}.", outputs, inputs) for x in range(num_experts)
            )
            weight = self._stack(prefix, outputs, experts)
        elif self._scheme_at_load:
            matrices = self.weights.take(stacked, whole_shape(shape))
            experts = (self._round_expert(matrix, outputs, inputs) for matrix in matrices)
            weight = self._stack(prefix, outputs, experts)
        else:
            weight = self.tensor(stacked, *shape)
        self.linear_bytes += weight.nbytes
        return weight

    def lm_head(self, embedding: torch.Tensor, ids: Shard, *, may_be_tied: bool) -> Linear:
        if may_be_tied and not self.has("lm_head.weight"):
            return Linear(embedding, reproducible=self._reproducible)
        return self.linear({"lm_head": ids}, embedding.shape[1])

    def refuse_unread(self, *prefixes: str, unused: tuple[str, ...] = ()) -> None:
        """Raise if a tensor under one of `prefixes` was never read, unless it ends as `unused`."""
        for name in sorted(self.weights.unread):
            if name.startswith(prefixes) and not name.endswith((*unused, *_NEVER_READ)):
                raise SpecframeError(
                    f"{self.name} has the tensor {name}, which its config does not call for"
                )

    def _matrices(self, prefix: str, outputs: Outputs, inputs: Axis) -> list[Weight]:
        """Matrices whose outputs, side by side, are those of the modules."""
        return [
            part
            for name, axis in outputs.items()
            for part in self._module(prefix + name, as_shard(axis), as_shard(inputs))
        ]

    def _module(self, module: str, outputs: Shard, inputs: Shard) -> Sequence[Weight]:
        name = f"{module}.weight"
        if self._is_quantized(name):
            return self._stored(name, outputs, inputs)
        if self._scheme_at_load is None or module == "lm_head":
            return [self.tensor(name, outputs, inputs)]
        if self._checkpoint.random_weights:
            source = self.tensor(name, outputs.size, inputs.size)
        else:
            source = self.weights.take(name, (outputs.size, inputs.size))
        return self._round(source, outputs, inputs)

    def _round(self, matrix: torch.Tensor, outputs: Shard, inputs: Shard) -> list[Weight]:
        assert self._scheme_at_load is not None
        (columns,) = inputs.ranges
        return [
            quantize(matrix, self._scheme_at_load, outputs=rows, inputs=columns, device=self.device)
            for rows in outputs.ranges
        ]

    def _round_expert(self, matrix: torch.Tensor, outputs: Outputs, inputs: Axis) -> list[Weight]:
        shards = [as_shard(axis) for axis in outputs.values()]
        modules = zip(matrix.split([shard.size for shard in shards]), shards, strict=True)
        return [part for pair in modules for part in self._round(*pair, as_shard(inputs))]

    def _stack(self, prefix: str, outputs: Outputs, experts: Iterable[list[Weight]]) -> Weight:
        """`experts` has each one's matrices. The gated GEMM needs a gate that ends a band."""
        joined: list[Weight] = []
        for index, parts in enumerate(experts):
            weight, *others = _merged(parts)
            if others:
                raise SpecframeError(
                    f"{' and '.join(outputs)} of {prefix}.{index} in {self.name} must be quantized "
                    "alike, and have a multiple of 8 outputs on each rank"
                )
            joined.append(weight)
            if not have_one_format(weight, joined[0]):
                raise SpecframeError(
                    f"{prefix}.{index} of {self.name} is not quantized like {prefix}.0, "
                    "and a layer's experts must all be stored alike"
                )
        return stack_weights(joined)

    def _is_quantized(self, full_name: str) -> bool:
        module, _, suffix = full_name.rpartition(".")
        return suffix == "weight" and is_quantized(self.weights, module)

    def _stored(self, full_name: str, outputs: Shard, inputs: Shard) -> list[QuantizedWeight]:
        module = StoredModule(
            weights=self.weights,
            name=full_name.removesuffix(".weight"),
            outputs=outputs.size,
            inputs=inputs.size,
            device=self.device,
        )
        source = module.open(self._stored_schemes)
        (columns,) = inputs.ranges
        return [source.pack(rows, columns, self.device) for rows in outputs.ranges]

    @functools.cached_property
    def _stored_schemes(self) -> list[Scheme]:
        """Read late, since a 16-bit head may carry a copy of any target's config."""
        return stored_schemes(self._checkpoint)


def _merged(weights: Sequence[Weight]) -> list[Weight]:
    runs: list[list[Weight]] = []
    for weight in weights:
        if runs and can_concat(runs[-1][-1], weight):
            runs[-1].append(weight)
        else:
            runs.append([weight])
    return [concat_weights(run) for run in runs]
