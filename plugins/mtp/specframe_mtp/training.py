"""The trainable head: one module, unrolled as MTP-Eagle runs it and saved in DeepSeek's layout."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from specframe import Checkpoint, TrainableHead, TrainingBatch, UnrolledLayer
from specframe_mtp.layout import DEEPSEEK


class MtpHead(TrainableHead):
    def __init__(self, target: Checkpoint) -> None:
        super().__init__()
        self._depth = target.num_layers
        self._config = UnrolledLayer.config_like(target.config)
        width = self._config.hidden_size
        eps = self._config.rms_norm_eps
        self.enorm = nn.RMSNorm(width, eps)
        self.hnorm = nn.RMSNorm(width, eps)
        self.eh_proj = nn.Linear(2 * width, width, bias=False)
        self.input_layernorm = nn.RMSNorm(width, eps)
        self.block = UnrolledLayer(self._config, inputs=width)
        self.shared_head = nn.ModuleDict({"norm": nn.RMSNorm(width, eps)})

    def unroll(self, batch: TrainingBatch, steps: int) -> Iterator[torch.Tensor]:
        states = batch.hidden.float()
        embedded = self.enorm(self.teacher.embed(batch.tokens).float())
        past: list[Any] = []
        for step in range(steps):
            halves = [batch.ahead(embedded, step + 1), self.hnorm(states)]
            joined = self.eh_proj(torch.cat(halves, dim=-1)).float()
            hidden = self.block(self.input_layernorm(joined), joined, past)
            states = self.shared_head["norm"](hidden)
            yield states

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        return F.linear(states, self.teacher.head_weight, self.teacher.head_bias)

    def export(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        prefix = DEEPSEEK.prefix.format(after_target=self._depth)
        tensors = {f"{prefix}.{k.removeprefix('block.')}": v for k, v in self.state_dict().items()}
        counts = {"num_hidden_layers": self._depth, "num_nextn_predict_layers": 1}
        return self._config.to_diff_dict() | counts, tensors
