"""One choice of an HTTP request in the engine process, and the deltas that it sends."""

from collections.abc import Set
from dataclasses import dataclass, replace

from specframe.engine.input_processor import InputProcessor
from specframe.engine.outputs import Output, Piece
from specframe.engine.request import EngineRequest
from specframe.serve.logprobs import LogprobsDecoder
from specframe.serve.messages import AddRequest, ChoiceDelta, FinishInfo, PromptLogprob


@dataclass(kw_only=True)
class Choice:
    source: AddRequest
    index: int
    request: EngineRequest
    processor: InputProcessor
    decoder: LogprobsDecoder
    has_sent_tokens: bool = False
    num_counted_tokens: int = 0

    def take_delta(self) -> ChoiceDelta | None:
        """All that is new since the last call, or None if nothing is."""
        if (piece := self.request.output.take_piece()) is None:
            return None
        # A token has been sampled, so the prompt's logprobs are complete.
        is_first = not self.has_sent_tokens and bool(piece.token_ids)
        self.has_sent_tokens = True
        if self.source.is_echo_only:
            piece = _without_tokens(piece)
        delta = self._delta_of(piece)
        if is_first and self.source.echo:
            delta = self._after_echo(delta)
        if is_first and self.source.num_prompt_logprobs is not None:
            delta = replace(delta, prompt_logprobs=self._prompt_logprobs())
        return delta

    def _delta_of(self, piece: Piece) -> ChoiceDelta:
        logprobs = None
        if piece.logprobs is not None:
            skips_special_tokens = self.source.sampling_options.get("skip_special_tokens", True)
            logprobs = self.decoder.decode(
                piece.token_ids,
                piece.logprobs,
                num_top=self.request.num_logprobs or 0,
                hidden_ids=self._special_tokens.keys() if skips_special_tokens else frozenset(),
            )
        return ChoiceDelta(
            request_id=self.source.request_id,
            index=self.index,
            text=piece.text,
            reasoning=piece.reasoning,
            tool_calls=piece.tool_calls,
            num_tokens=len(piece.token_ids),
            logprobs=logprobs,
            finish=None if piece.output is None else self._finish_info(piece.output),
        )

    def _finish_info(self, output: Output) -> FinishInfo:
        prediction = self.request.prediction
        counts = output.stats if prediction is None else prediction
        return FinishInfo(
            reason=output.finish_reason,
            error=output.error,
            num_output_tokens=len(output.token_ids),
            num_cached_tokens=self.request.num_cached_tokens,
            num_draft_tokens=counts.drafted,
            num_accepted_tokens=counts.accepted,
            has_tool_calls=bool(output.tool_calls),
        )

    def _after_echo(self, delta: ChoiceDelta) -> ChoiceDelta:
        output = self.request.output
        text = output.prompt or self.processor.tokenization.decode(self._prompt_ids)
        logprobs = delta.logprobs
        if logprobs is not None and output.prompt_logprobs is not None:
            echoed = self.decoder.decode(
                self._prompt_ids,
                output.prompt_logprobs,
                num_top=self.request.num_logprobs or 0,
                hidden_ids=self._added_by_tokenizer(text),
            )
            logprobs = echoed + logprobs
        return replace(delta, text=text + delta.text, logprobs=logprobs)

    def _added_by_tokenizer(self, text: str) -> Set[int]:
        """The prompt's special tokens that its text does not spell, such as a BOS."""
        special_ids = self._special_tokens.keys() & self._prompt_ids
        return {token for token in special_ids if self._special_tokens[token] not in text}

    def _prompt_logprobs(self) -> list[PromptLogprob]:
        num_top = self.source.num_prompt_logprobs or 0
        pairs = zip(self._prompt_ids, self.request.output.prompt_logprobs or (), strict=True)
        return [
            None if logprobs is None else self.decoder.by_id(token, logprobs, num_top)
            for token, logprobs in pairs
        ]

    @property
    def _prompt_ids(self) -> list[int]:
        return self.request.token_ids[: self.request.prompt_len]

    @property
    def _special_tokens(self) -> dict[int, str]:
        return self.processor.checkpoint.special_tokens


def _without_tokens(piece: Piece) -> Piece:
    """The engine samples at least one token, which `max_tokens: 0` does not want."""
    output = piece.output
    if output is not None and piece.token_ids:
        output = replace(output, token_ids=[], finish_reason="length")
    logprobs = None if piece.logprobs is None else piece.logprobs[:0]
    return Piece(text="", token_ids=[], logprobs=logprobs, output=output)
