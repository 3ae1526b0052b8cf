"""Whether the host has room for a check. A GPU that has none raises, but a host kills."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def free_host_memory() -> int:
    """The bytes that this process can take, if each rank on the host takes as many."""
    free = psutil.virtual_memory().available
    try:  # A container's limit. Its cached files can be dropped, so they count as free.
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        limit = int((_CGROUP / "memory.max").read_text())
        free = min(free, limit - int(used["anon"]) - int(used["shmem"]))
    except (OSError, ValueError, KeyError):
        pass
    return min(free // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), *_below_limits())


def _below_limits() -> Iterator[int]:
    """The room below each limit that `ulimit` may have set on this process."""
    yield sys.maxsize
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for kind, size in [(psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)]:
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - size
