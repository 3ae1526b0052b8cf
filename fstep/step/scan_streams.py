"""The streams of random numbers that scans begin with, each other than its caller's."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fstep.core.contexts import set_variable
from fstep.step.rng import AROUND_STEPS

_PRIME = 2**31 - 1


@dataclass
class _Caller:
    """A function whose own draws are seeded, and the number of scans that it has begun."""

    step: Tensor | int
    stream: Tensor | int
    scans: Iterator[int] = field(default_factory=itertools.count)


_caller: ContextVar[_Caller | None] = ContextVar("caller", default=None)


def within(step: Tensor | int, stream: Tensor | int) -> AbstractContextManager[None]:
    """The context of a function that draws from this step and stream."""
    return set_variable(_caller, _Caller(step, stream))


def around(
    function: Callable[..., Any], *, is_compiled: bool = False
) -> AbstractContextManager[None]:
    """`within`, for a function that is swept or compiled. Steps and scans seed for themselves.

    A graph serves all callers, so it knows of none.
    """
    if _caller.get() is not None and not is_compiled:
        return nullcontext()
    is_users = not type(function).__module__.startswith("fstep.step.")
    return set_variable(_caller, _Caller(0, 0) if is_users else None)


def first_stream() -> Tensor | int:
    """That of a single compiled call, unless the caller draws from it."""
    if (caller := _caller.get()) is None:
        return AROUND_STEPS
    mixed = caller.stream % _PRIME * 1_000_003 + caller.step % _PRIME * 999_983 + next(caller.scans)
    return -(mixed % _PRIME + 1) * 2**31
