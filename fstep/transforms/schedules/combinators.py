"""Schedules made of other schedules, which may also be numbers, hypers or a user's functions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fstep.core import factory
from fstep.core.checks import check_range
from fstep.core.hyper import Number, Schedule, hypers_in, resolve
from fstep.core.numerics import scalar

from .curves import Level, as_float, between, check_counts, check_lengths, progress

Part = Callable[[Tensor], Tensor]


@factory
def warmup(schedule: Number, *, steps: float, start: Level = 0.0) -> Schedule:
    """A line from `start` to the first value of `schedule`, which then begins.

        start + (schedule(0) - start) * n / steps if n < steps else schedule(n - steps)

    Args:
        schedule: What follows the warm-up: a schedule, a number or a `hyper`.
        steps: The length of the warm-up.
        start: The value at count 0.

    Returns:
        The schedule, a function from a count to a 0-d tensor.

    Raises:
        ValueError: A value is negative, or a length is not a plain positive number.

    >>> import fstep
    >>> schedule = warmup(fstep.linear_schedule(1.0, total_steps=2), steps=2, start=0.2)
    >>> [round(float(schedule(count)), 2) for count in range(5)]
    [0.2, 0.6, 1.0, 0.5, 0.0]
    """
    check_lengths("warmup", may_be_zero=True, steps=steps)

    def formula(count: Tensor, start: Part, schedule: Part) -> Tensor:
        after = schedule(_since(steps, count))
        return between(start(count), after, progress(as_float(count), 0, steps))

    return _composed("warmup", formula, start=start, schedule=schedule)


@factory
def join_schedules(*schedules: Number, boundaries: Sequence[float]) -> Schedule:
    """One schedule after another, as `SequentialLR`. Each counts from 0 at its boundary.

        schedules[i + 1](n - boundaries[i]), for the last i with boundaries[i] <= n

    Args:
        *schedules: Schedules, numbers or hypers, in order.
        boundaries: The count at which each but the first begins.

    Returns:
        The schedule, a function from a count to a 0-d tensor.

    Raises:
        ValueError: The boundaries do not rise, or there is not one between each two schedules.

    >>> import fstep
    >>> schedule = join_schedules(0.1, fstep.linear_schedule(1.0, total_steps=2), boundaries=[2])
    >>> [round(float(schedule(count)), 2) for count in range(5)]
    [0.1, 0.1, 1.0, 0.5, 0.0]
    """
    parts = {f"argument {i + 1}": schedule for i, schedule in enumerate(schedules)}
    check_counts("join_schedules", "boundaries", boundaries)
    marks = tuple(boundaries)

    def formula(count: Tensor, first: Part, *rest: Part) -> Tensor:
        value = first(count)
        for mark, part in zip(marks, rest, strict=True):
            value = torch.where(as_float(count) >= mark, part(_since(mark, count)), value)
        return value

    joined = _composed("join_schedules", formula, **parts)
    if len(marks) != len(schedules) - 1:
        raise ValueError(
            f"join_schedules needs a boundary between each two schedules, but got {len(marks)} "
            f"for {len(schedules)}."
        )
    return joined


@factory
def in_epochs(schedule: Number, *, steps_per_epoch: float, staircase: bool = False) -> Schedule:
    """A schedule whose lengths are counted in epochs instead of updates.

        schedule(n / steps_per_epoch)

    Args:
        schedule: The schedule, with its lengths in epochs.
        steps_per_epoch: The number of updates in an epoch.
        staircase: Whether to round down to whole epochs, as calling a torch scheduler's `step()`
            after each does.

    Returns:
        The schedule, a function from a count to a 0-d tensor.

    Raises:
        ValueError: A value is negative, or a length is not a plain positive number.

    >>> import fstep
    >>> schedule = in_epochs(fstep.linear_schedule(1.0, total_steps=2), steps_per_epoch=2)
    >>> [round(float(schedule(count)), 2) for count in range(5)]
    [1.0, 0.75, 0.5, 0.25, 0.0]
    """
    check_lengths("in_epochs", steps_per_epoch=steps_per_epoch)

    def formula(count: Tensor, schedule: Part) -> Tensor:
        epochs = as_float(count) / steps_per_epoch
        return schedule(epochs.floor() if staircase else epochs)

    return _composed("in_epochs", formula, schedule=schedule)


def _since(mark: float, count: Tensor) -> Tensor:
    """The count from `mark` on. An integer tensor less a float would be only a float32."""
    return (count - int(mark) if mark == int(mark) else as_float(count) - mark).clamp_min(0)


def _composed(owner: str, formula: Callable[..., Tensor], **parts: Number) -> Schedule:
    """The schedule `formula(count, *parts)`, in which each part is a function of a count."""
    check_range(owner, math.isfinite, "finite", **parts)
    hypers = hypers_in(parts.values())

    def with_hypers(count: Tensor | float, *values: Any) -> Tensor:
        now = {hyper.name: value for hyper, value in zip(hypers, values, strict=True)}

        def bound(part: Number) -> Part:
            return lambda n: as_float(scalar(resolve(part, n, now), n.device))

        if not isinstance(count, Tensor):
            count = scalar(count, torch.device("cpu"))
        return formula(count, *map(bound, parts.values()))

    return Schedule(with_hypers, hypers)
