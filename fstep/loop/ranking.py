"""A table of a sweep's members, best first."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from fstep.core import TrainState, listing
from fstep.core.checks import require_choice
from fstep.core.members import by_member


class Ranking(str):
    """The text of a table with a line for each member of a sweep. `rank_members` makes one.

    Attributes:
        order: The members' positions, best first.
    """

    order: list[int]

    def __repr__(self) -> str:
        return str(self)


def rank_members(
    states: TrainState,
    scores: Mapping[str, Any],
    *,
    by: str = "loss",
    mode: Literal["min", "max"] = "min",
) -> Ranking:
    """Rank a sweep's members by a score. Those whose score is not finite come last.

    The table also has the other scores, and the seeds, steps and hypers in which members differ.

    Args:
        states: The stacked state.
        scores: Values with an entry for each member, as from `evaluate` or a call of the sweep.
        by: The name of the score to go by.
        mode: Whether the best value is the "min" or the "max".

    Returns:
        The table, whose `order` lists the members from the best to the worst.

    Raises:
        ValueError: The state is not stacked, or there is no such score for each member.

    >>> import fstep, torch
    >>> transform = fstep.sgd(fstep.hyper("lr", 0.0))
    >>> step = fstep.make_step({"w": torch.tensor(1.0)}, lambda m, _: m["w"], transform)
    >>> states = fstep.stack(step.init().replace(hypers={"lr": lr}) for lr in (0.25, 0.5))
    >>> rank_members(states, {"loss": torch.tensor([0.75, 0.5])})
    rank  member  loss    lr
       1       1   0.5   0.5
       2       0  0.75  0.25
    """
    require_choice("mode", mode, ("min", "max"))
    if not (isinstance(states, TrainState) and states.step.ndim):
        raise ValueError("rank_members takes the stacked state of a sweep, and then its scores.")
    size = len(states.step)
    rows = _rows(scores, size)
    if by not in rows:
        raise ValueError(
            f"There is no score {by!r} for each of the {size} members, only "
            f"{listing(map(repr, rows), most=20)}."
        )
    sign = 1 if mode == "min" else -1
    keys = [sign * x if x is not None and math.isfinite(x) else math.inf for x in rows[by]]
    order = sorted(range(size), key=keys.__getitem__)
    settings = _rows({"seed": states.rng, "step": states.step, **states.hypers}, size)
    varied = [(k, row) for k, row in [*settings.items(), *rows.items()] if len(set(row)) > 1]
    shown = [("member", list(range(size))), (by, rows[by]), *(x for x in varied if x[0] != by)]
    columns = [["rank", *map(str, range(1, size + 1))]]
    columns += [[name, *(_shown(row[index]) for index in order)] for name, row in shown]
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    ranking = Ranking("\n".join(map("  ".join, zip(*padded, strict=True))))
    ranking.order = order
    return ranking


def _rows(values: Mapping[str, Any], size: int) -> dict[str, list[Any]]:
    return {name: row for name, value in values.items() if (row := by_member(value, size))}


def _shown(number: float | None) -> str:
    return f"{number:.4g}" if isinstance(number, float) else str(number)
