"""Any other causal model that transformers has, on our paged cache."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

from specframe.errors import SpecframeError, first_line
from specframe.model_loader.checkpoint import Checkpoint
from specframe.models.base import CausalModel, ModelOutput, concat_aux_states, take_output_rows
from specframe.models.features import check_features, refuse
from specframe.models.transformers_backend.attention import attending, scratch_kv_layers
from specframe.models.transformers_backend.capturability import can_capture
from specframe.models.transformers_backend.loading import (
    experts_for,
    load_pretrained,
    quietly,
    random_weights_on,
)
from specframe.models.transformers_backend.tracing import trace_attention
from specframe_kernels.decoder.paged_rows import PagedRows

_PROBE_TOKENS = 8
_RECURRENT_LAYERS = {"linear_attention", "hybrid", "mamba", "conv"}


class TransformersModel(CausalModel):
    @staticmethod
    def check_config(checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        described = f"{checkpoint.name} has model_type {config.model_type!r}"
        model_class = _model_class(checkpoint)
        if model_class is None or config.is_encoder_decoder:
            raise SpecframeError(f"{described}, which is not a causal language model")
        if _RECURRENT_LAYERS.intersection(getattr(config, "layer_types", None) or ()):
            raise SpecframeError(
                f"{described}, whose recurrent state cannot be rolled back after a rejected draft"
            )
        if not model_class._supports_attention_backend:
            raise SpecframeError(
                f"{described}, whose attention transformers does not let us replace"
            )
        check_features(checkpoint.name, config)
        _trace_without_weights(checkpoint, model_class)

    def __init__(self, checkpoint: Checkpoint, *, dtype: torch.dtype, device: torch.device) -> None:
        model = _load(checkpoint, dtype, device).to(device).eval().requires_grad_(False)
        self._model = model
        self._name = checkpoint.name
        self._dtype = dtype
        self._device = device
        self._last_position = checkpoint.max_positions - 1
        # From the middle of the vocabulary: padding, at either end, may embed as zeros.
        tokens = torch.arange(_PROBE_TOKENS, device=device) + checkpoint.vocab_size // 2
        tokens %= checkpoint.vocab_size
        decoder = _decoder_of(model)
        self._layers = _decoder_layers(decoder, checkpoint.num_layers)
        self._decoder_forward = decoder.forward
        # It reads the ids on the host, to warn of padding, which a flat batch does not have.
        decoder.warn_if_padding_and_no_attention_mask = lambda *_, **__: None
        with _explaining_failure(checkpoint.name):
            expected = model(input_ids=tokens[None], use_cache=False).logits[0]
            self._specs = trace_attention(
                checkpoint.name, model, checkpoint.max_positions, input_ids=tokens[None]
            )
            self.kv_shapes = [spec.kv_shape for spec in self._specs]
            output = self._decode_twice(tokens)
            # What is left of the model is then its LM head, with any scaling or capping after it.
            output_class = type(output)
            decoder.forward = lambda *_, inputs_embeds, **__: output_class(inputs_embeds)
            actual = self.logits(output.last_hidden_state[0, len(tokens) :])
        _check_agreement(checkpoint.name, actual, expected)

    @functools.cached_property
    def capturable(self) -> bool:  # type: ignore[override]
        return can_capture(self._name, self._trial_step, self._device)

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._model.get_input_embeddings()(tokens)

    def forward(
        self,
        tokens: torch.Tensor,
        rows: PagedRows,
        kv_layers: Sequence[torch.Tensor],
        tapped_layers: Sequence[int] = (),
        output_rows: torch.Tensor | None = None,
    ) -> ModelOutput:
        aux_states: dict[int, torch.Tensor] = {}
        with contextlib.ExitStack() as stack:
            for index in tapped_layers:
                stack.enter_context(self._capture_input(index, aux_states))
            output = self._decode(tokens, rows, kv_layers)
        whole = ModelOutput(
            hidden=output.last_hidden_state[0], taps=concat_aux_states(aux_states, tapped_layers)
        )
        return whole if output_rows is None else take_output_rows(whole, output_rows)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._model(inputs_embeds=hidden[None], use_cache=False).logits[0]

    def _decode(
        self, tokens: torch.Tensor, rows: PagedRows, kv_layers: Sequence[torch.Tensor]
    ) -> Any:
        # Rows past a request's limit could fall off a table of learned positions.
        positions = rows.positions.clamp(max=self._last_position).long()
        with attending(rows, self._specs, kv_layers):
            return self._decoder_forward(
                input_ids=tokens[None].long(), position_ids=positions[None], use_cache=False
            )

    def _capture_input(self, index: int, aux_states: dict[int, torch.Tensor]) -> Any:
        """A hook that stores the hidden states that enter layer `index`, or leave the last."""

        def keep(hidden: Any) -> None:
            hidden = hidden[0] if isinstance(hidden, tuple) else hidden
            # [1, T, H], or several such residual streams, of which the first is the main one.
            aux_states[index] = hidden.flatten(0, -3)[0]

        if self._layers is None:
            raise SpecframeError(
                f"{self._name} is not one stack of decoder layers, "
                "so a head cannot read its auxiliary hidden states"
            )
        if index == len(self._layers):
            return self._layers[-1].register_forward_hook(lambda _, __, output: keep(output))
        return self._layers[index].register_forward_pre_hook(
            lambda _, args, named: keep(args or named["hidden_states"]), with_kwargs=True
        )

    def _decode_twice(self, tokens: torch.Tensor) -> Any:
        """The decoder's output for a batch of two requests that both hold `tokens`.

        The second comes out wrong if the model takes a row's index for its position, or mixes
        rows outside attention.
        """
        rows = PagedRows.whole_texts(2, len(tokens), tokens.device)
        kv_layers = scratch_kv_layers(rows, self._specs, self._dtype)
        return self._decode(tokens.repeat(2), rows, kv_layers)

    def _trial_step(self, rows: PagedRows) -> None:
        tokens = torch.zeros_like(rows.positions)
        kv_layers = scratch_kv_layers(rows, self._specs, self._dtype)
        self.embed(tokens)  # which draft heads call
        self.logits(self.forward(tokens, rows, kv_layers).hidden)


def _model_class(checkpoint: Checkpoint) -> Any:
    """The class of the checkpoint's text model, or None if it has no causal one."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    reference = (checkpoint.raw_config.get("auto_map") or {}).get("AutoModelForCausalLM")
    if not (checkpoint.trust_remote_code and reference):
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(checkpoint.config), None)
    try:
        return get_class_from_dynamic_module(reference, checkpoint.folder)
    except Exception as error:  # it is the model's own program, and may raise anything
        raise SpecframeError(f"the code of {checkpoint.name} failed: {first_line(error)}") from None


