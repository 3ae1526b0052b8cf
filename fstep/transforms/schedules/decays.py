"""Schedules that go one way. In the equations, n is the number of updates so far, from 0."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fstep.core import factory
from fstep.core.checks import check_fraction
from fstep.core.hyper import Schedule

from .curves import Level, between, check_counts, check_lengths, curve, progress


@factory
def constant_schedule(value: Level) -> Schedule:
    """A schedule that has the same value at every count.

    Args:
        value: A number or a `hyper`.

    Returns:
        The schedule, a function from a count to a 0-d tensor.

    Raises:
        ValueError: A value is negative, or a length is not a plain positive number.

    >>> schedule = constant_schedule(0.5)
    >>> [round(float(schedule(count)), 2) for count in range(2)]
    [0.5, 0.5]
    """
    return curve("constant_schedule", lambda n, value: torch.zeros_like(n) + value, value=value)


@factory
def linear_schedule(start: Level, *, total_steps: float, final: Level = 0.0) -> Schedule:
    """A line from `start` to `final`, up or down, and then `final` for good.

        start + (final - start) * min(1, n / total_steps)

    Args:
        start: The value at count 0.
        total_steps: The count at which it ends.
        final: The value at the end, which it then holds.

    Returns:
        The schedule, a function from a count to a 0-d tensor.

    Raises:
        ValueError: A value is negative, or a length is not a plain positive number.

    >>> schedule = linear_schedule(1.0, total_steps=2, final=0.5)
    >>> [round(float(schedule(count)), 2) for count in range(4)]
    [1.0, 0.75, 0.5, 0.5]
    """
    check_lengths("linear_schedule", total_steps=total_steps)

    def formula(n: Tensor, start: float, final: float) -> Tensor:
        return between(start, final, progress(n, 0, total_steps))

    return curve("linear_schedule", formula, start=start, final=final)


@factory
def cosine_decay(start: Level, *, total_steps: float, final: Level = 0.0) -> Schedule:
    """Half a cosine from `start` to `final`, which it holds where `CosineAnnealingLR` rises again.

        final + (start - final) * (1 + cos(pi * min(1, n / total_steps))) / 2

    Args:
        start: The value at count 0.
        total_steps: The count at which it ends.
        final: The value at the end, which it then holds.

    Returns:
        The schedule, a function from a count to a 0-d tensor.

    Raises:
        ValueError: A value is negative, or a length is not a plain positive number.

    >>> schedule = cosine_decay(1.0, total_steps=3)
    >>> [round(float(schedule(count)), 2) for count in range(5)]
    [1.0, 0.75, 0.25, 0.0, 0.0]
    """
    check_lengths("cosine_decay", total_steps=total_steps)

    def formula(n: Tensor, start: float, final: float) -> Tensor:
        return between(start, final, progress(n, 0, total_steps), "cosine")

    return curve("cosine_decay", formula, start=start, final=final)


@factory
def polynomial_decay(
    start: Level, *, total_steps: float, power: Level, final: Level = 0.0
) -> Schedule:
    """A fall along a power of the remaining time, as `PolynomialLR`, to a `final` value.

        final + (start - final) * (1 - min(1, n / total_steps))**power

    Args:
        start: The value at count 0.
        total_steps: The count at which it ends.
        power: The exponent. With 1 it is a line.
        final: The value at the end, which it then holds.

    Returns:
        The schedule, a function from a count to a 0-d tensor.

    Raises:
        ValueError: A value is negative, or a length is not a plain positive number.

    >>> schedule = polynomial_decay(1.0, total_steps=2, power=2)
    >>> [round(float(schedule(count)), 2) for count in range(4)]
    [1.0, 0.25, 0.0, 0.0]
    """
    check_lengths("polynomial_decay", total_steps=total_steps)

    def formula(n: Tensor, start: float, final: float, power: float) -> Tensor:
        return final + (start - final) * (1 - progress(n, 0, total_steps)) ** power

    return curve("polynomial_decay", formula, start=start, final=final, power=power)


@factory
def step_decay(
    start: Level,
    *,
    gamma: Level = 0.1,
    every: float | None = None,
    milestones: Sequence[float] | None = None,
) -> Schedule:
    """A drop by `gamma` every so many updates, as `StepLR`, or at `milestones`, as `MultiStepLR`.

        start * gamma**(the number of drops up to and including n)

    Args:
        start: The value at count 0.
        gamma: The factor of each drop.
        every: The number of updates between two drops.
        milestones: The counts at which it drops, in place of `every`.

    Returns:
        The schedule, a function from a count to a 0-d tensor.

    Raises:
        ValueError: A value is negative, or a length is not a plain positive number.
        TypeError: Both or neither of `every` and `milestones` are given.

    >>> schedule = step_decay(1.0, gamma=0.5, milestones=[1, 3])
    >>> [round(float(schedule(count)), 2) for count in range(5)]
    [1.0, 0.5, 0.5, 0.25, 0.25]
    """
    if (every is None) == (milestones is None):
        raise TypeError("step_decay takes either every=... or milestones=[...].")
    if milestones is None:
        check_lengths("step_decay", every=every)
    else:
        check_counts("step_decay", "milestones", milestones)
    marks = tuple(milestones or ())

    def formula(n: Tensor, start: float, gamma: float) -> Tensor:
        if every:
            return start * gamma ** (n / every).floor()
        return start * gamma ** sum((n >= mark for mark in marks), torch.zeros_like(n))

    return curve("step_decay", formula, start=start, gamma=gamma)


@factory
def exponential_decay(
    start: Level, *, gamma: Level, every: float = 1, final: Level = 0.0
) -> Schedule:
    """A smooth fall by `gamma` in `every` updates, as `ExponentialLR`, that stops at `final`.

        max(final, start * gamma**(n / every))

    Args:
        start: The value at count 0.
        gamma: The factor by which it falls, from 0 to 1.
        every: The number of updates that such a fall takes.
        final: The floor.

    Returns:
        The schedule, a function from a count to a 0-d tensor.

    Raises:
        ValueError: A value is negative, or a length is not a plain positive number.

    >>> schedule = exponential_decay(1.0, gamma=0.5, final=0.2)
    >>> [round(float(schedule(count)), 2) for count in range(5)]
    [1.0, 0.5, 0.25, 0.2, 0.2]
    """
    check_lengths("exponential_decay", every=every)
    check_fraction("exponential_decay", gamma=gamma)

    def formula(n: Tensor, start: float, gamma: float, final: float) -> Tensor:
        return (start * gamma ** (n / every)).clamp_min(final)

    return curve("exponential_decay", formula, start=start, gamma=gamma, final=final)


@factory
def inverse_sqrt_decay(start: Level, *, timescale: float, final: Level = 0.0) -> Schedule:
    """A fall with the root of the count, that stops at `final`.

        max(final, start / sqrt(1 + n / timescale))

    The Transformer's schedule is `warmup(inverse_sqrt_decay(peak, timescale=w), steps=w)`.

    Args:
        start: The value at count 0.
        timescale: The count at which it has fallen by the root of 2.
        final: The floor.

    Returns:
        The schedule, a function from a count to a 0-d tensor.

    Raises:
        ValueError: A value is negative, or a length is not a plain positive number.

    >>> schedule = inverse_sqrt_decay(1.0, timescale=1)
    >>> [round(float(schedule(count)), 2) for count in range(4)]
    [1.0, 0.71, 0.58, 0.5]
    """
    check_lengths("inverse_sqrt_decay", timescale=timescale)

    def formula(n: Tensor, start: float, final: float) -> Tensor:
        return (start * (1 + n / timescale).rsqrt()).clamp_min(final)

    return curve("inverse_sqrt_decay", formula, start=start, final=final)
