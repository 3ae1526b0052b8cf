"""A search for a step size that meets the strong Wolfe conditions, one trial at a time.

It is algorithms 3.5 and 3.6 of Nocedal and Wright's "Numerical Optimization", with the constants
and safeguards of `torch.optim.LBFGS`. Each branch is a selection, so no value is ever read.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

DECREASE, CURVATURE = 1e-4, 0.9
MOST_TRIALS = 25
RETREAT = 0.1  # What is left of a step whose loss was not finite, or whose call was refused.


class Bracket(NamedTuple):
    """A search so far. A point is a vector of a step size, its loss and its slope.

    Attributes:
        start: The point at size 0.
        low: The best point.
        high: Once the bracket `is_closed`, the point on the other side of a minimum.
        size: The step size to try next.
        is_creeping: Whether that is near an end of the bracket.
    """

    start: Tensor
    low: Tensor
    high: Tensor
    size: Tensor
    trials: Tensor
    is_closed: Tensor
    is_creeping: Tensor


def begin(loss: Tensor, slope: Tensor, size: Tensor) -> Bracket:
    start = torch.stack([torch.zeros_like(loss), loss, slope])
    trials, no = (torch.zeros_like(loss, dtype=dtype) for dtype in (torch.int64, torch.bool))
    return Bracket(start, start.clone(), start.clone(), size, trials, no, no.clone())


def next_size(bracket: Bracket, refusals: Tensor) -> Tensor:
    """A refused call leaves the search as it was, and must not be tried again as it was."""
    low = bracket.low[0]
    nearer = low + (bracket.size - low) * RETREAT ** refusals.to(low.dtype)
    return torch.where(refusals == 0, bracket.size, nearer)


def advance(
    old: Bracket, size: Tensor, loss: Tensor, slope: Tensor, least_width: Tensor
) -> tuple[Bracket, Tensor, Tensor]:
    """The search after a trial, whether that is its best point, and whether the search is over."""
    _, first_loss, first_slope = old.start.unbind()
    is_finite = loss.abs() + slope.abs() < math.inf
    tried = torch.stack([size, loss.where(is_finite, first_loss), slope.where(is_finite, 0)])
    is_best = is_finite & (loss <= first_loss + DECREASE * size * first_slope) & (loss < old.low[1])
    is_flat = slope.abs() <= -CURVATURE * first_slope
    has_passed = slope * torch.where(old.is_closed, old.high[0] - old.low[0], 1) >= 0

    low = tried.where(is_best, old.low)
    high = old.low.where(has_passed, old.high).where(is_best, tried)
    is_closed = old.is_closed | ~is_best | has_passed

    least = torch.where(is_closed, low[0].minimum(high[0]), size + 0.01 * (size - old.low[0]))
    most = torch.where(is_closed, low[0].maximum(high[0]), 10 * size)
    guess = _cubic_minimum(low, high.where(is_closed, old.low))
    guess = torch.where(guess.isnan(), (least + most) / 2, guess.maximum(least).minimum(most))

    # A guess near an end hardly narrows the bracket, so the second in a row is moved inward.
    margin, gap = 0.1 * (most - least), torch.minimum(most - guess, guess - least)
    is_near = is_closed & (gap < margin)
    is_moved = is_near & (old.is_creeping | (gap <= 0))
    guess = torch.where(is_moved, guess.maximum(least + margin).minimum(most - margin), guess)
    guess = guess.where(is_finite, low[0] + RETREAT * (size - low[0]))

    new = Bracket(old.start, low, high, guess, old.trials + 1, is_closed, is_near & ~is_moved)
    is_spent = (new.trials >= MOST_TRIALS) | (is_closed & (most - least < least_width))
    return new, is_best, (is_best & is_flat) | is_spent | ~(first_slope < 0)


def _cubic_minimum(a: Tensor, b: Tensor) -> Tensor:
    """Where the cubic through two points has its minimum, or NaN if it has none."""
    (size_a, loss_a, slope_a), (size_b, loss_b, slope_b) = a.unbind(), b.unbind()
    width = size_b - size_a
    d1 = slope_a + slope_b - 3 * (loss_b - loss_a) / width
    d2 = (d1 * d1 - slope_a * slope_b).sqrt() * width.sign()
    return size_b - width * (slope_b + d2 - d1) / (slope_b - slope_a + 2 * d2)
