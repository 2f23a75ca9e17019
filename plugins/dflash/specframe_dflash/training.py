"""The trainable head, which is saved in the speculators format."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from specframe import (
    Checkpoint,
    Teacher,
    TrainableHead,
    TrainingBatch,
    UnrolledLayer,
)
from specframe_dflash.layout import spread_layers
from specframe_dflash.trainable_layers import BlockLayers

_NUM_DRAFTS = 5  # after minutes of training, under 5% of chains are right any further
_NUM_LAYERS = 2
_NUM_TAPS = 4
_MAX_MARKOV_RANK = 256
# The optimiser knows lookup tables by such names.
_STORED_NAMES = {
    "markov_embed.weight": "markov_head.markov_w1.weight",
    "markov_lm_head.weight": "markov_head.markov_w2.weight",
}


class BlockHead(TrainableHead):
    """Draft s of the block anchored at token t + 1 is row t of step s, as in a recurrent head."""

    unrolled_steps = _NUM_DRAFTS
    vocab_tensors = ("lm_head.weight", "markov_head.markov_w2.weight")

    def __init__(
        self, target: Checkpoint, draft_vocab_size: int | None, *, is_dspark: bool
    ) -> None:
        super().__init__()
        vocab_size = target.vocab_size
        self._draft_vocab_size = draft_vocab_size or vocab_size
        self._target = target
        self._is_dspark = is_dspark
        self._first_draft_row = 0 if is_dspark else 1
        self._block_size = _NUM_DRAFTS + self._first_draft_row
        self._mask_token_id = vocab_size - 1  # padding, or else among the rarest tokens
        self._config = _qwen3_config(UnrolledLayer.config_like(target.config))
        # On a shallow target the default layers coincide, or do not exist.
        existing = set(spread_layers(target, _NUM_TAPS)).intersection(range(target.num_layers))
        self.tapped_layers = tuple(sorted(existing))

        width = self._config.hidden_size
        self.fc = nn.Linear(len(self.tapped_layers) * width, width, bias=False)
        self.hidden_norm = nn.RMSNorm(width, self._config.rms_norm_eps)
        self.layers = BlockLayers(self._config)
        self.norm = nn.RMSNorm(width, self._config.rms_norm_eps)
        self.lm_head = None  # over the whole vocabulary it is the target's, and is not stored
        if self._draft_vocab_size < vocab_size:
            self.lm_head = nn.Linear(width, self._draft_vocab_size, bias=False)
        self._markov_rank = min(max(width // 512, 1) * 32, _MAX_MARKOV_RANK) if is_dspark else 0
        if is_dspark:
            self.markov_embed = nn.Embedding(vocab_size, self._markov_rank)
            self.markov_lm_head = nn.Linear(self._markov_rank, self._draft_vocab_size, bias=False)
            nn.init.normal_(self.markov_embed.weight, std=0.1)

    def prepare(self, teacher: Teacher) -> None:
        super().prepare(teacher)
        if self.lm_head is not None:
            self.reduce_vocabulary(self.lm_head)

    def unroll(self, batch: TrainingBatch, steps: int) -> Iterator[torch.Tensor]:
        """Only the blocks that draft an answer token are computed. Other rows repeat those."""
        assert batch.taps is not None
        length = batch.tokens.shape[1]
        positions = torch.arange(length, device=batch.tokens.device)
        first_anchors = (batch.is_answer.int().argmax(1, keepdim=True) - _NUM_DRAFTS).clamp(min=1)
        num_anchors = min(int(batch.is_answer.sum(1).max()) + _NUM_DRAFTS, length)
        anchors = (first_anchors + positions[:num_anchors]).clamp(max=length - 1)  # [B, A]
        padding = (0, self._block_size - 1)
        blocks = F.pad(
            batch.tokens.gather(1, anchors)[..., None], padding, value=self._mask_token_id
        )

        context = self.hidden_norm(self.fc(batch.taps.float()).float())
        embedded = self.teacher.embed(blocks.flatten(1)).float().unflatten(1, blocks.shape[1:])
        hidden = self.norm(self.layers(embedded, context, anchors))  # [B, A, block, H]
        texts = torch.arange(len(anchors), device=anchors.device)[:, None]
        block_of_row = (positions + 1 - first_anchors).clamp(0, num_anchors - 1)
        for step in range(steps):
            states = hidden[texts, block_of_row, self._first_draft_row + step]
            if self._is_dspark:
                previous = self.markov_embed(batch.ahead(batch.tokens, step + 1))
                states = torch.cat([states, previous], dim=-1)
            yield states

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        weight = self.teacher.head_weight if self.lm_head is None else self.lm_head.weight
        if self._is_dspark:  # one GEMM, since writing the logits is what takes the time
            weight = torch.cat([weight, self.markov_lm_head.weight], dim=1)
        return F.linear(states, weight, self.teacher.head_bias if self.lm_head is None else None)

    def export(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        config, tensors = self.speculators_export(
            self._target,
            algorithm="dspark" if self._is_dspark else "dflash",
            num_drafts=_NUM_DRAFTS,
        )
        tensors |= {_STORED_NAMES.get(name, name): each for name, each in self.state_dict().items()}
        config |= {
            "architectures": ["DSparkDraftModel" if self._is_dspark else "DFlashDraftModel"],
            "transformer_layer_config": self._config.to_diff_dict(),
            "aux_hidden_state_layer_ids": list(self.tapped_layers),
            "block_size": self._block_size,
            "mask_token_id": self._mask_token_id,
            "sample_from_anchor": self._is_dspark,
        }
        if self._is_dspark:
            config["markov_rank"] = self._markov_rank
            config["enable_confidence_head"] = False
        return config, tensors


def _qwen3_config(llama: Any) -> Any:
    from transformers import Qwen3Config

    keys = (
        "vocab_size",
        "hidden_size",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
        "rms_norm_eps",
        "max_position_embeddings",
        "rope_parameters",
    )
    return Qwen3Config(
        num_hidden_layers=_NUM_LAYERS,
        # A block's later rows all hold the mask token, so only from the second layer on can their
        # attention depend on the text. Two narrow layers take the bytes of one of the target's.
        intermediate_size=llama.hidden_size,
        **{key: getattr(llama, key) for key in keys},
    )
