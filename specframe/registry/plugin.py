"""One plugin: checking its hooks, and calling them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pluggy
import torch

from specframe import hookspecs
from specframe.contract.mode import CONTRACT_VERSION, SpecMode
from specframe.errors import SpecframeError, describe_fault
from specframe.registry import defaults


class Plugin:
    """One mode's hooks over the defaults, in a manager that no other plugin is part of."""

    def __init__(self, implementation: object, distribution: str) -> None:
        self.implementation = implementation
        self.distribution = distribution
        self.overrides: list[object] = []
        self._manager = pluggy.PluginManager("specframe")
        self._manager.add_hookspecs(hookspecs)
        self._manager.register(defaults)
        self._manager.register(implementation, distribution)
        self._manager.check_pending()
        for hook in vars(self._manager.hook):
            if hasattr(implementation, hook) and not self.implements(hook):
                raise SpecframeError(f"its {hook} lacks the @hookimpl decorator")
            for each in getattr(self._manager.hook, hook).get_hookimpls():
                if each.kwargnames:  # pluggy up to 1.6 would never pass them
                    raise SpecframeError(f"its {hook} must not give {each.kwargnames[0]} a default")
        self.mode: SpecMode = self.call_hook("get_spec_mode", SpecMode)
        if self.mode.contract_version != CONTRACT_VERSION:
            raise SpecframeError(
                f"it is written for contract version {self.mode.contract_version}, "
                f"and this release has version {CONTRACT_VERSION}"
            )
        if not self.implements("get_spec_drafter"):
            raise SpecframeError("it does not implement get_spec_drafter")

    def override(self, hooks: object) -> None:
        self._manager.register(hooks)
        self.overrides.append(hooks)

    def implements(self, hook: str) -> bool:
        implementations = getattr(self._manager.hook, hook).get_hookimpls()
        return any(each.plugin is not defaults for each in implementations)

    @contextmanager
    def blamed(self, what: str) -> Iterator[None]:
        """Turn whatever the plugin's code raises into one message that names the plugin."""
        try:
            yield
        except (SpecframeError, torch.OutOfMemoryError, KeyboardInterrupt):
            raise
        except BaseException as error:
            cause = describe_fault(error)
            raise SpecframeError(f"{what} of {self.distribution} failed: {cause}") from error

    def call_hook(self, hook: str, *kinds: type, **arguments: object) -> Any:
        """Call a hook, and refuse an answer that is of none of `kinds`."""
        with self.blamed(hook):
            answer = getattr(self._manager.hook, hook)(**arguments)
        if not isinstance(answer, kinds):
            expected = " or ".join(kind.__name__ for kind in kinds)
            raise SpecframeError(
                f"{hook} of {self.distribution} must return a {expected}, got {answer!r}"
            )
        return answer
