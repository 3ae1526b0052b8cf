"""All or nothing: the next state from a flow."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fstep.core import tree
from fstep.core.flow import Flow
from fstep.core.frozen import FrozenDict, freeze
from fstep.core.messages import describe
from fstep.core.numerics import select
from fstep.core.state import TrainState, evolve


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
