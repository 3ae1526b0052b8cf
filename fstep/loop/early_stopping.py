"""Stopping when a metric no longer improves."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from fstep.core import TrainState, listing
from fstep.core.checks import require_choice, whole_number
from fstep.core.members import by_member


class EarlyStopping:
    """A callback that ends a run once a metric has stopped improving.

    An improvement beats the best value by more than `min_delta`. A NaN is never one. In a
    sweep, each member is counted and stopped by itself, and `best` is a list.

    Args:
        metric: The name of the score, such as "eval/loss".
        patience: The number of evaluations in a row that may fail to improve it.
        mode: Whether a better value is lower, "min", or higher, "max".
        min_delta: The margin by which a value must beat the best.

    Raises:
        ValueError: An argument is out of range.

    >>> should_stop = EarlyStopping("eval/loss", patience=2)
    >>> [should_stop(None, {"eval/loss": loss}) for loss in (3.0, 2.0, 2.5, 2.0)]
    [False, False, False, True]
    """

    def __init__(
        self,
        metric: str,
        *,
        patience: int,
        mode: Literal["min", "max"] = "min",
        min_delta: float = 0.0,
    ) -> None:
        require_choice("mode", mode, ("min", "max"))
        if not 0 <= min_delta < math.inf:
            raise ValueError(f"min_delta must be a finite number, 0 or more, not {min_delta!r}.")
        self.metric, self.mode, self.min_delta = metric, mode, min_delta
        self.patience = whole_number("patience", patience, 1)
        self.best: Any = None
        self._waited: Any = 0

    def __call__(self, state: TrainState, scores: Mapping[str, Any]) -> bool | Tensor:
        """Take in one evaluation.

        Args:
            state: The state that was evaluated, or `None`.
            scores: The evaluation's scores by name.

        Returns:
            Whether to stop. For a sweep, a tensor that says so for each member.

        Raises:
            ValueError: The scores lack the metric.
        """
        if self.metric not in scores:
            raise ValueError(
                f"EarlyStopping watches {self.metric!r}, but the evaluation gave only "
                f"{listing(map(repr, scores), most=20)}."
            )
        score = scores[self.metric]
        is_sweep = getattr(getattr(state, "step", None), "ndim", 0) > 0
        if (values := by_member(score)) is None or not (is_sweep or len(values) > 1):
            self.best, self._waited = self._counted(float(score), self.best, self._waited)
            return self._waited >= self.patience
        if not isinstance(self.best, list):
            self.best, self._waited = [None] * len(values), [0] * len(values)
        counts = map(self._counted, values, self.best, self._waited)
        self.best, self._waited = map(list, zip(*counts, strict=True))
        return torch.tensor(self._waited, device="cpu") >= self.patience

    def _counted(self, value: float, best: float | None, waited: int) -> tuple[float | None, int]:
        sign = 1 if self.mode == "min" else -1
        to_beat = math.inf if best is None else sign * best - self.min_delta
        return (value, 0) if sign * value < to_beat else (best, waited + 1)

    def state_dict(self) -> dict[str, Any]:
        """Describe the count so far, for a checkpoint.

        Returns:
            Plain data for `load_state_dict`.
        """
        return {"watches": [self.metric, self.mode], "best": self.best, "waited": self._waited}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go on counting, unless the saved count is of another metric or mode.

        Args:
            saved: What `state_dict` returned.
        """
        if list(saved["watches"]) == [self.metric, self.mode]:
            self.best, self._waited = saved["best"], saved["waited"]