def _trace_without_weights(checkpoint: Checkpoint, model_class: Any) -> None:
    """Raise for what a forward pass on the meta device shows that we cannot run."""
    config = copy.deepcopy(checkpoint.config)
    tokens = torch.zeros(1, _PROBE_TOKENS, dtype=torch.int64, device="meta")
    # A model that reads a tensor's values stops here with a RuntimeError. It is traced once loaded.
    with _explaining_failure(checkpoint.name), contextlib.suppress(RuntimeError), quietly():
        with torch.device("meta"):
            # In bf16, which is all that the experts' grouped GEMM takes on that device.
            model = model_class._from_config(config, dtype=torch.bfloat16)
        if any(hasattr(each, "create_position_ids_from_input_ids") for each in model.modules()):
            refuse(checkpoint.name, "positions that depend on the token ids")
        trace_attention(
            checkpoint.name,
            model.eval().requires_grad_(False),
            checkpoint.max_positions,
            input_ids=tokens,
            attention_mask=torch.ones_like(tokens),
        )


@contextlib.contextmanager
def _explaining_failure(name: str) -> Iterator[None]:
    try:
        yield
    except (SpecframeError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # from the model's own code, which may raise anything
        raise SpecframeError(
            f"{name} is not supported, since its forward pass on token ids raises "
            f"{type(error).__name__}: {first_line(error)}"
        ) from None


def _load(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> Any:
    model_class = _model_class(checkpoint)
    config = copy.deepcopy(checkpoint.config)
    options = {"dtype": dtype, "attn_implementation": "eager", **experts_for(dtype)}
    if checkpoint.random_weights:
        with random_weights_on(device):
            return model_class._from_config(config, **options)
    weights = checkpoint.open_weights()  # downloads them, and names a damaged file
    if weights.renames:
        options["key_mapping"] = weights.renames
    model, _ = load_pretrained(
        checkpoint.name, model_class, checkpoint.folder, config=config, **options
    )
    return model


def _decoder_of(model: Any) -> Any:
    """The model without its LM head."""
    decoder = model.get_decoder()  # which is the LM head, in a family that calls that `decoder`
    return decoder if isinstance(decoder, transformers.PreTrainedModel) else model.base_model


def _decoder_layers(decoder: torch.nn.Module, count: int) -> torch.nn.ModuleList | None:
    lists = (each for each in decoder.modules() if isinstance(each, torch.nn.ModuleList))
    return next((layers for layers in lists if len(layers) == count), None)


def _check_agreement(name: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
    """A model may do more in attention than the interface shows. Never run it wrong in silence."""
    errors = (actual - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)
    tolerance = 0.1 if expected.element_size() == 2 else 1e-3
    # The median, since in 16 bits rounding can send a row to another expert.
    if not errors.median() <= tolerance:
        raise SpecframeError(
            f"{name} is not supported: with our attention its logits differ from transformers' "
            f"by {errors.median():.1%}"
        )
