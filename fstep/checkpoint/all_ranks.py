"""Work that ranks do side by side, and that fails on all of them or on none."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from fstep.checkpoint.errors import CheckpointError, DamagedError, reason_of
from fstep.distributed.world import RankError, World


@dataclass
class Results:
    """The values of one block on all ranks. Set `local` inside it, and read `all` after it."""

    local: Any = None
    all: list[Any] = field(default_factory=list)


@contextmanager
def on_all_ranks(world: World, what: str) -> Iterator[Results]:
    """A context at whose end the ranks meet. An error inside it is raised on each of them.

    A `DamagedError` comes out on all or on none, so that all go on to the same older checkpoint.
    """
    shared, error = Results(), None
    if world.size == 1:
        yield shared
        shared.all = [shared.local]
        return
    try:
        yield shared
    except RankError:
        raise  # There is nobody left to tell.
    except Exception as caught:
        error = caught
    outcomes = world.exchange((shared.local, _fault(error, world.rank, what)), what)
    if error is not None and not isinstance(error, DamagedError):
        raise error
    if faults := [fault for _, fault in outcomes if fault is not None]:
        raise min(faults, key=lambda fault: isinstance(fault, DamagedError)) from error
    shared.all = [value for value, _ in outcomes]


def _fault(error: Exception | None, rank: int, what: str) -> CheckpointError | None:
    """What the others raise. The error itself might not pickle."""
    if error is None or isinstance(error, DamagedError):
        return error
    kind = type(error).__name__
    return CheckpointError(f"Rank {rank} had a {kind} during {what}: {reason_of(error)}")
