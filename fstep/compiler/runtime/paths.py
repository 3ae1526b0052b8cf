"""Calls that take another path through Python's branches than the graph that they try first."""

import logging
from collections.abc import Sequence
from typing import Any

from fstep.compiler import barrier
from fstep.compiler.capture.branches import MOST_PATHS, VARIES, Path
from fstep.compiler.errors import UNCHANGED, CheckFailed, NeedsValue, OtherPath
from fstep.compiler.ops import Kernels

# The path of each graph that a call has tried, and the position at which the call left it.
Misses = dict[Path, int | None]

logger = logging.getLogger("fstep")


def revocable(code: Kernels, mutated: Sequence[int]) -> Kernels:
    """A graph with branches that leaves no trace if it raises `OtherPath`.

    Args:
        mutated: The inputs that it writes into before its barrier, such as a closed-over counter.
    """

    def run(inputs: list[Any]) -> Any:
        saved = [(inputs[position], inputs[position].clone()) for position in mutated]
        barrier.progress.is_on_path = False
        try:
            return code(inputs)
        except Exception as error:
            for tensor, copy in () if barrier.progress.has_passed else saved:
                tensor.copy_(copy)
            if barrier.progress.is_on_path or isinstance(error, OtherPath):
                raise
            raise OtherPath(None) from error  # The branch may be there to prevent just that.

    return run


def admit(path: Path, misses: Misses, varying: set[str]) -> None:
    """Raise unless a call that has missed these paths is to get a graph for the one it takes.

    Lines that are to get no more graphs are added to `varying`.
    """
    if path in misses and misses[path] is None:  # It is the right graph, so the failure was real.
        raise CheckFailed(UNCHANGED)
    lines = [_line_left(missed, at, path) for missed, at in misses.items()]
    if path in misses or len(misses) >= MOST_PATHS:  # In the first case, rounding decides.
        varying.update(lines)
        logger.warning(_GIVEN_UP, lines[0])
        raise NeedsValue(VARIES, lines[0])
    logger.warning(_ANOTHER_GRAPH, lines[0])


def _line_left(missed: Path, position: int | None, taken: Path) -> str:
    differing = (old for old, new in zip(missed, taken, strict=False) if old != new)
    return next(differing, missed[position or 0])[0]


_ANOTHER_GRAPH = (
    "fstep.compile compiles again, since the branch at %s has gone another way. A resumed run may "
    "choose the other graph for a batch that is within rounding of the condition's limit."
)
_GIVEN_UP = (
    "The branch at %s keeps changing, and fstep.compile drops the graphs that it has made for it. "
    'A resumed run may therefore differ in rounding. Pass without="branches" to avoid that.'
)
