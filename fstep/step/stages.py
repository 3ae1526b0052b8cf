"""A step as a record of pure functions, which compiling, profiling and explaining map over."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from fstep.core import TrainState
from fstep.step.grad.losses import LossFunction
from fstep.step.grad.result import GradResult

Metrics = dict[str, Any]


@dataclass(frozen=True, eq=False)
class TrainStages:
    """The stages of a training step. `grad` and `accumulate` are each given the one before.

    Attributes:
        loss: The user's `(model, batch) -> loss`.
        grad: `(loss, state, microbatch, **options) -> GradResult`.
        accumulate: `(grad, state, batch) -> GradResult`, over all microbatches.
        update: `(state, GradResult) -> (state, metrics)`: the reduction, transform and commit.
        microbatches: The most times that `accumulate` calls `grad` in one pass over a batch.
        is_collective: Whether other ranks run the stages too, and wait for this one.
        loss_is_collective: Whether the loss itself talks to them, and so cannot be run again.
    """

    loss: LossFunction
    grad: Callable[..., GradResult]
    accumulate: Callable[[Callable[..., GradResult], TrainState, Any], GradResult]
    update: Callable[[TrainState, GradResult], tuple[TrainState, Metrics]]
    microbatches: int
    is_collective: bool
    loss_is_collective: bool

    def run(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        """Take one training step."""
        result = self.accumulate(partial(self.grad, self.loss), state, batch)
        return self.update(state, result)


@dataclass(frozen=True, eq=False)
class EvalStages:
    """The loss of an evaluation step, and its one stage: `(loss, state, batch, *, seed)`."""

    loss: LossFunction
    evaluate: Callable[..., Metrics]

    def run(self, state: TrainState, batch: Any, *, seed: Any) -> Metrics:
        """Evaluate one batch."""
        return self.evaluate(self.loss, state, batch, seed=seed)
