"""Starting an engine on all its ranks. With one rank, that is `build_engine` alone."""

import functools
from collections.abc import Sequence

from specframe import interrupts
from specframe.config.settings import Settings
from specframe.distributed.launcher import lead
from specframe.distributed.messages import Build
from specframe.engine import follower
from specframe.engine.build import LoadedTarget, Platform, build_engine
from specframe.engine.engine import Engine
from specframe.engine.ranks import with_group
from specframe.engine.recipe import write_recipe
from specframe.engine.target import resolve_target
from specframe.executor.rank_runners import LeadingRunner
from specframe.spec_decode.resolve import ResolvedMode


def start_engine(
    settings: Settings,
    cascade: Sequence[ResolvedMode],
    *,
    loaded: LoadedTarget | None = None,
    platform: Platform | None = None,
) -> Engine:
    """Under `torchrun` it returns on rank 0 only. The other ranks follow until rank 0 exits."""
    size = settings.tensor_parallel_size
    if size == 1:
        return build_engine(settings, cascade, loaded=loaded, platform=platform)
    follower.follow_if_launched(size)
    loaded = loaded or LoadedTarget()
    target = loaded.target or resolve_target(settings)
    recipe = write_recipe(settings, cascade, platform or Platform())

    leader = loaded.leader or lead(size, target.device, follower_module=follower.__name__)
    engine_id = leader.add_engine()
    build = Build(engine_id, loaded.engine_id, recipe, leader.store_address)
    with leader.together(build), interrupts.polling(leader.raise_if_ended):
        leader.wait_for_followers()  # a rendezvous would not notice that one has failed
        if loaded.engine_id is None:
            loaded.target = with_group(target, settings, build, rank=0)
            leader.add_group(loaded.target.mapping)
        make_runner = functools.partial(LeadingRunner, leader=leader, engine_id=engine_id)
        engine = build_engine(
            settings, cascade, loaded=loaded, platform=platform, make_runner=make_runner
        )
        leader.wait_for_followers()
    loaded.leader = leader
    loaded.engine_id = engine_id
    return engine
