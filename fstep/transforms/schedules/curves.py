"""What schedules are built from."""

import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from fstep.core.checks import check_non_negative
from fstep.core.hyper import Hyper, Schedule
from fstep.core.numerics import finest_float

SHAPES = ("linear", "cosine", "sqrt")
Level = float | Hyper
Shape = Literal["linear", "cosine", "sqrt"]

# How much of the way is left, at a progress from 0 to 1.
_LEFT: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: 1 - x,
    "cosine": lambda x: (1 + torch.cos(math.pi * x)) / 2,
    "sqrt": lambda x: 1 - x.sqrt(),
}


def curve(owner: str, formula: Callable[..., Tensor], **levels: Level) -> Schedule:
    """The schedule `formula(n, *levels)`, where n is the count as a float."""
    for name, level in levels.items():
        if callable(level):
            raise TypeError(
                f"{owner}: {name} must be a number or a fstep.hyper. Schedules are combined with "
                "fstep.warmup and fstep.join_schedules."
            )
    check_non_negative(owner, **levels)
    return Schedule(lambda count, *now: formula(as_float(count), *now), tuple(levels.values()))


def as_float(count: Tensor | float) -> Tensor:
    if not isinstance(count, Tensor):
        return torch.tensor(count, dtype=torch.float64)
    return count.to(finest_float(count.device))


def progress(n: Tensor, begin: float, end: float) -> Tensor:
    """0 until `begin`, 1 from `end` on, and a line between them."""
    if begin >= end:
        return (n >= end).to(n.dtype)
    return ((n - begin) / (end - begin)).clamp(0, 1)


def between(start: Any, final: Any, x: Tensor, shape: Shape = "linear") -> Tensor:
    """The value at the progress `x` on the way from `start` to `final`. Both ends are exact."""
    left = _LEFT[shape](x)
    return start * left + final * (1 - left)


def check_lengths(owner: str, *, may_be_zero: bool = False, **lengths: Any) -> None:
    """Lengths are plain numbers. They need not be whole, since they may count epochs."""
    for name, value in lengths.items():
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not (is_number and 0 <= value < math.inf and (value or may_be_zero)):
            rule = "0 or more" if may_be_zero else "above 0"
            raise ValueError(f"{owner}: {name} must be a plain number, {rule}, not {value!r}.")


def check_counts(owner: str, name: str, counts: Sequence[float]) -> None:
    """Refuse what is not a list of rising counts."""
    if not isinstance(counts, list | tuple | range):
        raise TypeError(f"{owner}: {name} must be a list of counts, not {counts!r}.")
    check_lengths(owner, may_be_zero=True, **{f"{name}[{i}]": n for i, n in enumerate(counts)})
    if any(a > b for a, b in itertools.pairwise(counts)):
        raise ValueError(f"{owner}: {name} count from the start, so must rise: {counts!r}.")
