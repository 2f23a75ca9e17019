"""Process groups that stand apart from torch.distributed's default one, which is the program's."""

import contextlib
import os
import socket
import threading
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from specframe.core.mapping import Mapping

LOOPBACK = "127.0.0.1"
_RENDEZVOUS_TIMEOUT = timedelta(minutes=1)  # every rank has just said that it is ready
# A last resort, for a rank that is frozen. It must outlast the slowest rank's loading of weights.
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
# Only these choose the interface, and they are read as the connections are made.
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_ENVIRONMENT_LOCK = threading.Lock()  # or one thread could restore them while another connects


class StoreAddress(NamedTuple):
    host: str
    port: int


def serve_store(host: str) -> dist.TCPStore:
    """On a socket of ours, since a `TCPStore` of its own accord listens on every interface."""
    listener = socket.create_server((host, 0))
    return dist.TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        timeout=_RENDEZVOUS_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def join_group(
    address: StoreAddress, *, name: str, rank: int, size: int, device: torch.device, uses_nccl: bool
) -> Mapping:
    """It returns once all ranks have joined. Groups on one store need different names."""
    store = dist.PrefixStore(name, dist.TCPStore(*address, timeout=_RENDEZVOUS_TIMEOUT))
    with _on_loopback() if address.host == LOOPBACK else contextlib.nullcontext():
        group = _new_group(store, rank=rank, size=size, device=device, uses_nccl=uses_nccl)
        dist.all_reduce(torch.zeros(1, device=device), group=group)  # NCCL connects on first use
    mapping = Mapping(rank=rank, size=size, group=group)
    if uses_nccl:  # or torch warns of a leak. `shutdown` would wait for ranks that may have ended
        weakref.finalize(mapping, group.abort)
    return mapping


@contextlib.contextmanager
def _on_loopback() -> Iterator[None]:
    """It touches no other variable, since NCCL's threads and the program's may be reading them."""
    with _ENVIRONMENT_LOCK:
        earlier = {name: os.environ.get(name) for name in _INTERFACE_VARIABLES}
        os.environ.update(dict.fromkeys(earlier, "lo"))
        try:
            yield
        finally:
            for name, value in earlier.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value


def _new_group(
    store: dist.Store, *, rank: int, size: int, device: torch.device, uses_nccl: bool
) -> dist.ProcessGroup:
    """What `init_process_group` does, without its global state."""
    backend: Any
    if uses_nccl:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = _COLLECTIVE_TIMEOUT
        backend = dist.ProcessGroupNCCL(store, rank, size, options)
        kind = dist.ProcessGroup.BackendType.NCCL
    else:
        backend = dist.ProcessGroupGloo(store, rank, size, _COLLECTIVE_TIMEOUT)
        kind = dist.ProcessGroup.BackendType.GLOO
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, backend)
    return group
