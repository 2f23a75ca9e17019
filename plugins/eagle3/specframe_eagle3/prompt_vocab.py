"""Adding the ids of each request's prompt to a head's reduced vocabulary."""

import itertools
import math
from collections.abc import Callable

import torch

from specframe import DraftContext, RequestInfo, Target
from specframe_kernels import subset_logits

Project = Callable[[torch.Tensor], torch.Tensor]

# Added to these ids' logits, since an id that is in the prompt is likelier than the head can know.
# On news articles, 2 to 6 were all within 1% of the best acceptance length.
_LOGIT_BIAS = 3.0
_RIDGE = 1e-5


class PromptVocab:
    """The head has no weights for these ids, so they are estimated from the target's LM head."""

    def __init__(
        self,
        context: DraftContext,
        lm_head: Project,
        head_ids: torch.Tensor,
        *,
        width: int,
        size: int,
    ) -> None:
        target = context.target
        vocab_size = target.checkpoint.vocab_size
        self._lm_head = lm_head
        self._head_ids = set(head_ids.tolist())
        missing = (each for each in range(vocab_size) if each not in self._head_ids)
        # A row's ids must be distinct, so these fill the columns that a prompt leaves empty.
        self._fillers = list(itertools.islice(missing, size))
        ids = torch.cat([head_ids, head_ids.new_tensor(self._fillers)])
        self._target_ids = ids.repeat(target.num_slots, 1)  # [num_slots, draft vocabulary + size]
        self._added_ids = self._target_ids[:, len(head_ids) :]

        head_weight, head_bias = _weight_and_bias(lm_head, width, target)
        target_width = target.checkpoint.config.hidden_size
        target_weight, _ = _weight_and_bias(context.model.logits, target_width, target)
        self._weight = _extend_weight(head_weight, head_ids, target_weight)
        self._bias = head_bias.new_full(self._target_ids.shape, -math.inf)
        self._bias[:, : len(head_ids)] = head_bias
        self._added_bias = self._bias[:, len(head_ids) :]

    def add_request(self, request: RequestInfo) -> None:
        """If the prompt has too many ids, those nearest its end are kept."""
        prompt = dict.fromkeys(reversed(request.tokens[: request.prompt_length]))
        missing = [each for each in prompt if each not in self._head_ids]
        ids = list(dict.fromkeys(missing + self._fillers))[: len(self._fillers)]
        self._added_ids[request.slot].copy_(torch.tensor(ids), non_blocking=True)
        self._added_bias[request.slot, : len(missing)] = _LOGIT_BIAS
        self._added_bias[request.slot, len(missing) :] = -math.inf

    def for_batch(self, slots: torch.Tensor) -> tuple[Project, torch.Tensor]:
        """An LM head for these requests' rows, and their target ids [B, columns]."""
        ids = self._target_ids.index_select(0, slots)
        bias = self._bias.index_select(0, slots)
        num_shared = len(self._head_ids)

        def lm_head(states: torch.Tensor) -> torch.Tensor:
            by_request = states.unflatten(0, (len(slots), -1))
            if states.is_cuda:
                return subset_logits(by_request, self._weight, ids, bias, num_shared).flatten(0, 1)
            # On the CPU, the head's own weights are packed for a faster GEMM.
            added = subset_logits(
                by_request, self._weight, ids[:, num_shared:], bias[:, num_shared:]
            )
            return torch.cat([self._lm_head(states), added.flatten(0, 1)], dim=1)

        return lm_head, ids


def _weight_and_bias(
    linear: Project, width: int, target: Target
) -> tuple[torch.Tensor, torch.Tensor]:
    """[outputs, width] and [1, outputs], however the layer stores them."""
    identity = torch.eye(width, dtype=target.dtype, device=target.device)
    bias = linear(torch.zeros_like(identity[:1]))
    return (linear(identity) - bias).T, bias


def _extend_weight(
    head_weight: torch.Tensor, head_ids: torch.Tensor, target_weight: torch.Tensor
) -> torch.Tensor:
    """[V, width]: the head's rows, and for other ids the target's under the best linear map.

    The target's rows as they are would not do, since the head's drift from them in training.
    """
    known = target_weight[head_ids].double()
    gram = known.T @ known
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
    mapping = torch.linalg.solve(gram, known.T @ head_weight.double())
    return (target_weight @ mapping.to(target_weight.dtype)).index_copy_(0, head_ids, head_weight)
