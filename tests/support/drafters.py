"""Drafters of known quality."""

import random

from specframe import TokenDrafter


class Oracle(TokenDrafter):
    """Knows the plain outputs, and gets each draft right with the chance `accuracy`."""

    def __init__(self, prompts, outputs, accuracy=1.0):
        pairs = zip(prompts, outputs, strict=True)
        self.texts = [list(prompt) + output.token_ids for prompt, output in pairs]
        self.accuracy = accuracy
        self.random = random.Random(0)

    def propose(self, tokens, k):
        text = next((text for text in self.texts if text[: len(tokens)] == tokens), [])
        # Past the end it goes on guessing, as a real drafter would.
        truth = (text[len(tokens) :] + [7] * k)[:k]
        return [t if self.random.random() < self.accuracy else (t + 1) % 257 for t in truth]


class Scripted(TokenDrafter):
    def __init__(self, answer):
        self.answer = answer

    def propose(self, tokens, k):
        return self.answer(tokens, k)
