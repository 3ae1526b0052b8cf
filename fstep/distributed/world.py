"""The processes of a run, and how they exchange Python values."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist

from fstep.core.contexts import set_variable
from fstep.core.internals import process_group, time_limit, uses_nccl
from fstep.distributed import watchdog

Value = TypeVar("Value")


class RankError(RuntimeError):
    """Another rank has died, has stopped answering, or is doing something else than this one."""


@contextmanager
def among_ranks(what: str) -> Iterator[None]:
    """A context for a collective, which turns its failure into a `RankError`."""
    if watchdog.has_aborted():
        raise _lost("an earlier step")
    try:
        yield
    except RuntimeError as error:
        raise _lost(what) from error


def _lost(what: str) -> RankError:
    return RankError(
        f"Rank {dist.get_rank()} lost the others during {what}. One of them has died, or did "
        "not get there within the process group's timeout: look for an error in its output."
    )


def _side_timeout() -> timedelta:
    """NCCL's timeout is meant for a step. Over gloo, ranks wait for each other's disks and data."""
    limit = time_limit(dist.group.WORLD)
    return max(limit, dist.default_pg_timeout) if uses_nccl(dist.group.WORLD) else limit


class World:
    """All the ranks of the default process group, or this process alone.

    Its methods are collective: every rank calls them, in the same order. They go over gloo, and
    so never wait for an accelerator. Each `World` has a connection of its own, for one thread.
    """

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self._group_name: str | None = None

    @property
    def group(self) -> Any:
        """The process group, which is made on first use."""
        if self._group_name is None:
            with among_ranks("their first exchange"):
                group: Any = dist.new_group(backend="gloo", timeout=_side_timeout())
            self._group_name = group.group_name
        return process_group(self._group_name)

    def another(self) -> "World":
        """The same ranks with a new connection, for another thread."""
        other = World(self.rank, self.size)
        if self.size > 1:
            _ = other.group
        return other

    def exchange(self, value: Value, what: str) -> list[Value]:
        """Each rank's `value`, pickled, in the order of ranks. `what` names the occasion."""
        if self.size == 1:
            return [value]
        group = self.group
        received: list[Any] = [None] * self.size
        with among_ranks(what):
            dist.all_gather_object(received, (what, value), group)
        for rank, (occasion, _) in enumerate(received):
            if occasion != what:
                raise RankError(
                    f"Rank {self.rank} is at {what}, and rank {rank} at {occasion}. Every rank "
                    "must make these calls, in the same order."
                )
        return [sent for _, sent in received]


_SOLO = World()
_is_alone = ContextVar("is_alone", default=False)
_worlds: WeakKeyDictionary[Any, World] = WeakKeyDictionary()


def world() -> World:
    """The ranks that work together here: all, once there is a process group, unless `alone`."""
    return initialized_world() or _SOLO


def initialized_world() -> World | None:
    """`world()`, or `None` if that may yet change. Scripts often make loaders before the group."""
    if _is_alone.get():
        return _SOLO
    if not (dist.is_available() and dist.is_initialized()):
        return None
    default: Any = dist.group.WORLD
    if (known := _worlds.get(default)) is None:
        known = _worlds[default] = World(dist.get_rank(), dist.get_world_size())
    return known


@contextmanager
def alone() -> Iterator[None]:
    """Ignore the other ranks inside a `with` block.

    Checkpointers, samplers, loggers and loops that are made inside work as in one process. Use it
    for what one rank does by itself, or where each rank trains its own model.
    """
    with set_variable(_is_alone, True):
        yield
