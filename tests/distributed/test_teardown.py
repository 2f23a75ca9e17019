"""The order in which a dropped engine lets go. Over NCCL, any other order hangs."""

import functools
import gc
import os
import weakref
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from specframe.config.settings import load_settings
from specframe.distributed import groups
from specframe.engine.build import LoadedTarget, Platform, build_engine
from specframe.engine.target import resolve_target
from specframe.executor.rank_runners import LeadingRunner
from specframe.executor.timing import DeviceEvent


def group_of_one():
    store = groups.serve_store(groups.LOOPBACK)
    address = groups.StoreAddress(groups.LOOPBACK, store.port)
    device = torch.device("cpu")
    return groups.join_group(address, name="one", rank=0, size=1, device=device, uses_nccl=False)


@pytest.fixture
def settings(tiny):
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 2}
    return load_settings(None, {"model": tiny, "device": "cpu", **sizes}).engine


def test_graphs_are_destroyed_before_their_group(settings):
    target = replace(resolve_target(settings), mapping=group_of_one())
    group = weakref.ref(target.mapping.group)
    had_their_group = []

    class Backend:
        def capture(self, function, *args):
            graph = np.zeros(1)
            weakref.finalize(graph, lambda: had_their_group.append(group() is not None))
            return graph.sum, function(*args)

    platform = Platform(graph_backend=lambda device: Backend())
    engine = build_engine(settings, [], loaded=LoadedTarget(target), platform=platform)
    _freed_last = engine.runner.graphs  # as it may be in a cycle, whose order the collector chooses
    del engine, target
    gc.collect()
    assert set(had_their_group) == {True}


def test_the_other_ranks_stay_until_the_device_is_idle(settings, monkeypatch):
    calls = mock.Mock()
    calls.leader.ended.done = lambda: False
    monkeypatch.setattr(DeviceEvent, "synchronize", calls.synchronize)
    make_runner = functools.partial(LeadingRunner, leader=calls.leader, engine_id=7)
    build_engine(settings, [], make_runner=make_runner)
    gc.collect()
    assert calls.mock_calls[-2:] == [mock.call.synchronize(), mock.call.leader.drop_engine(7)]


def test_joining_a_group_changes_only_the_interfaces_and_restores_them(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "eth7")
    before = dict(os.environ)
    with mock.patch("os.unsetenv", wraps=os.unsetenv) as unsetenv:
        group_of_one()
    assert {call.args[0] for call in unsetenv.call_args_list} <= {b"GLOO_SOCKET_IFNAME"}
    assert os.environ == before
