"""The grammar of a request, from its structured output, its tools and its reasoning."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from specframe.core.sampling_params import SamplingParams, constraints
from specframe.engine.parsers.reply import ReplyFormat
from specframe.engine.parsers.schemas import with_options
from specframe.engine.parsers.tool_format import ToolFormat
from specframe.engine.tokenization import Tokenization
from specframe.errors import SpecframeError
from specframe.model_loader.checkpoint import Checkpoint
from specframe.sampling.grammar_source import GrammarError, GrammarSource

if TYPE_CHECKING:
    from specframe.sampling.grammar_compiler import CompiledGrammar, GrammarCompiler


class RequestGrammars:
    def __init__(self, checkpoint: Checkpoint, tokenization: Tokenization) -> None:
        self._checkpoint = checkpoint
        self._tokenization = tokenization

    def compile(self, reply_format: ReplyFormat, params: SamplingParams) -> CompiledGrammar | None:
        answer = constraints(params)
        reply = reply_format.grammar(constrains_answer=bool(answer))
        if reply is None and not answer:
            return None
        tool_format = reply_format.tool_format
        source = GrammarSource(
            answer=answer,
            reply=reply,
            has_tools=tool_format is not None,
            text_token_ids=self._tokenization.marker_ids(reply_format.markers if reply else ()),
        )
        try:
            return self._compiler.compile(source)
        except GrammarError as error:
            if tool_format is None:
                raise
            whole_error = error
        # That error quotes a grammar which the caller never wrote, so look for the part at fault.
        if answer:
            self._compiler.compile(GrammarSource(answer=answer))
        self._check_each_tool(tool_format)
        raise whole_error

    def _check_each_tool(self, tool_format: ToolFormat) -> None:
        for tool in tool_format.tools.values():
            schema = with_options(tool.parameters, is_strict=tool_format.is_strict)
            try:
                self._compiler.compile(GrammarSource(answer={"json_schema": schema}))
            except GrammarError as error:
                message = f"invalid tools: the parameters of {tool.name!r}: {error.problem}"
                raise SpecframeError(message, param="tools") from None

    @functools.cached_property
    def _compiler(self) -> GrammarCompiler:
        from specframe.sampling.grammar_compiler import GrammarCompiler

        return GrammarCompiler(self._checkpoint)
