"""Functions from a count of updates to a rate."""

import math
import numbers

import torch
from torch import Tensor

from fstep.core.hyper import Hyper, Schedule
from fstep.core.numerics import finest_float
from fstep.transforms.common import check_non_negative


def warmup_cosine(
    peak: float | Hyper,
    *,
    warmup_steps: int,
    total_steps: int,
    start: float | Hyper = 0.0,
    final: float | Hyper = 0.0,
) -> Schedule:
    """A line from `start` to `peak`, then half a cosine down to `final`, which it holds.

    The first update reads count 0. `total_steps` includes the warm-up.

    >>> schedule = warmup_cosine(1.0, warmup_steps=2, total_steps=4)
    >>> [round(float(schedule(count)), 2) for count in range(6)]
    [0.0, 0.5, 1.0, 0.5, 0.0, 0.0]
    """
    check_non_negative("warmup_cosine", peak=peak, start=start, final=final)
    are_numbers = isinstance(warmup_steps, numbers.Real) and isinstance(total_steps, numbers.Real)
    if not (are_numbers and 0 <= warmup_steps <= total_steps and total_steps > 0):
        raise ValueError(
            "warmup_cosine: total_steps must be positive and includes warmup_steps, which must "
            f"not be negative; got warmup_steps={warmup_steps!r}, total_steps={total_steps!r}."
        )

    def formula(count: Tensor | int, start: float, peak: float, final: float) -> Tensor:
        count = torch.as_tensor(count)
        n = count.to(finest_float(count.device))
        rising = start + (peak - start) * n / (warmup_steps or 1)
        progress = ((n - warmup_steps) / (total_steps - warmup_steps or 1)).clamp(0, 1)
        falling = final + (peak - final) * (1 + torch.cos(math.pi * progress)) / 2
        return torch.where(n < warmup_steps, rising, falling)

    return Schedule(formula, (start, peak, final))
