"""The entry point for Python callers."""

import functools
import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from specframe.config.settings import LoadedSettings, load_settings
from specframe.contract.drafter import Drafter, TokenDrafter
from specframe.core.chat_options import ChatOptions
from specframe.core.sampling_params import SamplingParams
from specframe.engine.batch_run import OnOutput, run_batch
from specframe.engine.build import Platform
from specframe.engine.input_processor import Conversation, Prompt
from specframe.engine.outputs import Output, Piece
from specframe.engine.request import EngineRequest
from specframe.engine.shared import SharedEngine
from specframe.engine.start import start_engine
from specframe.engine.token_origins import TracedPiece, trace_origins
from specframe.errors import PromptError, SpecframeError
from specframe.spec_decode.metrics import DraftCounts
from specframe.spec_decode.resolve import resolve_cascade

Params = SamplingParams | Sequence[SamplingParams] | None
Tools = Sequence[Mapping[str, Any]] | None
ToolChoice = str | Mapping[str, Any] | None


class LLM:
    """A model, ready to generate. Threads may share it, and their requests are batched together.

    The keyword arguments are the config file's top-level keys, such as `speculative_config`,
    `dtype` and `max_model_len`. They override `SPECFRAME_*` variables.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        drafter: TokenDrafter | type[Drafter] | None = None,
        **settings: Any,
    ) -> None:
        self._start(load_settings(None, {"model": model, **settings}), drafter)

    @classmethod
    def from_config(
        cls,
        path: str | os.PathLike[str],
        *,
        drafter: TokenDrafter | type[Drafter] | None = None,
        **settings: Any,
    ) -> Self:
        """Read a YAML, TOML or JSON file. Variables override it, and arguments override both."""
        llm = cls.__new__(cls)
        llm._start(load_settings(Path(path), settings), drafter)
        return llm

    def generate(
        self,
        prompts: Sequence[Prompt] | Prompt,
        sampling_params: Params = None,
        *,
        on_output: OnOutput = None,
        use_tqdm: bool = False,
    ) -> list[Output]:
        """Continue each prompt, a string (with no chat template) or a list of ids.

        A prompt may also be `{"prompt": text}` or `{"prompt_token_ids": ids}`, as in vLLM.
        `sampling_params` is one object, or one for each prompt. `on_output(index, output)` is
        called as each one ends. A KeyboardInterrupt carries `outputs`, the unfinished ones aborted.
        """
        if isinstance(prompts, Mapping):
            prompts = [prompts]
        return self._run(
            _as_list(prompts, Integral), sampling_params, on_output=on_output, use_tqdm=use_tqdm
        )

    def chat(
        self,
        messages: Sequence[Conversation] | Conversation,
        sampling_params: Params = None,
        *,
        on_output: OnOutput = None,
        use_tqdm: bool = False,
        tools: Tools = None,
        tool_choice: ToolChoice = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
    ) -> list[Output]:
        """Like `generate`, for one conversation or a list of them, under the chat template.

        `tools` and `tool_choice` are in OpenAI's format, and the other arguments are vLLM's.
        """
        chat = ChatOptions.from_arguments(
            tools=tools,
            tool_choice=tool_choice,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        return self._run(
            _as_list(messages, Mapping),
            sampling_params,
            chat=chat,
            on_output=on_output,
            use_tqdm=use_tqdm,
        )

    def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        tools: Tools = None,
        tool_choice: ToolChoice = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
    ) -> Generator[Piece, None, None]:
        """Yield one prompt's or conversation's output as it grows. Closing the stream aborts it."""
        chat = ChatOptions.from_arguments(
            tools=tools,
            tool_choice=tool_choice,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        is_chat = _starts_with(prompt, Mapping)
        if not is_chat and chat != ChatOptions():
            raise SpecframeError("tools and chat arguments need a conversation, not a prompt")
        (params,) = _one_for_each(sampling_params, 1)
        if params.n > 1:
            raise SpecframeError(
                "a stream has one choice; for n above 1 use `generate` or `chat`", param="n"
            )
        (request,) = self._make_choices(prompt, params, chat if is_chat else None)
        return self._shared.stream(request)

    def get_tokenizer(self) -> Any:
        """The model's transformers tokenizer."""
        return self._engine.input_processor.checkpoint.require_tokenizer("get_tokenizer")

    def draft_counts(self) -> dict[str, DraftCounts]:
        """Each drafter's totals since start-up, by the name of its mode.

        Drafts that came with requests are under "prediction" and "grammar".
        """
        return self._engine.stats().draft_counts

    def _start(
        self,
        settings: LoadedSettings,
        drafter: TokenDrafter | type[Drafter] | None,
        platform: Platform | None = None,
    ) -> None:
        cascade = resolve_cascade(settings, drafter)
        self._engine = start_engine(settings.engine, cascade, platform=platform)
        self._shared = SharedEngine(self._engine)

    def _make_request(
        self, prompt: object, params: SamplingParams, *, is_chat: bool
    ) -> EngineRequest:
        (request,) = self._make_choices(prompt, params, ChatOptions() if is_chat else None)
        return request

    def _make_choices(
        self, prompt: object, params: SamplingParams, chat: ChatOptions | None
    ) -> list[EngineRequest]:
        input_processor = self._engine.input_processor
        try:
            return input_processor.process_choices(prompt, params, chat)
        except PromptError as error:
            return input_processor.failed_choices(params, error)

    def _run(
        self,
        prompts: Sequence[object],
        params: Params,
        *,
        chat: ChatOptions | None = None,
        on_output: OnOutput,
        use_tqdm: bool,
    ) -> list[Output]:
        make_choices = functools.partial(self._make_choices, chat=chat)
        return run_batch(
            self._shared,
            map(make_choices, prompts, _one_for_each(params, len(prompts))),
            num_prompts=len(prompts),
            on_output=on_output,
            shows_progress=use_tqdm,
            token_text=self._engine.input_processor.tokenization.token_text,
        )


