"""What a plugin provides so that `specframe train` can make a head for its mode."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from specframe.model_loader.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class Teacher:
    """The frozen target."""

    embed: Callable[[torch.Tensor], torch.Tensor]
    logits: Callable[[torch.Tensor], torch.Tensor]  # without gradients
    head_weight: torch.Tensor  # [V, H] float32, for GEMMs that need gradients
    token_counts: torch.Tensor  # [V]: how often each id occurs in the training answers
    head_bias: torch.Tensor | None = None  # [V] float32, if the LM head has one


@dataclass(frozen=True, kw_only=True)
class TrainingBatch:
    """B texts, padded on the right to T tokens, and the target's states over them."""

    tokens: torch.Tensor  # [B, T] int64
    is_answer: torch.Tensor  # [B, T] bool: the target wrote this token
    hidden: torch.Tensor  # [B, T, H], after the final norm
    taps: torch.Tensor | None  # [B, T, taps * H]

    @staticmethod
    def ahead(values: torch.Tensor, count: int) -> torch.Tensor:
        """[B, T, ...] moved left, so that row t holds row t + count; zeros fill the end."""
        filler = torch.zeros_like(values[:, :count])
        return torch.cat([values[:, count:], filler], dim=1)


class TrainableHead(torch.nn.Module, ABC):
    """A head that drafts as a `RecurrentDrafter` does. Override `loss` to train it another way."""

    tapped_layers: tuple[int, ...] = ()
    unrolled_steps: int = 4
    loss_decay: float = 0.8  # the weight of each draft, relative to the one before
    teacher_temperature: float = 0.7  # below 1, a small head spends more on the likeliest token
    # The exported tensors that have a row for each id of the draft vocabulary, for `--init`.
    vocab_tensors: tuple[str, ...] = ("lm_head.weight",)
    target_ids: torch.Tensor | None  # set by `prepare`: the target id of each logit, if not all

    def prepare(self, teacher: Teacher) -> None:
        """Called once the data exists, on the training device. Resumed weights load later."""
        self.teacher = teacher
        self.target_ids = None

    def reduce_vocabulary(self, lm_head: torch.nn.Linear) -> None:
        """In `prepare`: give `lm_head` the commonest ids, and the target's weights for them."""
        by_count = self.teacher.token_counts.argsort(descending=True, stable=True)
        self.target_ids = by_count[: lm_head.out_features].sort().values
        lm_head.weight.data.copy_(self.teacher.head_weight[self.target_ids])

    def speculators_export(
        self, target: Checkpoint, *, algorithm: str, num_drafts: int
    ) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        """For `export`: the config keys and tensors that all heads in that format have."""
        tensors = {}
        if self.target_ids is not None:
            ids = self.target_ids.cpu()
            tensors["d2t"] = ids - torch.arange(len(ids))
            tensors["t2d"] = torch.isin(torch.arange(target.vocab_size), ids)
        config = {
            "speculators_model_type": algorithm,
            "speculators_config": {
                "algorithm": algorithm,
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": num_drafts}],
                "default_proposal_method": "greedy",
                "verifier": {
                    "name_or_path": target.name,
                    "architectures": target.raw_config.get("architectures") or [],
                },
            },
            "draft_vocab_size": len(tensors["d2t"]) if tensors else target.vocab_size,
        }
        return config, tensors

    @abstractmethod
    def unroll(self, batch: TrainingBatch, steps: int) -> Iterator[torch.Tensor]:
        """States [B, T, width] for each step s, whose row t has read token t + s + 1."""

    @abstractmethod
    def logits(self, states: torch.Tensor) -> torch.Tensor:
        """[N, width] to [N, draft vocabulary]."""

    @abstractmethod
    def export(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        """The contents of config.json and model.safetensors.

        `--init` writes into the tensors, so give those of `state_dict()` and not copies.
        """

    def loss(self, batch: TrainingBatch) -> torch.Tensor:
        """Cross-entropy against the target's distribution over the draft vocabulary.

        A position whose best token lies outside that vocabulary is skipped.
        """
        # The target's verdict on each answer token, computed once for all the steps.
        teaches = batch.ahead(batch.is_answer, 1)
        wanted = self.teacher.logits(batch.hidden[teaches])
        counts = torch.ones(len(wanted), device=wanted.device)
        if self.target_ids is not None:
            counts = torch.isin(wanted.argmax(-1), self.target_ids).float()
            wanted = wanted[:, self.target_ids]
        dtype = wanted.dtype  # in bf16, the passes over the logits cost half
        wanted = (wanted / self.teacher_temperature).softmax(-1, dtype)
        texts, positions = teaches.nonzero().unbind(1)

        total = counts.new_zeros(())
        for step, states in enumerate(self.unroll(batch, self.unrolled_steps)):
            rows = positions - step - 1
            logits = self.logits(states[texts, rows.clamp(min=0)])
            losses = -(logits.log_softmax(-1, dtype) * wanted).sum(-1, dtype=torch.float32)
            weights = counts * (rows >= 0)
            mean = (losses * weights).sum() / weights.sum().clamp(min=1)
            total = total + self.loss_decay**step * mean
        return total
