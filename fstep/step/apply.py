"""A model's forward pass as a pure function of a state."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fstep.core import FrozenDict, TrainState, evolve, nest
from fstep.core.calls import Call
from fstep.core.internals import outside_dispatch_modes
from fstep.core.tracing import current_tracer, update_scope
from fstep.step.base import outside_dynamo
from fstep.step.grad.backward import lasting_graph
from fstep.step.grad.objective import Objective
from fstep.step.model.batches import check_devices
from fstep.step.model.binding import binding_for
from fstep.step.model.checks import check_weights
from fstep.step.model.precision import Precision, autocast
from fstep.step.model.weights import copy_of_weights, with_whole_weights
from fstep.step.pretty import Verbatim, render
from fstep.step.rng import EVALUATION, Key, current_states, generator_devices, seeded

_NO_SEED = (
    "The function of make_apply draws random numbers, and was given no seed. Call it with "
    "seed=..., and another value each time that you want other numbers."
)


def make_apply(
    model: Any,
    fn: Callable[[Any, Any], Any] | None = None,
    *,
    weights: str = "params",
    training: bool = False,
    precision: Precision = None,
) -> "Apply":
    """Make a pure function `(state, batch, *, seed=None)` that returns what the model returns.

    It can be compiled, swept, scanned and differentiated. What the model does to its buffers is
    dropped. Random draws depend on `state.rng` and `seed` alone.

    Args:
        model: An `nn.Module` or a pytree of tensors. It is never changed.
        fn: `(model, batch) -> anything`. By default, `model(batch)`.
        weights: "params", or the name of an average such as "ema".
        training: Run the model in training mode, with dropout and the batch's own statistics.
        precision: "bf16" or "fp16" for autocast.

    Returns:
        The function. It raises `ValueError` if it draws random numbers and has no `seed`.

    Raises:
        TypeError: `model` or `fn` is of the wrong kind.
        ValueError: `precision` is unknown.

    >>> import fstep
    >>> model = {"w": torch.tensor(2.0)}
    >>> state = fstep.make_step(model, lambda m, x: m["w"] * x, fstep.sgd()).init()
    >>> make_apply(model, lambda m, x: m["w"] * x)(state, torch.tensor([1.0, 4.0]))
    tensor([2., 8.])
    """
    if fn is None and not callable(model):
        raise TypeError("This model cannot be called, so make_apply needs fn(model, batch).")
    return Apply(model, fn or _call_model, weights, bool(training), precision)


class Apply:
    """A forward pass: `outputs = apply(state, batch)`. `make_apply` makes one."""

    def __init__(
        self, model: Any, fn: Callable[..., Any], weights: str, training: bool, precision: Precision
    ) -> None:
        self.fn, self.weights, self.training, self.precision = fn, weights, training, precision
        self.binding = binding_for(model, training=training)
        self._objective = Objective(self.binding, fn, precision, needs_loss=False)

    def __call__(self, state: TrainState, batch: Any, *, seed: Tensor | int | None = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return outside_dynamo("make_apply's function", self, state, batch, seed=seed)
        check_weights(state, self.binding)
        tensors = [*state.params.values(), *state.frozen.values()] or [state.applied]
        check_devices(batch, {tensor.device for tensor in tensors})
        with update_scope():
            state = with_whole_weights(state, self.weights)
            params, buffers = map(FrozenDict, copy_of_weights(state, self.weights))
        live = evolve(state, params=params, buffers=buffers)

        def run(model: Any) -> Any:
            with autocast(self.precision, state.applied.device):
                return self.fn(model, nest.map_tensors(torch.clone, batch))

        with seeded(Key(state.rng, 0 if seed is None else seed, EVALUATION), state):
            # A trace follows the draws of all devices through the CPU's generator.
            devices = generator_devices([] if current_tracer() else tensors)
            before = current_states(devices)
            outputs = lasting_graph(lambda: self._objective.call(live, run)[0], live, batch)
            with outside_dispatch_modes():
                if seed is None and not all(map(torch.equal, before, current_states(devices))):
                    raise ValueError(_NO_SEED)
        return outputs

    def __repr__(self) -> str:
        model = Verbatim(f"<{type(self.binding.model).__name__}>")
        return render(Call("Apply", (model, self.fn), {"weights": self.weights}))


def _call_model(model: Any, batch: Any) -> Any:
    return model(batch)