def start_llm(settings: LoadedSettings) -> LLM:
    """For the command line, which loads the settings with defaults of its own."""
    llm = LLM.__new__(LLM)
    llm._start(settings, drafter=None)
    return llm


def drafts_trees(llm: LLM) -> bool:
    return llm._engine.drafts_trees


def stream_with_origins(
    llm: LLM, prompt: Prompt | Conversation, params: SamplingParams
) -> Iterator[TracedPiece]:
    """For the command line. It is no method, so that it stays out of the public surface."""
    request = llm._make_request(prompt, params, is_chat=_starts_with(prompt, Mapping))
    detokenizer = llm._engine.input_processor.detokenizer(
        request.token_ids, params, is_chat=request.is_chat
    )
    return trace_origins(llm._shared.stream(request), request, detokenizer)


def _as_list(prompts: Any, part: type) -> list[object]:
    """Several prompts, or a single one, which is told by starting with a `part`."""
    if isinstance(prompts, bytes | Mapping) or not isinstance(prompts, Iterable):
        raise SpecframeError(f"expected a prompt or a list of them, got a {type(prompts).__name__}")
    if isinstance(prompts, str):
        return [prompts]
    items = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [items] if _starts_with(items, part) else items


def _starts_with(items: object, kind: type) -> bool:
    return isinstance(items, Sequence) and len(items) > 0 and isinstance(items[0], kind)


def _one_for_each(params: Params, count: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if not isinstance(params, Sequence) or not all(isinstance(p, SamplingParams) for p in params):
        raise SpecframeError(
            f"sampling_params must be one SamplingParams or a list, got {params!r}"
        )
    if len(params) != count:
        raise SpecframeError(f"{len(params)} SamplingParams were given for {count} prompts")
    return params
