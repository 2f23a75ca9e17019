"""Getting a `Leader`: with followers that this process starts, or with those of `torchrun`."""

import atexit
import functools
import multiprocessing
import os
import subprocess
import sys

import torch

from specframe.distributed.groups import LOOPBACK
from specframe.distributed.leader import Leader
from specframe.distributed.torchrun import Launch, accept_followers, find_launch


def lead(size: int, device: torch.device, *, follower_module: str) -> Leader:
    """`follower_module` is run with its rank and the file descriptor of its link."""
    if launch := find_launch(size):
        return _lead_torchrun(launch, size)
    if device.type == "cpu":  # spinning threads that share a core slow each other many times over
        cores = max(len(os.sched_getaffinity(0)) // size, 1)
        torch.set_num_threads(min(torch.get_num_threads(), cores))
    environment = os.environ | {
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    links = []
    processes = []
    for rank in range(1, size):
        link, far_end = multiprocessing.Pipe()
        with far_end:
            # Not `multiprocessing`'s spawn, which would run the program's own script again.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", follower_module, str(rank), str(far_end.fileno())],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=[far_end.fileno()],
                start_new_session=True,  # Ctrl-C is for rank 0 alone
            )
        links.append(link)
        processes.append(process)
    return Leader(LOOPBACK, links, processes)


@functools.cache
def _lead_torchrun(launch: Launch, size: int) -> Leader:
    """These followers cannot be started again, so they serve every engine until rank 0 exits."""
    leader = Leader(*accept_followers(launch, size), processes=[])
    atexit.register(leader.end)
    return leader
