"""The metrics that go with a checkpoint, as plain floats."""

import math
from collections.abc import Mapping
from typing import Any

from fstep.core import Mean, Output, describe
from fstep.core.members import by_member, member_name


def read_scores(metrics: Mapping[str, Any] | None, members: int | None) -> dict[str, float]:
    """The metrics as floats. An `Output` among them is passed over.

    In a sweep of so many `members`, each one's number goes under a name of its own.
    """
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise TypeError(f'metrics must be a dict such as {{"loss": 0.3}}, not {describe(metrics)}.')
    scores: dict[str, float] = {}
    for name, value in metrics.items():
        if members and (row := by_member(value, members)):
            scores |= {member_name(name, i): float(x) for i, x in enumerate(row) if x is not None}
        elif not isinstance(value, Output):
            scores[name] = _score(name, value)
    return scores


def _score(name: str, value: Any) -> float:
    if isinstance(value, Mean) and value.count == 0:
        return math.nan  # It reads as 0, which would be the best loss ever.
    try:
        return float(value.item()) if hasattr(value, "item") else value.__float__()
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"metrics[{name!r}] is {describe(value)}, and not one number. Other data goes in "
            "save(..., extra=...)."
        ) from error
