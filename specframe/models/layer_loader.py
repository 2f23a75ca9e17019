"""Builds a draft head's layers from its checkpoint's tensors."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from specframe.errors import SpecframeError
from specframe.layers.attention import Attention, KVWriter
from specframe.layers.decoder_layer import FeedForward, Layer
from specframe.layers.linear import Linear
from specframe.layers.norm import JoinedNorms, Norm
from specframe.layers.parameters import ParameterLoader
from specframe.model_loader.checkpoint import Checkpoint
from specframe.models.base import CausalModel
from specframe.models.llama import LlamaLayers
from specframe.models.registry import NATIVE_FAMILIES, is_native


class DraftVocabulary(NamedTuple):
    embed: Callable[[torch.Tensor], torch.Tensor]
    lm_head: Callable[[torch.Tensor], torch.Tensor]
    target_ids: torch.Tensor | None  # the target id of each logit, if they are not all in order


class LayerLoader:
    """Builds layers whose family, sizes and RoPE settings come from the transformers `config`.

    A name is a tensor's without `.weight`. A missing or misshapen tensor raises, by name.
    A linear layer has a bias wherever the checkpoint holds one.
    Layers pass on the pair (hidden states, residual or None), each [T, H], which `Norm.of_sum`
    adds up. The layers that are returned may be called; their attributes are not public.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Any,
        dtype: torch.dtype,
        device: torch.device,
        num_positions: int,
    ) -> None:
        self._config = config
        self._num_positions = num_positions
        # Drafts need no batch invariance, since they do not decide the text.
        self._load = ParameterLoader(
            checkpoint, dtype=dtype, device=device, reproducible=False, is_draft_head=True
        )

    def has(self, full_name: str) -> bool:
        return self._load.has(full_name)

    def tensor(self, full_name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self._load.tensor(full_name, *shape, dtype=dtype)

    def norm(self, name: str, width: int | None = None) -> Norm:
        if is_native(self._config):
            return self._family.norm(name, width)
        weight = self.tensor(f"{name}.weight", width or self._config.hidden_size)
        return Norm(weight, self._config.rms_norm_eps)

    def joined_norms(self, *names: str, width: int | None = None) -> JoinedNorms:
        """Call the result with a [T, width] for each name, to get their norms side by side."""
        weights = torch.stack([self.norm(name, width).weight for name in names])
        return JoinedNorms(weights, self._config.rms_norm_eps)

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        return self._load.linear({name: outputs}, inputs)

    def attention(self, prefix: str, index: int = -1, inputs: int | None = None) -> Attention:
        """`prefix`.self_attn, with the sliding window of layer `index`.

        Call the result with (normed [T, inputs], rows, a KV layer) to get [T, H].
        """
        inputs = inputs or self._config.hidden_size
        return self._family.attention(f"{prefix}.self_attn", index, inputs)

    def kv_writer(self, prefix: str, inputs: int | None = None) -> KVWriter:
        """The K and V projections of `prefix`.self_attn, with its K norm and RoPE.

        Call the result with (states [T, inputs], rows, a KV layer) to store their K and V.
        """
        return self._family.kv_writer(f"{prefix}.self_attn", inputs or self._config.hidden_size)

    def feed_forward(self, prefix: str) -> FeedForward:
        """`prefix`.post_attention_layernorm and `prefix`.mlp.

        Call the result with (hidden states, residual) to get the next such pair.
        """
        return self._family.feed_forward(prefix, self._config.num_hidden_layers - 1)

    def layer(self, prefix: str, index: int = -1) -> Layer:
        """A whole attention layer of any supported family, like that family's layer `index`.

        Call the result with ((hidden states, residual), rows, a KV layer) to get the next pair.
        """
        if is_native(self._config):
            index %= self._config.num_hidden_layers
            return self._family.layer(prefix, index, self.attention(prefix, index))
        from specframe.models.transformers_backend.layer import load_layer

        return load_layer(
            self._load,
            prefix=prefix,
            config=self._config,
            index=index,
            num_positions=self._num_positions,
        )

    def vocabulary(
        self, target: CausalModel, draft_vocab_size: int, vocab_size: int
    ) -> DraftVocabulary:
        """From `embed_tokens`, `lm_head` and `d2t`. The target lends what the head lacks."""
        width = self._config.hidden_size
        is_reduced = draft_vocab_size != vocab_size
        embed: Callable[[torch.Tensor], torch.Tensor] = target.embed
        lm_head: Callable[[torch.Tensor], torch.Tensor] = target.logits
        target_ids = None
        if self.has("embed_tokens.weight"):
            table = self.tensor("embed_tokens.weight", vocab_size, width)
            embed = functools.partial(F.embedding, weight=table)
        if is_reduced or self.has("lm_head.weight"):
            lm_head = self.linear("lm_head", draft_vocab_size, width)
        if is_reduced or self.has("d2t"):
            target_ids = self.target_ids(draft_vocab_size, vocab_size)
        return DraftVocabulary(embed=embed, lm_head=lm_head, target_ids=target_ids)

    def target_ids(self, draft_vocab_size: int, vocab_size: int) -> torch.Tensor:
        """The target id of each column of a reduced vocabulary, from the tensor `d2t`."""
        offsets = self.tensor("d2t", draft_vocab_size, dtype=torch.int64)
        ids = offsets + torch.arange(len(offsets), device=offsets.device)
        if ids.min() < 0 or ids.max() >= vocab_size or len(ids.unique()) < len(ids):
            raise SpecframeError(
                f"d2t of {self._load.name} must hold offsets, so that each i + d2t[i] is "
                f"another of the target's {vocab_size} ids"
            )
        return ids

    def refuse_unread(self, *prefixes: str, unused: tuple[str, ...] = ()) -> None:
        """Raise if a tensor under one of `prefixes` was never read, unless it ends as `unused`."""
        self._load.refuse_unread(*prefixes, unused=unused)

    @functools.cached_property
    def _family(self) -> LlamaLayers:
        if not is_native(self._config):
            raise SpecframeError(
                f"a {self._config.model_type} layer can be loaded whole only; for its halves, give "
                "layer_loader a Llama config, such as UnrolledLayer.config_like(config)"
            )
        family = NATIVE_FAMILIES[self._config.model_type]
        family.check_config(self._load.name, self._config)
        return family(self._config, self._load, self._num_positions)
