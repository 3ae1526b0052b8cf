"""The `update` stage: the transform, and then a commit of all or nothing."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fstep.core import Flow, TrainState, describe, evolve, tree
from fstep.core.frozen import Aliases, FrozenDict, as_dict, freeze
from fstep.core.history import keeps_history
from fstep.core.numerics import global_norm, is_finite, select
from fstep.core.tracing import update_scope
from fstep.core.transform import Transform, update_entries
from fstep.step.grad.result import GradResult
from fstep.step.model.batches import fresh_copy
from fstep.step.model.precision import Precision, next_scaler, no_autocast
from fstep.step.rng import TRANSFORMS, Key, seeded
from fstep.step.stages import Metrics
from fstep.step.strategy import Strategy


@dataclass(frozen=True, eq=False)
class Update:
    """The stage that makes the next state from a state and its gradients.

    Attributes:
        trained: The names of the parameters that the transform gets.
        aliases: The other names of tied parameters.
    """

    transform: Transform
    trained: Sequence[str]
    aliases: Aliases
    precision: Precision
    strategy: Strategy

    def __call__(self, state: TrainState, result: GradResult) -> tuple[TrainState, Metrics]:
        with update_scope():
            return self.strategy.update(lambda *args: self.apply(*args)[:2], state, result)

    def apply(self, state: TrainState, result: GradResult) -> tuple[TrainState, Metrics, bool]:
        """The next state, the metrics, and whether anything could have refused the update."""
        device = state.applied.device
        loss, count = result.output.loss_and_count()
        unguarded = accept = torch.ones((), dtype=torch.bool, device=device)
        metrics, scaler = result.output.metrics(), state.scaler
        if self.precision == "fp16" and scaler is not None:
            accept = is_finite(global_norm(result.grads.values(), math.inf, device))
            metrics["loss_scale"], scaler = scaler["scale"].clone(), next_scaler(scaler, accept)
        flow = Flow(
            params=self.trained_of(state.params | result.params),
            grads=FrozenDict(result.grads, self.aliases),
            buffers=state.buffers | result.buffers,
            carry=result.carry,
            loss=loss,
            count=count if result.count is None else result.count,
            metrics=FrozenDict(metrics),
            accept=accept,
            state=state,
        )
        # Tensors that a transform closes over must not give the state an autograd history.
        autograd = torch.enable_grad() if keeps_history() else torch.no_grad()
        with seeded(Key(state.rng, state.step, TRANSFORMS), state), no_autocast(device), autograd:
            flow, opt_state = update_entries(self.transform, flow, state.opt_state)
            flow = self.strategy.agree(flow, is_guarded=flow.accept is not unguarded)
            guarded = flow.accept is not unguarded
            state = commit(flow, result.params, opt_state, guarded=guarded)
        # A metric such as a hyper's value must outlive the donation of the state that it is from.
        reported = {k: v if metrics.get(k) is v else fresh_copy(v) for k, v in flow.metrics.items()}
        return evolve(state, scaler=scaler), {**reported, "skipped": ~flow.accept}, guarded

    def trained_of(self, params: Mapping[str, Tensor]) -> FrozenDict[Tensor]:
        """The parameters that this step trains."""
        params = as_dict(params)
        return FrozenDict({name: params[name] for name in self.trained}, self.aliases)


def commit(
    flow: Flow, params: Mapping[str, Tensor], opt_state: Mapping[str, Any], *, guarded: bool
) -> TrainState:
    """Take the flow's values if it was accepted, and keep the state's if not.

    `params` are as the forward pass left them, and count for those that the step does not train.
    Where no guard has looked at the flow there is nothing to roll back, so buffers and carry
    are free to change their shapes.
    """
    state, accept = flow.state, flow.accept
    if not (isinstance(accept, Tensor) and accept.dtype == torch.bool and accept.ndim == 0):
        raise TypeError(
            f"flow.accept must be a 0-d bool tensor, but a transform made it {describe(accept)}. "
            "A guard writes `flow.replace(accept=flow.accept & is_sound)`."
        )
    condition = accept if guarded else True
    buffers, carry = flow.buffers, tree.align(freeze(flow.carry), like=state.carry)
    if guarded:
        buffers = select(accept, buffers, state.buffers, "state.buffers")
        carry = select(accept, carry, state.carry, "state.carry")
    written = {name: params[name] for name in state.frozen if name in params}
    if written:
        before = {name: state.frozen[name] for name in written}
        state = evolve(
            state, frozen=state.frozen | select(condition, written, before, "state.frozen")
        )
        params = {name: p for name, p in params.items() if name not in written}
    return evolve(
        state,
        params=select(condition, state.params | params | flow.params, state.params, "state.params"),
        opt_state=select(condition, FrozenDict(opt_state), state.opt_state, "state.opt_state"),
        buffers=buffers,
        carry=carry,
        step=state.step + 1,
        applied=state.applied + accept,
        skip_streak=torch.where(accept, 0, state.skip_streak + 1),
    )
