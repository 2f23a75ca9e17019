"""The MODE_NAME mode: propose what followed the last token the last time it came up."""

from specframe import SpecMode, TokenDrafter, hookimpl


class MyDrafter(TokenDrafter):
    def propose(self, tokens: list[int], k: int) -> list[int]:
        """At most k guesses at what follows `tokens`. A wrong guess only costs time."""
        for place in reversed(range(len(tokens) - 1)):
            if tokens[place] == tokens[-1]:
                return tokens[place + 1 : place + 1 + k]
        return []


@hookimpl
def get_spec_mode() -> SpecMode:
    return SpecMode(name="MODE_NAME", summary="Repeats what followed the last token")


@hookimpl
def get_spec_drafter() -> TokenDrafter:
    return MyDrafter()
