"""The interface through which a step works with other ranks."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fstep.core import Flow, TrainState, evolve, tree
from fstep.core.internals import is_dtensor
from fstep.step.exchange import Exchange
from fstep.step.grad.losses import LossFunction, LossOutput
from fstep.step.grad.result import GradResult
from fstep.step.model.binding import Weights
from fstep.step.stages import Metrics

Forward = Callable[[Any, TrainState, Any, int], tuple[LossOutput, Any]]
Apply = Callable[[TrainState, GradResult], tuple[TrainState, Metrics]]
Read = Callable[[tuple[slice, ...]], Tensor]


class Strategy:
    """The way in which a step is spread over ranks. This base class is that of a single process,
    and `fstep.parallel` has those for a mesh.

    Attributes:
        loss_fn: The loss function that this rank runs.
        rank: The rank whose random draws the loss makes.
        is_collective: Whether other ranks take part in each call.
        needs_counts: Whether each loss term is always divided by its count over all ranks.
        syncs_batch_norm: Whether each forward pass exchanges statistics with other ranks.
        in_lockstep: Whether each pass through the model has collectives, so that all ranks must
            make equally many.
        repeats_batches: Whether a lower rank has the same batches, and so the same `Output`s.
    """

    is_collective = False
    needs_counts = False
    syncs_batch_norm = False
    in_lockstep = False
    repeats_batches = False

    def __init__(self, loss_fn: LossFunction, rank: int = 0) -> None:
        self.loss_fn = loss_fn
        self.rank = rank

    def alone(self) -> "Strategy":
        """The strategy that repeats this rank's own work without the others."""
        return Strategy(self.loss_fn, self.rank)

    def exchange(self, tensors: Any, what: str) -> list[Any]:
        """Every rank's tree of tensors. `what` names the occasion for error messages."""
        return [tensors]

    # Making a state.

    def check_ranks(self, step: Any) -> None:
        """Raise unless all ranks have made the same step."""

    def broadcast(self, weights: Weights, seed: int) -> tuple[Weights, int]:
        """The weights and the seed that all ranks start from."""
        return weights, seed

    def device(self) -> torch.device | None:
        """The device of this rank's state, or `None` if it is the model's."""
        return None

    def load(self, name: str, like: Tensor, read: Read) -> Tensor:
        """A parameter as it lies in a state. `read(index)` gives a part of it, `read(())` all."""
        return read(())

    def place(self, state: TrainState) -> TrainState:
        """The state, sharded as the step needs it."""
        self.check(state, [state.params, state.opt_state])
        return state

    def init_opt_state(self, init: Callable[[TrainState], Any], state: TrainState) -> TrainState:
        """The state with the entries of `opt_state` that `init` makes for it."""
        return evolve(state, opt_state=state.opt_state | init(state))

    # Taking gradients.

    def check(self, state: TrainState, needed: Any) -> None:
        """Raise unless the state is sharded as the step needs it. The call reads `needed`."""
        if any(map(is_dtensor, tree.leaves([needed, state.frozen]))):
            raise ValueError(
                "This state is split among ranks, and the step has no mesh. Make the step with "
                "mesh=..., or call fstep.unshard(state) on every rank."
            )

    def local(self, state: TrainState) -> TrainState:
        """The state of this rank's part of the model, if tensor parallelism has split that."""
        return state

    def gather_params(self, state: TrainState) -> TrainState:
        """The state with the whole parameters, but for those that `begin_pass` lends."""
        return state

    def begin_pass(
        self, state: TrainState, *, is_microbatch: bool = False, may_defer: bool = False
    ) -> Exchange:
        """The exchange of one forward pass, and of its backward pass if there is one. With
        `may_defer`, it leaves to `after_microbatches` all that can wait."""
        return Exchange()

    def after_microbatches(self, state: TrainState, result: GradResult) -> GradResult:
        """The result, with the same gradients `reduced` as after a single pass."""
        return result

    def needs_others(self, state: TrainState) -> bool:
        """Whether a rank may have no room for this state's whole model, to evaluate it alone."""
        return False

    def forward(
        self, forward: Forward, model: Any, state: TrainState, batch: Any, examples: int
    ) -> tuple[LossOutput, Any]:
        """Run the loss, and return its output and the next carry."""
        return forward(model, state, batch, examples)

    def mask(self, output: LossOutput, examples: int) -> LossOutput:
        """The output, with no weight if it came from a dummy in place of an empty batch."""
        return output

    def sum_counts(self, counts: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
        """Each loss term's count over all ranks, or `None` if there are no others."""
        return None

    def reduce(self, state: TrainState, result: GradResult) -> GradResult:
        """The gradients, buffers and metrics of all the ranks' batches as one."""
        return result

    def reduce_output(self, state: TrainState, output: LossOutput) -> LossOutput:
        """The metrics of all the ranks' batches as one."""
        return output

    # Updating.

    def update(
        self, apply: Apply, state: TrainState, result: GradResult
    ) -> tuple[TrainState, Metrics]:
        """Call `apply` on the gradients of all ranks, which are reduced here if not before."""
        return apply(state, result)

    def agree(self, flow: Flow, *, is_guarded: bool) -> Flow:
        """The flow, accepted only if every rank accepts it."""
        return flow
