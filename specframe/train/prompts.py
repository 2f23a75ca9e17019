"""Prompts that a chat model writes for itself, by continuing an open user turn."""

import random
from typing import Any

from specframe.engine.intake import Conversation
from specframe.errors import SpecframeError
from specframe.llm import LLM
from specframe.sampling.params import SamplingParams

# Left to itself a model asks short, general questions. These first words steer it elsewhere.
_OPENINGS = (
    *[""] * 10,
    *("Who", "What", "When", "Where", "Why does", "Write a short story about", "Imagine that"),
    *("Write a news report about", "Write an encyclopedia article about"),
    *("Write a Python function that", "Fix the bug in this code:\n```", "Implement a"),
    *("Solve this step by step:", "A shop sells", "A farmer has", "How many", "If Maria has"),
)
# Tasks over a long text, which is one of the model's earlier answers.
_TASKS_OVER_A_TEXT = (
    "Summarize the following text.\n\n{text}",
    "{text}\n\nGive the main points of this text in a few sentences.",
    "Use this text to answer the question.\n\n{text}\n\nQuestion: {question}",
    "{text}\n\n{question}",
    "Rewrite this more simply:\n\n{text}",
    "Translate into German:\n\n{question}",
    "Translate into English:\n\n{text}",
)
_SHARE_OVER_A_TEXT = 0.3
_PLACEHOLDER = "\N{OBJECT REPLACEMENT CHARACTER}"


class PromptWriter:
    def __init__(self, llm: LLM, tokenizer: Any, max_tokens: int, generator: random.Random) -> None:
        if not tokenizer.chat_template:
            raise SpecframeError(
                "a model without a chat template cannot write prompts: use --prompts"
            )
        turn = [{"role": "user", "content": _PLACEHOLDER}]
        self._open_turn = tokenizer.apply_chat_template(turn, tokenize=False).split(_PLACEHOLDER)[0]
        self._llm, self._tokenizer = llm, tokenizer
        self._max_tokens, self._random = max_tokens, generator

    def write(self, count: int, earlier: list[tuple[str, str]]) -> list[Conversation]:
        """`earlier` holds (question, answer) pairs to build long prompts from."""
        choose = self._random.choice
        prompts = [
            self._over_a_text(earlier) for _ in range(int(count * _SHARE_OVER_A_TEXT)) if earlier
        ]
        openings = [choose(_OPENINGS) for _ in range(count - len(prompts))]
        starts = [
            self._tokenizer.encode(self._open_turn + x, add_special_tokens=False) for x in openings
        ]
        params = [
            SamplingParams(
                max_tokens=self._max_tokens, min_p=0.02, seed=self._random.getrandbits(63)
            )
            for _ in starts
        ]
        outputs = self._llm.generate(starts, params)
        prompts += [x + output.text for x, output in zip(openings, outputs, strict=True)]
        return [[{"role": "user", "content": text.strip()}] for text in prompts if text.strip()]

    def _over_a_text(self, earlier: list[tuple[str, str]]) -> str:
        chosen = self._random.choices(earlier, k=self._random.randint(1, 5))
        text = "\n\n".join(answer for _, answer in chosen)
        question = self._random.choice(chosen)[0]
        return self._random.choice(_TASKS_OVER_A_TEXT).format(text=text, question=question)
