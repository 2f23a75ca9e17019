"""All that a follower needs to build the same engine as rank 0."""

from collections.abc import Sequence
from typing import NamedTuple

import cloudpickle

from specframe.config.settings import Settings
from specframe.config.speculative import SpeculativeConfig
from specframe.engine.build import Platform
from specframe.errors import SpecframeError, first_line
from specframe.registry.discovery import find_plugin
from specframe.registry.plugin import Plugin
from specframe.registry.user_provided import UserProvidedPlugin
from specframe.spec_decode.resolve import ResolvedMode


class _Mode(NamedTuple):
    name: str
    config: SpeculativeConfig
    source: str | UserProvidedPlugin  # a string names an installed mode
    distribution: str
    overrides: Sequence[object]


def write_recipe(settings: Settings, cascade: Sequence[ResolvedMode], platform: Platform) -> bytes:
    """By cloudpickle, so that a `Drafter` class from a script or a notebook travels too."""
    try:
        return cloudpickle.dumps((settings, list(map(_describe, cascade)), platform))
    except Exception as error:
        raise SpecframeError(
            "each rank builds its own Drafter, and this one cannot be pickled for them: "
            f"{first_line(error)}"
        ) from None


def read_recipe(recipe: bytes) -> tuple[Settings, list[ResolvedMode], Platform]:
    settings, modes, platform = cloudpickle.loads(recipe)
    return settings, list(map(_resolve, modes)), platform


def _describe(mode: ResolvedMode) -> _Mode:
    plugin = mode.plugin
    source: str | UserProvidedPlugin = plugin.mode.name
    if isinstance(plugin.implementation, UserProvidedPlugin):
        source = plugin.implementation.for_followers()
    return _Mode(
        name=mode.name,
        config=mode.config,
        source=source,
        distribution=plugin.distribution,
        overrides=plugin.overrides,
    )


def _resolve(mode: _Mode) -> ResolvedMode:
    source = mode.source
    plugin = find_plugin(source) if isinstance(source, str) else Plugin(source, mode.distribution)
    for hooks in mode.overrides:
        plugin.override(hooks)
    return ResolvedMode(name=mode.name, plugin=plugin, config=mode.config)
