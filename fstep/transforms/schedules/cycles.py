"""Schedules that rise and fall. In the equations, n is the number of updates so far, from 0."""

import math

import torch
from torch import Tensor

from fstep.core import factory
from fstep.core.checks import check_fraction, check_range, check_whole, require_choice
from fstep.core.hyper import Schedule

from .curves import SHAPES, Level, Shape, between, check_lengths, curve, progress


@factory
def warmup_cosine(
    peak: Level, *, warmup_steps: float, total_steps: float, start: Level = 0.0, final: Level = 0.0
) -> Schedule:
    """A line from `start` to `peak`, then half a cosine down to `final`, which it holds.

    The first update reads count 0. `total_steps` includes the warm-up.

    Args:
        peak: The highest value.
        warmup_steps: The length of the rise.
        total_steps: The count at which it ends.
        start: The value at count 0.
        final: The value at the end, which it then holds.

    Returns:
        The schedule, a function from a count to a 0-d tensor.

    Raises:
        ValueError: A value is negative, or a length is not a plain positive number.

    >>> schedule = warmup_cosine(1.0, warmup_steps=2, total_steps=4)
    >>> [round(float(schedule(count)), 2) for count in range(6)]
    [0.0, 0.5, 1.0, 0.5, 0.0, 0.0]
    """
    _check_phases("warmup_cosine", total_steps, warmup_steps=warmup_steps)
    end = total_steps if total_steps > warmup_steps else total_steps + 1

    def formula(n: Tensor, start: float, peak: float, final: float) -> Tensor:
        rising = between(start, peak, progress(n, 0, warmup_steps))
        return between(rising, final, progress(n, warmup_steps, end), "cosine")

    return curve("warmup_cosine", formula, start=start, peak=peak, final=final)


@factory
def warmup_stable_decay(
    peak: Level,
    *,
    warmup_steps: float,
    decay_steps: float,
    total_steps: float,
    start: Level = 0.0,
    final: Level = 0.0,
    shape: Shape = "linear",
) -> Schedule:
    """A line from `start` to `peak`, a plateau, and a fall to `final` in the last `decay_steps`.

    With x going from 0 to 1 in the fall, it is `final + (peak - final) * left`, where `left` is
    `1 - x`, `(1 + cos(pi * x)) / 2` or `1 - sqrt(x)`, by `shape`. Then it holds `final`.

    Args:
        peak: The highest value.
        warmup_steps: The length of the rise.
        decay_steps: The length of the fall.
        total_steps: The count at which it ends.
        start: The value at count 0.
        final: The value at the end, which it then holds.
        shape: The curve between two values: "linear", "cosine" or "sqrt".

    Returns:
        The schedule, a function from a count to a 0-d tensor.

    Raises:
        ValueError: A value is negative, or a length is not a plain positive number.

    >>> schedule = warmup_stable_decay(1.0, warmup_steps=1, decay_steps=2, total_steps=5)
    >>> [round(float(schedule(count)), 2) for count in range(7)]
    [0.0, 1.0, 1.0, 1.0, 0.5, 0.0, 0.0]
    """
    owner = "warmup_stable_decay"
    _check_phases(owner, total_steps, warmup_steps=warmup_steps, decay_steps=decay_steps)
    require_choice(f"{owner}: shape", shape, SHAPES)

    def formula(n: Tensor, start: float, peak: float, final: float) -> Tensor:
        rising = between(start, peak, progress(n, 0, warmup_steps))
        return between(rising, final, progress(n, total_steps - decay_steps, total_steps), shape)

    return curve(owner, formula, start=start, peak=peak, final=final)


