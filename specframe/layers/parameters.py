"""Reading a checkpoint's tensors as the parameters of layers."""

import functools
from collections.abc import Mapping, Sequence

import torch

from specframe.errors import SpecframeError
from specframe.layers.linear import Linear
from specframe.layers.quantization.rounding import quantize
from specframe.layers.quantization.stored import StoredModule, is_quantized
from specframe.model_loader.checkpoint import Checkpoint
from specframe.model_loader.quantization import Scheme, scheme_at_load, stored_schemes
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


class ParameterLoader:
    """A missing or misshapen tensor raises, by name."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        dtype: torch.dtype,
        device: torch.device,
        reproducible: bool,
        is_draft_head: bool = False,
    ) -> None:
        self.name = checkpoint.name
        self.weights = checkpoint.open_weights()
        self.dtype = dtype
        self.device = device
        # Trainers give heads biases that a Llama config cannot describe, so their tensors decide.
        self.infers_biases = is_draft_head and not checkpoint.random_weights
        self.linear_bytes = 0  # of the linear layers and experts that it has built
        self._checkpoint = checkpoint
        self._reproducible = reproducible
        self._scheme_at_load = scheme_at_load(checkpoint)

    def has(self, full_name: str) -> bool:
        """A quantised module has its `weight`, under whatever names it is stored."""
        return full_name in self.weights.shapes or self._is_quantized(full_name)

    def tensor(self, full_name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A quantised `weight`, such as a router's, is dequantised."""
        if len(shape) == 2 and self._is_quantized(full_name):
            return self._stored(full_name, *shape).dequantize(dtype or self.dtype).contiguous()
        return self.weights.read(full_name, shape, dtype or self.dtype, self.device)

    def linear(self, outputs: Mapping[str, int], inputs: int, *, has_bias: bool = False) -> Linear:
        """Projections of one input, given by module name and output size.

        They run as one GEMM, or as one for each run of modules that are stored alike.
        """
        if self.infers_biases and any(self.has(f"{name}.bias") for name in outputs):
            has_bias = True
        weights = _merged([self._matrix(name, size, inputs) for name, size in outputs.items()])
        biases = [self.tensor(f"{name}.bias", size) for name, size in outputs.items() if has_bias]
        bias = torch.cat(biases) if has_bias else None
        linear = Linear(weights, bias, reproducible=self._reproducible)
        self.linear_bytes += linear.method.nbytes
        return linear

    def experts(
        self,
        *,
        prefix: str,
        num_experts: int,
        stacked_name: str,
        outputs: Mapping[str, int],
        inputs: int,
    ) -> Weight:
        """[E, sum of `outputs`, inputs], from the tensor `stacked_name` or from each expert."""
        stacked = f"{prefix}.{stacked_name}"
        shape = (num_experts, sum(outputs.values()), inputs)
        weight: Weight
        if not self.has(stacked):
            experts = [self._expert(f"{prefix}.{x}", outputs, inputs) for x in range(num_experts)]
            weight = self._stack(prefix, experts)
        elif scheme := self._scheme_at_load:
            experts = []
            for matrix in self.weights.take(stacked, shape):
                parts = matrix.split(list(outputs.values()))
                rounded = [quantize(part, scheme, self.device) for part in parts]
                experts.append(self._join(prefix, outputs, rounded))
            weight = self._stack(prefix, experts)
        else:
            weight = self.tensor(stacked, *shape)
        self.linear_bytes += weight.nbytes
        return weight

    def lm_head(self, embedding: torch.Tensor, *, may_be_tied: bool) -> Linear:
        if may_be_tied and not self.has("lm_head.weight"):
            return Linear(embedding, reproducible=self._reproducible)
        vocab_size, hidden_size = embedding.shape
        return self.linear({"lm_head": vocab_size}, hidden_size)

    def refuse_unread(self, *prefixes: str, unused: tuple[str, ...] = ()) -> None:
        """Raise if a tensor under one of `prefixes` was never read, unless it ends as `unused`."""
        for name in sorted(self.weights.unread):
            if name.startswith(prefixes) and not name.endswith((*unused, *_NEVER_READ)):
                raise SpecframeError(
                    f"{self.name} has the tensor {name}, which its config does not call for"
                )

    def _matrix(self, module: str, outputs: int, inputs: int) -> Weight:
        name = f"{module}.weight"
        if self._is_quantized(name):
            return self._stored(name, outputs, inputs)
        if self._scheme_at_load is None or module == "lm_head":
            return self.tensor(name, outputs, inputs)
        if self._checkpoint.random_weights:
            source = self.tensor(name, outputs, inputs)
        else:
            source = self.weights.take(name, (outputs, inputs))
        return quantize(source, self._scheme_at_load, self.device)

    def _expert(self, prefix: str, outputs: Mapping[str, int], inputs: int) -> Weight:
        parts = [self._matrix(f"{prefix}.{name}", size, inputs) for name, size in outputs.items()]
        return self._join(prefix, outputs, parts)

    def _join(self, prefix: str, outputs: Mapping[str, int], parts: Sequence[Weight]) -> Weight:
        """One expert's matrices. The gated GEMM needs the gate to end with a whole band."""
        weight, *others = _merged(parts)
        if others:
            raise SpecframeError(
                f"{' and '.join(outputs)} of {prefix} in {self.name} must be quantized alike, "
                "and have a multiple of 8 outputs"
            )
        return weight

    def _stack(self, prefix: str, experts: Sequence[Weight]) -> Weight:
        for index, expert in enumerate(experts):
            if not have_one_format(expert, experts[0]):
                raise SpecframeError(
                    f"{prefix}.{index} of {self.name} is not quantized like {prefix}.0, "
                    "and a layer's experts must all be stored alike"
                )
        return stack_weights(experts)

    def _is_quantized(self, full_name: str) -> bool:
        module, _, suffix = full_name.rpartition(".")
        return suffix == "weight" and is_quantized(self.weights, module)

    def _stored(self, full_name: str, outputs: int, inputs: int) -> QuantizedWeight:
        module = StoredModule(
            weights=self.weights,
            name=full_name.removesuffix(".weight"),
            outputs=outputs,
            inputs=inputs,
            device=self.device,
        )
        return module.read(self._stored_schemes)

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
