"""The evaluation step."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fstep.core import FrozenDict, TrainState, evolve
from fstep.core.foreach import copies
from fstep.core.history import in_differentiated_loss
from fstep.core.internals import is_dtensor
from fstep.core.numerics import cast
from fstep.core.tracing import update_scope
from fstep.distributed.gather import unshard
from fstep.step.base import BaseStep, outside_dynamo
from fstep.step.exchange import Exchange
from fstep.step.grad.backward import lasting_graph, with_autograd
from fstep.step.grad.losses import LossFunction, LossOutput
from fstep.step.grad.objective import Objective
from fstep.step.grad.tasks import Tasks
from fstep.step.model.batches import CountExamples, count_examples
from fstep.step.model.binding import Binding
from fstep.step.model.checks import check_weights
from fstep.step.model.precision import Precision
from fstep.step.model.weights import chosen_weights, weights_in
from fstep.step.rng import EVALUATION, Key, seeded, stream_of_rank
from fstep.step.stages import EvalStages, Metrics
from fstep.step.strategy import Strategy


@dataclass(eq=False, repr=False)
class EvalStep(BaseStep):
    """An evaluation step: `metrics = eval_step(state, batch)`. `make_eval_step` makes one."""

    binding: Binding
    loss_fn: LossFunction
    _: KW_ONLY
    weights: str
    precision: Precision
    examples: CountExamples | None
    mesh: Any = None
    make_strategy: Callable[["EvalStep"], Strategy]
    reduces: bool = True  # Otherwise a rank gets the metrics of its own batch.

    def __post_init__(self) -> None:
        self._objective = Objective(self.binding, self.loss_fn, self.precision, needs_loss=False)
        default = self.loss_fn.examples if isinstance(self.loss_fn, Tasks) else count_examples
        self._count = self.examples or default
        self.strategy = self.make_strategy(self)
        self.stages: EvalStages = EvalStages(self.loss_fn, self._evaluate)

    def __call__(self, state: TrainState, batch: Any, *, seed: Tensor | int = 0) -> Metrics:
        """Run the loss on one batch, with the model in eval mode.

        Args:
            state: A state of the same model.
            batch: What the loss function takes, on the state's device.
            seed: Chooses the random draws, together with `state.rng`.

        Returns:
            A flat dict of metrics.

        Raises:
            ValueError: The state belongs to another model, or lacks the step's `weights`.
        """
        if torch.compiler.is_dynamo_compiling() and in_differentiated_loss():
            return outside_dynamo("a step inside a loss", self._call, state, batch, seed)
        return self._call(state, batch, seed)

    def replace(self, **changes: Any) -> "EvalStep":
        """Make a step with other options, as in `eval_step.replace(weights="ema")`.

        Args:
            **changes: Any of `make_eval_step`'s arguments but `model`.

        Returns:
            The new step. This one stays as it is.

        Raises:
            TypeError: There is no such argument.
        """
        return replace(self, **changes)

    def _run(self, state: TrainState, batch: Any, seed: Tensor | int) -> Metrics:
        return self.stages.run(state, batch, seed=seed)

    def _evaluate(self, loss_fn: LossFunction, state: TrainState, batch: Any, seed: Any) -> Metrics:
        def run(model: Any) -> LossOutput:
            forward = partial(self._objective.forward, loss_fn)
            output, _ = self.strategy.forward(forward, model, live, batch, self._count(batch))
            return exchange.end_forward(output).detached()

        with self._checked(state, batch):
            with update_scope():
                exchange, live = self._working_copy(self.strategy.local(state))
            # No weight requires a gradient, so no graph is kept. A loss can take one by its input.
            with seeded(self._key(state, seed), state), with_autograd():
                output = lasting_graph(lambda: self._objective.call(live, run)[0], live, batch)
            exchange.close({})
        return (self.strategy.reduce_output(state, output) if self.reduces else output).metrics()

    def _working_copy(self, state: TrainState) -> tuple[Exchange, TrainState]:
        """The state with the chosen weights, which the model may write into, and their exchange."""
        params, buffers = chosen_weights(state, self.weights)
        chosen = evolve(state, params=FrozenDict(params))
        # Where only the average is split, a rank has room for all of it.
        is_split = any(map(is_dtensor, state.params.values()))
        exchange = self.strategy.begin_pass(chosen if is_split else state)
        lent = exchange.lend(chosen)
        wholes, frozen = unshard((lent.params, lent.frozen))
        own = {k: cast(p, state.params[k].dtype) for k, p in wholes.items()}
        params = own | copies({k: p for k, p in own.items() if k not in exchange.weights})
        buffers = copies({k: cast(b, state.buffers[k].dtype) for k, b in buffers.items()})
        live = evolve(state, params=FrozenDict(params), frozen=frozen, buffers=FrozenDict(buffers))
        return exchange, live

    def _key(self, state: TrainState, seed: Tensor | int) -> Key:
        return Key(state.rng, seed, stream_of_rank(EVALUATION, self.strategy.rank))

    def _check(self, state: TrainState) -> None:
        check_weights(state, self.binding)
        self.strategy.check(state, weights_in(state, self.weights))
