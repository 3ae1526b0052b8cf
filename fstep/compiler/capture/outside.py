"""What a line of code takes from outside Python's objects: the environment, the clock, a file."""

import datetime
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from fstep.compiler.capture.bytecode import Line
from fstep.compiler.capture.reachable import ReachableObjects
from fstep.compiler.errors import Untraceable

_CLOCKS = (time, time.time, time.perf_counter, time.monotonic, datetime, datetime.datetime)


def environment_read_by(line: Line, values: Sequence[Any]) -> dict[str, Callable[[], Any]]:
    """A function for each environment variable that the line may read, by its name."""
    if line.names.isdisjoint({"environ", "getenv"}):
        return {}
    names = line.strings | {value for value in values if type(value) is str}
    return {f"os.environ[{name!r}]": partial(os.environ.get, name) for name in names}


def unwatched_source_of(line: Line, values: Sequence[Any]) -> str | None:
    """What the line reads that no guard can look at again, if anything."""
    if "sleep" not in line.names and any(value is clock for value in values for clock in _CLOCKS):
        return "the clock"
    return "a file" if line.names - line.strings & {"open", "read_text"} else None


def refuse_iterators(line: Line, values: Sequence[Any], reachable: ReachableObjects) -> None:
    """Raise before the line takes an item that would be the only one that a graph ever gets."""
    for value in values if "next" in line.names else ():
        if issubclass(type(value), Iterator) and reachable.reaches(value):
            raise Untraceable("the loss advances an iterator", "Pass its items in with the batch.")
