"""From a request's tokens to its output: stop conditions, text, reasoning, tool calls and logprobs.

Plain and speculative decoding both pass every token through `OutputProcessor.add`, so nothing in
an output depends on how its tokens were grouped into steps.
"""

from collections.abc import Iterator
from dataclasses import replace

from specframe.engine.detokenizer import Detokenizer
from specframe.engine.outputs import (
    CompletionOutput,
    FinishReason,
    Output,
    Piece,
    PromptLogprobs,
    Stats,
    TokenLogprobs,
    output_of,
)
from specframe.engine.parsers.reply import Reply, ReplyFormat, ReplyParser
from specframe.engine.stop_rules import StopRules


class OutputProcessor:
    def __init__(
        self,
        rules: StopRules,
        detokenizer: Detokenizer,
        *,
        with_logprobs: bool,
        with_prompt_logprobs: bool = False,
        parser: ReplyParser | None = None,
        prompt: str | None = None,
        prompt_token_ids: list[int] | None = None,
    ) -> None:
        self.stats = Stats()
        self.result: Output | None = None
        self.rules = rules
        self.prompt = prompt
        self.prompt_logprobs: PromptLogprobs | None = [None] if with_prompt_logprobs else None
        self._detokenizer = detokenizer
        self._parser = parser or ReplyParser(ReplyFormat())
        self._prompt_token_ids = prompt_token_ids or []
        self._token_ids: list[int] = []
        self._logprobs: list[TokenLogprobs] | None = [] if with_logprobs else None
        self._undecoded: list[int] = []
        self._texts: list[str] = []
        self._held_back = ""  # the end of the text, for as long as a stop string could start in it
        self._num_texts_parsed = 0
        self._parts: list[Reply] = []  # what the parser has made of those texts
        self._num_tokens_streamed = 0
        self._num_parts_streamed = 0

    def add(
        self, token: int, logprobs: TokenLogprobs | None, was_drafted: bool, can_stop: bool = True
    ) -> None:
        """Take the next token. `result` is set if it ends the output.

        Without `can_stop`, a stop token is ordinary text.
        """
        rules = self.rules
        self._token_ids.append(token)
        self.stats.accepted += was_drafted
        if self._logprobs is not None and logprobs is not None:
            self._logprobs.append(logprobs)
        is_stop_token = can_stop and token in rules.token_ids
        if rules.includes_stop or not is_stop_token:
            self._undecoded.append(token)
        # Without stop strings nothing needs the text yet, and decoding it in one go is far cheaper.
        if rules.strings and (stop := self._check_stop_strings(token)):
            self._set_result("stop", stop=stop)
        elif is_stop_token:
            self._release_all()
            self._set_result("stop", stop=token)
        elif len(self._token_ids) >= rules.max_tokens:
            self.finish("length")

    def finish(self, reason: FinishReason, error: str | None = None) -> None:
        self._release_all()
        self._set_result(reason, error=error)

    def take_piece(self) -> Piece | None:
        """All that is new since the last call, or None if nothing is."""
        start = self._num_tokens_streamed
        if start == len(self._token_ids) and self.result is None:
            return None
        if self._undecoded:
            self._texts.append(self._decode())
        if self.result is None:
            self._parse(is_last=False)
        new = Reply.join(self._parts[self._num_parts_streamed :])
        piece = Piece(
            text=new.content,
            reasoning=new.reasoning,
            tool_calls=new.tool_calls,
            token_ids=self._token_ids[start:],
            logprobs=None if self._logprobs is None else self._logprobs[start:],
            output=self.result,
        )
        self._num_tokens_streamed = len(self._token_ids)
        self._num_parts_streamed = len(self._parts)
        return piece

    def _decode(self) -> str:
        text = self._detokenizer.add(self._undecoded)
        self._undecoded = []
        return text

    def _parse(self, *, is_last: bool) -> None:
        text = "".join(self._texts[self._num_texts_parsed :])
        self._num_texts_parsed = len(self._texts)
        self._parts.append(self._parser.feed(text, is_last=is_last))

    def _check_stop_strings(self, token: int) -> str | None:
        """Release what cannot belong to a stop string, and return the one that was completed."""
        stops = self.rules.strings
        text = self._held_back + self._decode() + self.rules.placeholders.get(token, "")
        if len(self._token_ids) > self.rules.min_tokens:
            for start, stop in sorted(self._new_stop_starts(text)):
                if self._can_end_with(text[:start]):
                    self._release(text[:start] + (stop if self.rules.includes_stop else ""))
                    return stop
        could_stop = (n for n in range(len(text)) if any(s.startswith(text[n:]) for s in stops))
        num_safe = next(could_stop, len(text))
        self._release(text[:num_safe])
        self._held_back = text[num_safe:]
        return None

    def _new_stop_starts(self, text: str) -> Iterator[tuple[int, str]]:
        """Where stop strings start in `text`, if they end after the part that was held back."""
        for stop in self.rules.strings:
            start = text.find(stop, max(len(self._held_back) - len(stop) + 1, 0))
            while start >= 0:
                yield start, stop
                start = text.find(stop, start + 1)

    def _can_end_with(self, text: str) -> bool:
        is_valid = self.rules.is_valid_text
        return is_valid is None or is_valid("".join(self._texts) + self._visible(text))

    def _release(self, text: str) -> None:
        self._texts.append(self._visible(text))

    def _release_all(self) -> None:
        self._release(self._held_back + self._decode() + self._detokenizer.flush())

    def _visible(self, text: str) -> str:
        for placeholder in self.rules.placeholders.values():
            text = text.replace(placeholder, "")
        return text

    def _set_result(
        self, reason: FinishReason, *, stop: str | int | None = None, error: str | None = None
    ) -> None:
        self._parse(is_last=True)
        reply = Reply.join(self._parts)
        cumulative_logprob = None
        if self._logprobs is not None:
            pairs = zip(self._token_ids, self._logprobs, strict=True)
            cumulative_logprob = sum(logprobs[token] for token, logprobs in pairs)
        choice = CompletionOutput(
            index=0,
            text=reply.content,
            reasoning=reply.reasoning or None,
            tool_calls=reply.tool_calls,
            token_ids=self._token_ids,
            finish_reason=reason,
            stop_reason=None if stop is None else self.rules.reasons.get(stop),
            logprobs=self._logprobs,
            cumulative_logprob=cumulative_logprob,
            stats=replace(self.stats),
            error=error,
        )
        self.result = output_of(
            [choice],
            prompt=self.prompt,
            prompt_token_ids=self._prompt_token_ids,
            prompt_logprobs=self.prompt_logprobs,
        )
