"""Ending a run whose every update is refused."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from fstep.core import Flow, Transform, listing, nest
from fstep.core.checks import whole_number
from fstep.core.metrics import Scalar
from fstep.core.numerics import is_inexact
from fstep.core.state import TrainState, fields_of
from fstep.distributed.sharding import local_part
from fstep.loop.members import step_of
from fstep.step.sweep import member
from fstep.step.train import unwrap_step


class SkipLimit:
    """A check that ends a run once `limit` calls in a row have been skipped.

    `check` reads `state.skip_streak` only when the limit could have been reached. So it stops at
    the very step, yet a sound run waits for the device just once in `limit` steps.

    In a sweep, a member that reaches the limit is named in a warning and added to `stuck`. The run
    ends once all have.

    Attributes:
        stuck: The members of a sweep that are given up. Add any that have stopped otherwise.

    Args:
        limit: The number of skips in a row at which to give up.
        step: The step. With it, the last batch is replayed, so that the error can also name the
            gradients, buffers and carry that are not finite.

    Raises:
        ValueError: `limit` is below 1.
    """

    def __init__(self, limit: int, *, step: Any = None) -> None:
        self.limit = whole_number("The limit on skipped steps", limit, 1)
        self._step = step
        self._safe = range(0)
        self.stuck: set[int] = set()
        self._given_up = 0

    def next_look(self, step: int) -> int:
        """Say how far a loop may go without a `check`.

        Args:
            step: The step that the run is at.

        Returns:
            The first step at which the limit could be reached.
        """
        return max(self._safe.stop, step + 1)

    def check(self, state: TrainState, metrics: Mapping[str, Any], batch: Any = None) -> None:
        """Look at one call of the step.

        Args:
            state: The state that it returned.
            metrics: The metrics that the step returned.
            batch: The batch that the step was called with.

        Raises:
            FloatingPointError: The limit is reached. The message names what is not finite.
        """
        number = step_of(state)
        if number in self._safe:
            return
        if state.step.ndim:
            if (index := self._worst_member(state)) is None:
                return
            state = member(state, index)
            metrics = nest.map_tensors(lambda x: x[index] if x.ndim else x, metrics)
        streak = int(state.skip_streak)
        if streak < self.limit:
            self._safe = range(number, number + self.limit - streak)
            return
        found = {
            "losses": _nonfinite({k: m for k, m in metrics.items() if _is_loss(k)}),
            "other metrics": _nonfinite({k: m for k, m in metrics.items() if not _is_loss(k)}),
            "batch": _nonfinite(dict(nest.named_leaves(batch, "batch"))),
            "state": _nonfinite(nest.leaves_by_name("state.", fields_of(state))),
            "step": _replayed(self._step, state, batch),
        }
        lines = [f"\n  in the {place}: {listing(names)}" for place, names in found.items() if names]
        raise FloatingPointError(
            f"The last {streak} steps were all skipped, up to step {number}, so the run is stuck. "
            + (f"Not finite:{''.join(lines)}" if lines else _NOTHING_FOUND)
        )

    def _worst_member(self, state: TrainState) -> int | None:
        """Give up those at the limit, unless that ends the run. Returns the nearest to it."""
        streaks = {i: n for i, n in enumerate(state.skip_streak.tolist()) if i not in self.stuck}
        stuck = [index for index, n in streaks.items() if n >= self.limit]
        if stuck and len(stuck) + self._given_up < len(state.step):
            self.stuck.update(stuck)
            self._given_up += len(stuck)
            streaks = {index: n for index, n in streaks.items() if n < self.limit}
            warnings.warn(
                f"Member {listing(map(str, stuck))} of the sweep has skipped the last {self.limit} "
                f"steps, up to step {step_of(state)}, and is given up.",
                RuntimeWarning,
                stacklevel=3,
            )
        return max(streaks, key=streaks.__getitem__, default=None)


_NOTHING_FOUND = (
    "No value was found to be NaN or infinite: the gradients may be so large that their squares "
    "overflow, or another guard refuses the updates."
)


def _replayed(step: Any, state: TrainState, batch: Any) -> list[str]:
    """A refused call leaves the weights as they were, so it can be run again, and looked into."""
    step = unwrap_step(step)
    if batch is None or step is None:
        return []
    names: list[str] = []

    def look(flow: Flow, opt_state: None) -> tuple[Flow, None]:
        names.extend(_nonfinite({f"gradient of {key}": g for key, g in flow.grads.items()}))
        fields = {"buffers": flow.buffers, "carry": flow.carry}
        names.extend(_nonfinite(nest.leaves_by_name("new ", fields)))
        return flow, opt_state

    try:
        looking = step.replace(transform=Transform("look", lambda params, buffers: None, look))
        looking(state.replace(step=state.step - 1), batch)
    except Exception as error:  # The report matters more than this part of it.
        names.append(f"unknown, since the replay failed with {error!r}")
    return names


def _is_loss(name: str) -> bool:
    return name.partition("/")[0] == "loss"


def _nonfinite(values: Mapping[str, Any]) -> list[str]:
    return [name for name, value in values.items() if not _is_finite(value)]


def _is_finite(value: Any) -> bool:
    if isinstance(value, Scalar | float):
        return math.isfinite(value)
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "fc" or bool(np.isfinite(value).all())
    if isinstance(value, Tensor) and is_inexact(value):
        value = local_part(value).to_dense()
        return bool((value.float() if value.itemsize == 1 else value).isfinite().all())
    return True
