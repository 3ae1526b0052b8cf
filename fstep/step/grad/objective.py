"""Running a loss function on a model that holds a state's weights."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fstep.core import nest
from fstep.core.checks import require_choice
from fstep.core.frozen import as_dict
from fstep.core.internals import in_func_transform
from fstep.core.numerics import scalar
from fstep.core.state import TrainState, as_leaves, evolve
from fstep.core.tracing import model_scope
from fstep.distributed.lazy_weight import LazyWeight
from fstep.step.grad.losses import LossFunction, LossOutput, read_result, takes_state
from fstep.step.model.batches import fresh_copy
from fstep.step.model.binding import Binding
from fstep.step.model.precision import Precision, autocast
from fstep.step.model.shared import FrozenLender, refusal

Result = TypeVar("Result")


class Objective:
    """A model, with the precision and the signature with which its loss is called."""

    def __init__(
        self, binding: Binding, loss_fn: LossFunction, precision: Precision, *, needs_loss: bool
    ) -> None:
        require_choice("precision", precision, ("bf16", "fp16", None))
        self.binding = binding
        self.precision = precision
        self._needs_loss = needs_loss
        self._frozen = FrozenLender()
        self._takes_state = takes_state(loss_fn)

    def call(
        self, state: TrainState, function: Callable[[Any], Result]
    ) -> tuple[Result, dict[str, Tensor]]:
        """`function` of the model with the state's tensors, and the model's tensors after it.

        Of the frozen ones, those are only the ones that it has changed.
        """
        own = {**as_dict(state.params), **as_dict(state.buffers)}
        own |= {k: p for k, p in state.frozen.items() if type(p) is LazyWeight and k not in own}
        frozen = {name: p for name, p in state.frozen.items() if name not in own}
        if not frozen or torch.compiler.is_dynamo_compiling() or in_func_transform():
            with model_scope():
                result, after = self.binding.call(frozen | own, function)
            return result, {name: after[name] for name in own}
        flattened = self.binding.flattened
        moved = {k: p.clone() for k, p in frozen.items() if k in flattened and p.is_cuda}
        shared = {name: p for name, p in frozen.items() if name not in moved}
        with model_scope(), self._frozen.lend(shared) as (loans, written):
            result, after = self.binding.call(loans | moved | own, function)
        for name, loan in loans.items():
            if after[name] is not loan:
                raise refusal(name)
        return result, {name: after[name] for name in own} | written

    def forward(
        self, loss_fn: LossFunction, model: Any, state: TrainState, batch: Any, examples: int
    ) -> tuple[LossOutput, Any]:
        """The loss's output and the next carry, from a model that has the state's weights."""
        keywords, device = {}, state.applied.device
        if self._takes_state:
            keywords["state"] = evolve(state, carry=fresh_copy(state.carry))
        with autocast(self.precision, device):
            result = loss_fn(model, fresh_copy(batch, keep_requires_grad=True), **keywords)
        output, extra = read_result(result, scalar(examples, device), needs_loss=self._needs_loss)
        if not extra:
            return output, state.carry
        carry = as_leaves(extra["carry"], state.carry, "aux['carry']", device)
        # A view would keep all of the activation that it was cut from.
        return output, nest.map_tensors(_compact, carry)


def _compact(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
