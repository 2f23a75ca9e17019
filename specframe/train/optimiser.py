"""Muon for a head's inner matrices, since runs are short, and AdamW for the rest."""

import math
from typing import Any

import torch

_WARM_UP_STEPS = 50
_WEIGHT_DECAY = 0.05
_TABLES = ("lm_head", "embed")  # a row for each id, so not maps for Muon to orthogonalise


class Optimiser:
    def __init__(self, head: torch.nn.Module, peak_rate: float) -> None:
        self._peak_rate = peak_rate
        matrices, others = list[torch.Tensor](), list[torch.Tensor]()
        for name, parameter in head.named_parameters():
            is_matrix = parameter.ndim == 2 and not any(table in name for table in _TABLES)
            (matrices if is_matrix else others).append(parameter)
        self._parts: list[torch.optim.Optimizer] = []
        if matrices:
            scaled = "match_rms_adamw"  # so that one learning rate suits both
            self._parts.append(
                torch.optim.Muon(matrices, weight_decay=_WEIGHT_DECAY, adjust_lr_fn=scaled)
            )
        if others:
            self._parts.append(torch.optim.AdamW(others, betas=(0.9, 0.95), fused=True))

    def step(self, steps_done: int, share_of_time_spent: float) -> None:
        warm_up = min((steps_done + 1) / _WARM_UP_STEPS, 1)
        decay = 0.51 + 0.49 * math.cos(math.pi * share_of_time_spent)
        for part in self._parts:
            for group in part.param_groups:
                group["lr"] = self._peak_rate * warm_up * decay
            part.step()

    def state(self) -> list[dict[str, Any]]:
        return [part.state_dict() for part in self._parts]

    def restore(self, state: list[dict[str, Any]]) -> None:
        for part, saved in zip(self._parts, state, strict=True):
            part.load_state_dict(saved)
