"""Relaxed acceptance: while a request is thinking, a draft that is nearly the best is kept."""

import torch

from specframe import Drafts, HiddenStateManager, RequestInfo, Sampler, SpecframeError, Target
from specframe_kernels import SamplingBatchInfo, Verdict, process_logits, sample_tokens
from specframe_mtp.config import MtpConfig


def check_thinking_tokens(config: MtpConfig, vocab_size: int) -> None:
    for option in ("begin_thinking_phase_token", "end_thinking_phase_token"):
        if (token := getattr(config, option)) >= vocab_size:
            raise SpecframeError(f"{option} is {token}; the model has ids 0..{vocab_size - 1}")


class ThinkingManager(HiddenStateManager):
    """Also knows which requests are thinking."""

    def __init__(self, target: Target, config: MtpConfig) -> None:
        super().__init__(target, target.checkpoint.config.hidden_size)
        self.is_thinking = torch.zeros(target.num_slots, dtype=torch.bool, device=target.device)
        self._begin, self._end = config.begin_thinking_phase_token, config.end_thinking_phase_token

    def on_admit(self, request: RequestInfo) -> None:
        super().on_admit(request)
        # An end token counts only in the output, which is there after a preemption.
        is_thinking = self._begin in request.tokens[: request.prompt_length]
        for token in request.tokens[request.prompt_length :]:
            is_thinking = token == self._begin or (is_thinking and token != self._end)
        self.is_thinking[request.slot].fill_(is_thinking)

    def follow(self, slots: torch.Tensor, tokens: torch.Tensor, emitted: torch.Tensor) -> None:
        """The last begin or end among the `emitted` of `tokens` [B, k + 1] decides."""
        order = torch.arange(1, tokens.shape[1] + 1, device=tokens.device) * emitted
        began, ended = (((tokens == each) * order).amax(1) for each in (self._begin, self._end))
        self.is_thinking[slots] = torch.where(
            began == ended, self.is_thinking[slots], began > ended
        )


class RelaxedSampler(Sampler):
    """The `match` rule, and one more way for a draft to pass."""

    def __init__(self, config: MtpConfig, manager: ThinkingManager) -> None:
        self._top_k, self._delta, self._manager = config.relaxed_topk, config.relaxed_delta, manager

    def verify(self, logits: torch.Tensor, drafts: Drafts, info: SamplingBatchInfo) -> Verdict:
        assert drafts.counts is not None
        proposed, columns = drafts.tokens, torch.arange(logits.shape[1], device=logits.device)
        tokens, failed = sample_tokens(logits, info, proposed)
        # After bias, penalties and masks, so that a banned or illegal draft never passes.
        probs = process_logits(logits, info, proposed)[:, :-1].float().softmax(-1)
        own = probs.gather(-1, proposed[..., None].long())
        is_close = (own > 0) & (own >= probs.amax(-1, keepdim=True) - self._delta)
        is_near = is_close[..., 0] & ((probs > own).sum(-1) < self._top_k)
        passes = (proposed == tokens[:, :-1]) | (
            is_near & self._manager.is_thinking[info.slots, None]
        )
        passes &= (columns[:-1] < drafts.counts[:, None]) & ~failed[:, :-1]
        accepted = passes.cumprod(1).sum(1, keepdim=True)
        tokens[:, :-1] = torch.where(columns[:-1] < accepted, proposed, tokens[:, :-1])
        self._manager.follow(info.slots, tokens, columns <= accepted)
        return Verdict(tokens, accepted[:, 0].int(), failed.gather(1, accepted)[:, 0])