@factory
def one_cycle(
    peak: Level,
    *,
    total_steps: float,
    warmup_fraction: float = 0.3,
    start: Level | None = None,
    final: Level | None = None,
    shape: Shape = "cosine",
) -> Schedule:
    """A rise from `start` to `peak` and a fall to `final`, as the two phases of `OneCycleLR`.

    As there, it is at `peak` for n = warmup_fraction * total_steps - 1 and at `final` from
    n = total_steps - 1, `start` is by default `peak / 25`, and `final` is `start / 1e4`. That
    scheduler's momentum is `one_cycle(0.85, start=0.95, final=0.95, total_steps=...)`.

    Args:
        peak: The highest value.
        total_steps: The count at which it ends.
        warmup_fraction: The share of `total_steps` that the rise takes.
        start: The value at count 0.
        final: The value at the end, which it then holds.
        shape: The curve between two values: "linear", "cosine" or "sqrt".

    Returns:
        The schedule, a function from a count to a 0-d tensor.

    Raises:
        ValueError: A value is negative, or a length is not a plain positive number.

    >>> schedule = one_cycle(1.0, total_steps=6, warmup_fraction=0.5)
    >>> [round(float(schedule(count)), 2) for count in range(7)]
    [0.04, 0.52, 1.0, 0.75, 0.25, 0.0, 0.0]
    """
    check_lengths("one_cycle", total_steps=total_steps, warmup_fraction=warmup_fraction)
    check_fraction("one_cycle", warmup_fraction=warmup_fraction)
    require_choice("one_cycle: shape", shape, SHAPES)
    top = warmup_fraction * total_steps - 1

    def formula(n: Tensor, peak: float, first: float, last: float) -> Tensor:
        first = peak / 25 if start is None else first
        last = first / 1e4 if final is None else last
        rising = between(first, peak, progress(n, 0, top), shape)
        falling = between(peak, last, progress(n, top, total_steps - 1), shape)
        return torch.where(n <= top, rising, falling)

    return curve("one_cycle", formula, peak=peak, start=start or 0.0, final=final or 0.0)


@factory
def cosine_restarts(
    peak: Level,
    *,
    period: float,
    growth: float = 1,
    gamma: Level = 1.0,
    final: Level = 0.0,
    cycles: int | None = None,
) -> Schedule:
    """Half a cosine from `peak` to `final`, again and again, as `CosineAnnealingWarmRestarts`.

    Cycle i, from 0, takes `period * growth**i` updates. With x going from 0 to 1 in it:

        final + (peak - final) * gamma**i * (1 + cos(pi * x)) / 2

    After `cycles` of them, it holds `final`.

    Args:
        peak: The highest value.
        period: The length of the first cycle.
        growth: The factor by which each cycle is longer than the last.
        gamma: The factor by which each cycle is lower than the last.
        final: The value at the end of each cycle.
        cycles: The number of cycles, or `None` for no end.

    Returns:
        The schedule, a function from a count to a 0-d tensor.

    Raises:
        ValueError: A value is negative, or a length is not a plain positive number.

    >>> schedule = cosine_restarts(1.0, period=2, growth=2, cycles=2)
    >>> [round(float(schedule(count)), 2) for count in range(8)]
    [1.0, 0.5, 1.0, 0.85, 0.5, 0.15, 0.0, 0.0]
    """
    check_lengths("cosine_restarts", period=period, growth=growth)
    check_range("cosine_restarts", lambda value: value >= 1, "1 or more", growth=growth)
    if cycles is not None:
        check_whole("cosine_restarts", 1, cycles=cycles)

    def formula(n: Tensor, peak: float, final: float, gamma: float) -> Tensor:
        periods = n / period
        i = periods if growth == 1 else (periods * (growth - 1)).log1p() / math.log(growth)
        i = (i + 1e-12).floor()  # Rounding must not put a restart one update late.
        i = i if cycles is None else i.clamp_max(cycles - 1)
        begin = i if growth == 1 else (growth**i - 1) / (growth - 1)
        x = ((periods - begin) / growth**i).clamp(0, 1)
        return between(final + (peak - final) * gamma**i, final, x, "cosine")

    return curve("cosine_restarts", formula, peak=peak, final=final, gamma=gamma)


def _check_phases(owner: str, total_steps: float, **phases: float) -> None:
    check_lengths(owner, total_steps=total_steps)
    check_lengths(owner, may_be_zero=True, **phases)
    if sum(phases.values()) > total_steps:
        raise ValueError(
            f"{owner}: total_steps includes {' and '.join(phases)}, so it must be at least "
            f"{sum(phases.values())}, but is {total_steps}."
        )
