"""The evaluation step."""

from typing import Any

from torch import Tensor

from fstep.core.frozen import FrozenDict
from fstep.core.numerics import scalar
from fstep.core.state import TrainState, evolve
from fstep.step.backward import with_autograd
from fstep.step.batches import CountExamples, count_examples
from fstep.step.binding import binding_for
from fstep.step.calling import PureFunction
from fstep.step.gradients import Objective
from fstep.step.losses import LossFunction, Report
from fstep.step.matching import check_weights
from fstep.step.precision import Precision
from fstep.step.randomness import EVALUATION, Key, seeded
from fstep.step.weights import copy_of_weights


def make_eval_step(
    model: Any,
    loss_fn: LossFunction,
    *,
    weights: str = "params",
    precision: Precision = None,
    examples: CountExamples | None = None,
) -> "EvalStep":
    """Make a pure function `(state, batch, *, seed=0) -> metrics` that runs `model` in eval mode.

    `loss_fn` is as for `make_step`, but its loss may be `None`. `weights` is "params" or the name
    of an average. Random draws depend on `state.rng` and `seed` alone, so that two states of a
    run meet the same noise.
    """
    return EvalStep(
        Objective(binding_for(model, training=False), loss_fn, precision), weights, examples
    )


class EvalStep(PureFunction):
    """`metrics = eval_step(state, batch)`. Made by `make_eval_step`."""

    def __init__(self, objective: Objective, weights: str, examples: CountExamples | None) -> None:
        self.binding = objective.binding
        self.loss_fn = objective.loss_fn
        self._objective = objective
        self._weights = weights
        self._examples = examples or count_examples

    def __call__(self, state: TrainState, batch: Any, *, seed: Tensor | int = 0) -> dict[str, Any]:
        return self._call(state, batch, seed)

    def _run(self, state: TrainState, batch: Any, seed: Tensor | int) -> dict[str, Any]:
        params, buffers = copy_of_weights(state, self._weights)
        live = evolve(state, params=FrozenDict(params), buffers=FrozenDict(buffers))
        examples = scalar(self._examples(batch), state.applied.device)

        def forward(model: Any) -> Report:
            return self._objective.forward(model, live, batch, examples, needs_loss=False)[
                0
            ].detached()

        # No weight requires a gradient, so no graph is kept, yet a loss can take one by its input.
        with seeded(self._key(state, seed), state), with_autograd():
            report, _ = self._objective.call(live, forward)
        return report.metrics()

    def _key(self, state: TrainState, seed: Tensor | int) -> Key:
        return Key(state.rng, seed, EVALUATION)

    def _check(self, state: TrainState) -> None:
        check_weights(state, self.binding)
