"""The trainable head, which is saved in the speculators format."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from specframe import (
    Checkpoint,
    Teacher,
    TrainableHead,
    TrainingBatch,
    UnrolledLayer,
)
from specframe_eagle3.layout import default_aux_layers

_DEFAULT_DRAFT_VOCAB = 8000


class Eagle3Head(TrainableHead):
    """Norms each auxiliary hidden state and the state fed back, since their scales differ."""

    def __init__(self, target: Checkpoint, draft_vocab_size: int | None) -> None:
        super().__init__()
        draft_vocab_size = draft_vocab_size or min(_DEFAULT_DRAFT_VOCAB, target.vocab_size)
        self._target = target
        self._config = UnrolledLayer.config_like(target.config)
        # On a shallow target the default layers coincide, or do not exist.
        existing = set(default_aux_layers(target)).intersection(range(target.num_layers))
        self.tapped_layers = tuple(sorted(existing))
        width = self._config.hidden_size
        eps = self._config.rms_norm_eps
        self.fc_norm = nn.ModuleList(nn.RMSNorm(width, eps) for _ in self.tapped_layers)
        self.fc = nn.Linear(len(self.tapped_layers) * width, width, bias=False)
        self.block = UnrolledLayer(self._config, inputs=2 * width)
        self.input_layernorm = nn.RMSNorm(width, eps)
        self.hidden_norm = nn.RMSNorm(width, eps)
        self.norm = nn.RMSNorm(width, eps)
        self.lm_head = nn.Linear(width, draft_vocab_size, bias=False)

    def prepare(self, teacher: Teacher) -> None:
        super().prepare(teacher)
        self.reduce_vocabulary(self.lm_head)

    def unroll(self, batch: TrainingBatch, steps: int) -> Iterator[torch.Tensor]:
        assert batch.taps is not None
        aux_states = batch.taps.float().chunk(len(self.fc_norm), dim=-1)
        parts = [norm(part) for norm, part in zip(self.fc_norm, aux_states, strict=True)]
        states = self.fc(torch.cat(parts, dim=-1)).float()
        embedded = self.input_layernorm(self.teacher.embed(batch.tokens).float())
        past: list[Any] = []
        for step in range(steps):
            normed = self.hidden_norm(states)
            joined = torch.cat([batch.ahead(embedded, step + 1), normed], dim=-1)
            states = self.norm(self.block(joined, normed, past))
            yield states

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        return self.lm_head(states)

    def export(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        config, tensors = self.speculators_export(self._target, algorithm="eagle3", num_drafts=4)
        for name, tensor in self.state_dict().items():
            in_block = name.startswith(("block.", "input_layernorm.", "hidden_norm."))
            tensors[f"layers.0.{name.removeprefix('block.')}" if in_block else name] = tensor
        config |= {
            "architectures": ["Eagle3DraftModel"],
            "transformer_layer_config": self._config.to_diff_dict(),
            "eagle_aux_hidden_state_layer_ids": list(self.tapped_layers),
            "norm_before_residual": True,
            "fc_norm": True,
            "norm_output": True,
        }
        return config, tensors
