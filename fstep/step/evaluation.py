"""The evaluation step."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from torch import Tensor

from fstep.core.frozen import FrozenDict
from fstep.core.numerics import scalar
from fstep.core.state import TrainState, evolve
from fstep.core.tracing import update_scope
from fstep.distributed.collectives import current_turn
from fstep.distributed.splits import everyone
from fstep.step.backward import with_autograd
from fstep.step.batches import CountExamples, count_examples
from fstep.step.binding import Binding, binding_for
from fstep.step.calling import PureFunction
from fstep.step.gradients import Objective
from fstep.step.losses import LossFunction, Report
from fstep.step.matching import check_weights, require_whole
from fstep.step.mesh.absent import muted, stand_in
from fstep.step.mesh.team import check_mesh, table_for
from fstep.step.precision import Precision
from fstep.step.randomness import EVALUATION, STREAMS_OF_A_RANK, Key, seeded
from fstep.step.tasks import Tasks
from fstep.step.weights import copy_of_weights, weights_in


def make_eval_step(
    model: Any,
    loss_fn: LossFunction,
    *,
    weights: str = "params",
    precision: Precision = None,
    examples: CountExamples | None = None,
    mesh: Any = None,
) -> "EvalStep":
    """Make a pure function `(state, batch, *, seed=0) -> metrics` that runs `model` in eval mode.

    `loss_fn` is as for `make_step`, but its loss may be `None`. `weights` is "params" or the name
    of an average. Random draws depend on `state.rng` and `seed` alone, so that two states of a
    run meet the same noise.

    With a `mesh`, every rank calls it, and gets the metrics of all the batches and the `Output`s
    of its own.
    """
    binding = binding_for(model, training=False)
    return EvalStep(
        binding, loss_fn, weights=weights, precision=precision, examples=examples, mesh=mesh
    )


@dataclass(eq=False, repr=False)
class EvalStep(PureFunction):
    """`metrics = eval_step(state, batch)`. Made by `make_eval_step`, and changed by `replace`."""

    binding: Binding
    loss_fn: LossFunction
    _: KW_ONLY
    weights: str
    precision: Precision
    examples: CountExamples | None
    mesh: Any = None

    def __post_init__(self) -> None:
        self._objective = Objective(self.binding, self.loss_fn, self.precision)
        default = self.loss_fn.examples if isinstance(self.loss_fn, Tasks) else count_examples
        self._count = self.examples or default
        if self.mesh is not None:
            check_mesh(self.mesh, self.binding)
            self._group, self._table = everyone(), table_for(self.loss_fn)

    def replace(self, **changes: Any) -> "EvalStep":
        """A step with some of `make_eval_step`'s arguments changed, such as `weights="ema"`."""
        return replace(self, **changes)

    def __call__(self, state: TrainState, batch: Any, *, seed: Tensor | int = 0) -> dict[str, Any]:
        return self._call(state, batch, seed)

    def _run(self, state: TrainState, batch: Any, seed: Tensor | int) -> dict[str, Any]:
        with update_scope():
            params, buffers = copy_of_weights(state, self.weights)
        live = evolve(state, params=FrozenDict(params), buffers=FrozenDict(buffers))
        examples = scalar(size := self._count(batch), state.applied.device)
        is_absent = self.mesh is not None and size == 0

        def forward(model: Any) -> Report:
            given = stand_in(batch) if is_absent else batch
            report, _ = self._objective.forward(model, live, given, examples, needs_loss=False)
            return muted(report.detached()) if is_absent else report.detached()

        # No weight requires a gradient, so no graph is kept, yet a loss can take one by its input.
        with seeded(self._key(state, seed), state), with_autograd():
            report, _ = self._objective.call(live, forward)
        if self.mesh is not None:
            row = self._table.row(report, examples, state)
            report = self._table.merged(report, current_turn(row).gather(row, self._group))
        return report.metrics()

    def _key(self, state: TrainState, seed: Tensor | int) -> Key:
        rank = 0 if self.mesh is None else self._group.position
        return Key(state.rng, seed, EVALUATION + rank * STREAMS_OF_A_RANK)

    def _check(self, state: TrainState) -> None:
        check_weights(state, self.binding)
        if self.mesh is None:
            require_whole(weights_in(state, self.weights))
