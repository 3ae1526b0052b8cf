"""What a trace has done to Python objects, which its graph will not do again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fstep.compiler.capture.reachable import (
    Change,
    ReachableObjects,
    fakes_in,
    holds_fake,
    lookup,
)
from fstep.compiler.capture.reads import Reads


@dataclass(frozen=True)
class SideEffects:
    """The changes that a trace has made to objects from before it.

    Attributes:
        changes: Those to values that its code names. They have been kept.
        changed: The names of those values.
        stored: The names of the places where it left a tensor for others. That has been undone.
        holders: Every container or namespace that it has written into.
        is_stateful: Whether it has replaced a tensor that it read, as a running mean does.
    """

    changes: Sequence[Change]
    changed: Sequence[str]
    stored: Sequence[str]
    holders: Sequence[Any]
    is_stateful: bool

    def undo(self) -> None:
        for change in self.changes:
            change.undo()


def side_effects_of(
    reachable: ReachableObjects,
    reads: Reads,
    used: Sequence[Tensor],
    varies: Callable[[Tensor], bool],
) -> SideEffects:
    """Look for a trace's changes, and undo those to each container left with a fake tensor.

    Args:
        used: The closed-over tensors.
        varies: Whether a fake tensor depends on the arguments. One that does not is a cache.
    """
    changes, holders, is_stateful = [], [], False
    changed, stored = list[str](), list[str]()
    closed_over = set(map(id, used))
    for change in reachable.changes():
        holder, before, keys = change
        values = {key: lookup(holder, key) for key in keys}
        if any(map(holds_fake, values.values())):
            is_stateful |= any(id(before.get(key)) in closed_over for key in keys)
            for key, value in values.items():
                read, name = reads.places.get((id(holder), key)), reads.name_of(holder, key)
                if name and any(map(varies, fakes_in(value))):
                    is_stateful |= read is not None and read.was_none
                    if not (id(holder) in reads.consumed or (read and read.is_loaded)):
                        stored.append(name)
            change.undo()
            for key in keys:
                reads.forget(holder, key)
            holders.append(holder)
        # A change that no line of the code names may be another thread's.
        elif names := {key: name for key in keys if (name := reads.name_of(holder, key))}:
            changes.append(change._replace(keys=[*names]))
            changed += names.values()
            holders.append(holder)
    for read in list(reads.places.values()):  # A step undoes these in its model.
        if read.is_stored and not read.was_none:
            reads.forget(*read.link)
    return SideEffects(
        changes, [*dict.fromkeys(changed)], [*dict.fromkeys(stored)], holders, is_stateful
    )
