"""One MTP module: a projection of a token's embedding and a hidden state, then a decoder layer."""

import torch

from specframe import DraftContext, LayerLoader, PagedRows
from specframe_mtp.config import MtpConfig
from specframe_mtp.layout import Layout, Naming

# Checkpoints repeat the target's embedding and LM head inside a module.
_COPIES = ("embed_tokens.weight", "shared_head.head.weight")


class MtpModule:
    def __init__(
        self,
        context: DraftContext,
        config: MtpConfig,
        load: LayerLoader,
        naming: Naming,
        prefix: str,
    ) -> None:
        width = context.target.checkpoint.config.hidden_size
        self._embed = context.model.embed
        self._hidden_first = naming.hidden_first
        self._zero_first = config.zero_first_embedding
        names = [f"{prefix}.{naming.embedding_norm}", f"{prefix}.{naming.hidden_norm}"]
        self._norms = load.joined_norms(*(names[::-1] if self._hidden_first else names))
        self._projection = load.linear(f"{prefix}.{naming.projection}", width, 2 * width)
        self._layer = load.layer(prefix + naming.layer)
        self._final_norm = load.norm(f"{prefix}.{naming.final_norm}")

    def __call__(
        self, tokens: torch.Tensor, states: torch.Tensor, rows: PagedRows, cache: torch.Tensor
    ) -> torch.Tensor:
        embedded = self._embed(tokens)
        if self._zero_first:
            embedded = embedded * (rows.positions > 0)[:, None]
        halves = (states, embedded) if self._hidden_first else (embedded, states)
        joined = self._norms(*halves)
        hidden, residual = self._layer((self._projection(joined), None), rows, cache)
        return self._final_norm.of_sum(hidden, residual)[0]


def load_modules(context: DraftContext, config: MtpConfig, layout: Layout) -> list[MtpModule]:
    """A module for each KV layer. If the checkpoint has fewer, they are used in turn."""
    load = context.layer_loader(layout.checkpoint, layout.sized_by.config)
    used = layout.prefixes[: layout.num_kv_layers]
    modules = [MtpModule(context, config, load, layout.naming, prefix) for prefix in used]
    load.refuse_unread(*(f"{prefix}." for prefix in used), unused=_COPIES)
    return [modules[index % len(modules)] for index in range(layout.num_kv_layers)]
