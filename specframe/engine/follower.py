"""A tensor-parallel rank other than 0. It builds the same engines, and repeats their steps.

Rank 0 runs this module with a rank and a file descriptor, unless `torchrun` has started the ranks.
"""

import gc
import logging
import sys
from multiprocessing.connection import Connection
from typing import NoReturn

import torch

from specframe.core.garbage import freeze_gc
from specframe.distributed.follower import Follower
from specframe.distributed.messages import Build, Call, Command
from specframe.distributed.torchrun import connect_to_leader, find_launch
from specframe.engine.build import LoadedTarget, build_engine
from specframe.engine.ranks import with_group
from specframe.engine.recipe import read_recipe
from specframe.engine.target import resolve_target
from specframe.executor.rank_runners import FollowingRunner


class _Rank:
    def __init__(self, follower: Follower, *, rank: int, local_rank: int) -> None:
        self._follower = follower
        self._rank = rank
        self._local_rank = local_rank
        self._runners: dict[int, FollowingRunner] = {}  # by engine id
        self._targets: dict[int, LoadedTarget] = {}

    def follow(self) -> NoReturn:
        logging.getLogger("specframe").setLevel(logging.ERROR)  # rank 0 says all the same things
        self._follower.run(self._obey)

    def _obey(self, command: Command) -> None:
        if isinstance(command, Call):
            with torch.inference_mode():
                getattr(self._runners[command.engine_id], command.method)(*command.arguments)
        elif isinstance(command, Build):
            self._build(command)
            gc.collect()
            freeze_gc()
        else:
            del self._runners[command.engine_id]
            del self._targets[command.engine_id]
            gc.unfreeze()
            gc.collect()
            freeze_gc()

    def _build(self, build: Build) -> None:
        settings, cascade, platform = read_recipe(build.recipe)
        if build.sibling_id is None:
            target = resolve_target(settings, local_rank=self._local_rank)
            if target.device.type == "cuda":
                torch.cuda.set_device(target.device)
            self._follower.say_done()
            loaded = LoadedTarget(with_group(target, settings, build, rank=self._rank))
        else:
            self._follower.say_done()
            loaded = self._targets[build.sibling_id]
        engine = build_engine(settings, cascade, loaded=loaded, platform=platform)
        self._runners[build.engine_id] = FollowingRunner(engine.runner)
        self._targets[build.engine_id] = loaded
        self._follower.say_done()


def follow_if_launched(size: int) -> None:
    """On a rank other than 0 that `torchrun` has started, this never returns."""
    launch = find_launch(size)
    if launch is not None and launch.rank:
        sys.stdout.flush()  # the process will end without Python's clean-up
        follower = Follower(connect_to_leader(launch), says_why_it_ends=True)
        _Rank(follower, rank=launch.rank, local_rank=launch.local_rank).follow()


def main(rank: int, descriptor: int) -> None:
    follower = Follower(Connection(descriptor), says_why_it_ends=False)
    _Rank(follower, rank=rank, local_rank=rank).follow()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
