"""The mode of `LLM(drafter=...)`: a plugin made on the spot around the user's object."""

from collections.abc import Sequence
from dataclasses import replace

from specframe.contract.context import DraftContext
from specframe.contract.drafter import Drafter, TokenDrafter
from specframe.contract.mode import SpecMode
from specframe.errors import SpecframeError
from specframe.hookspecs import hookimpl

USER_PROVIDED = SpecMode(name="user_provided", summary="The drafter given as LLM(drafter=...)")


class _OnRankZero(TokenDrafter):
    """Holds a `TokenDrafter`'s place in a follower's cascade."""

    def propose(self, tokens: list[int], k: int) -> Sequence[int]:
        raise AssertionError("only rank 0 drafts on the CPU")


class UserProvidedPlugin:
    def __init__(self, drafter: TokenDrafter | type[Drafter]) -> None:
        is_drafter_class = isinstance(drafter, type) and issubclass(drafter, Drafter)
        if not (is_drafter_class or isinstance(drafter, TokenDrafter)):
            raise SpecframeError(
                f"drafter must be a TokenDrafter instance or a Drafter subclass, got {drafter!r}"
            )
        self._drafter = drafter

    def for_followers(self) -> "UserProvidedPlugin":
        """A `TokenDrafter` stays on rank 0, so it need not be picklable."""
        return self if isinstance(self._drafter, type) else UserProvidedPlugin(_OnRankZero())

    @hookimpl
    def get_spec_mode(self) -> SpecMode:
        return replace(USER_PROVIDED, capturable=bool(getattr(self._drafter, "capturable", False)))

    @hookimpl
    def get_spec_drafter(self, context: DraftContext) -> Drafter | TokenDrafter:
        return self._drafter(context) if isinstance(self._drafter, type) else self._drafter
