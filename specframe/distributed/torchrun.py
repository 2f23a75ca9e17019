"""Joining the ranks that `torchrun` has started."""

import ipaddress
import json
import os
import secrets
import socket
from multiprocessing.connection import Client, Connection, Listener
from typing import NamedTuple

import torch.distributed as dist

from specframe.distributed.groups import LOOPBACK
from specframe.errors import SpecframeError

_TCP_OPTIONS = {
    socket.TCP_NODELAY: 1,  # a step is several small messages, which would be held back for 40 ms
    # A machine that loses its power or its network closes no connection, so probe for it.
    socket.TCP_KEEPIDLE: 5,
    socket.TCP_KEEPINTVL: 5,
    socket.TCP_USER_TIMEOUT: 30_000,
}


class Launch(NamedTuple):
    rank: int
    local_rank: int
    num_local_ranks: int  # on this machine


def find_launch(size: int) -> Launch | None:
    """This process's place, if it is to be one of `size` ranks that `torchrun` has started."""
    if size == 1 or not dist.is_torchelastic_launched():
        return None
    world_size = int(os.environ["WORLD_SIZE"])
    if world_size != size:
        raise SpecframeError(
            f"tensor_parallel_size is {size}, and torchrun's world size is {world_size}"
        )
    return Launch(*(int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))


def accept_followers(launch: Launch, size: int) -> tuple[str, list[Connection]]:
    """Rank 0's address, and its links to the other ranks in their order."""
    host = socket.gethostbyname(os.environ["MASTER_ADDR"])
    if launch.num_local_ranks == size or ipaddress.ip_address(host).is_loopback:
        host = LOOPBACK
    key = secrets.token_hex()
    store = _torchrun_store()
    links: dict[int, Connection] = {}
    with Listener((host, 0), backlog=size, authkey=key.encode()) as listener:
        store.set("address", json.dumps([*listener.address, key]))
        while len(links) < size - 1:
            link = _tuned(listener.accept())
            links[link.recv()] = link
    return host, [links[rank] for rank in sorted(links)]


def connect_to_leader(launch: Launch) -> Connection:
    host, port, key = json.loads(_torchrun_store().get("address"))
    link = _tuned(Client((host, port), authkey=key.encode()))
    link.send(launch.rank)
    return link


def _torchrun_store() -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://"))
    return dist.PrefixStore(f"specframe/{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)


def _tuned(link: Connection) -> Connection:
    with socket.socket(fileno=os.dup(link.fileno())) as duplicate:
        duplicate.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _TCP_OPTIONS.items():
            duplicate.setsockopt(socket.IPPROTO_TCP, option, value)
    return link
