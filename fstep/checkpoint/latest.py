"""Finding the newest checkpoint that every rank can read."""

import operator
import warnings
from collections.abc import Callable
from typing import TypeVar

from fstep.checkpoint.all_ranks import on_all_ranks
from fstep.checkpoint.directory import Directory, Entry
from fstep.checkpoint.errors import CheckpointError, DamagedError, unshared
from fstep.core import listing
from fstep.distributed.world import RankError, World

Result = TypeVar("Result")


def agreed_entries(directory: Directory, world: World, step: int | None = None) -> list[Entry]:
    """The checkpoints that rank 0 finds. Another process may be saving here meanwhile."""
    with on_all_ranks(world, "the search for a checkpoint") as search:
        step = None if step is None else operator.index(step)
        search.local = step, directory.entries(step)
    steps, found = zip(*search.all, strict=True)
    if len(set(steps)) > 1:
        raise RankError(f"The ranks ask for different checkpoints: steps {list(steps)}.")
    if any(found) and not all(found):
        raise unshared(directory.path)
    return [entry._replace(path=directory.path / entry.path.name) for entry in found[0]]


def newest(
    directory: Directory,
    world: World,
    step: int | None,
    read: Callable[[Entry], Result],
    stacklevel: int,
) -> tuple[Entry, Result]:
    """The newest checkpoint, of `step` or of all, that `read` finds no damage in."""
    entries, faults = agreed_entries(directory, world, step), []
    for entry in entries:
        try:
            result = read(entry)
        except DamagedError as fault:
            if entry not in agreed_entries(directory, world, step):
                # Its run, in another process, has moved on.
                return newest(directory, world, step, read, stacklevel + 1)
            faults.append(str(fault))
            continue
        for text in faults:
            warnings.warn(f"{text} Skipping it for {entry.path.name}.", stacklevel=stacklevel)
        return entry, result
    which = "" if step is None else f" of step {operator.index(step)}"
    if not entries:
        others = sorted({entry.step for entry in directory.entries()})
        raise FileNotFoundError(
            f"There is no checkpoint{which} in {directory.path}. The steps there: "
            f"{listing(map(str, others), 20)}."
        )
    raise CheckpointError(
        f"No checkpoint{which} in {directory.path} is sound.\n  " + "\n  ".join(faults) + "\n"
        "Nothing was deleted. Bring back a copy, or move them away to start over."
    )
