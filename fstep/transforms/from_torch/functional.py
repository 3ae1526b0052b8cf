"""One update by a torch optimizer, as a pure function.

Each update builds a new optimizer on copies of the parameters and gives it the memory of the
last. That memory is made lazily, and zeros are often the wrong start. So it is given only to the
parameters that have `started`, and the class makes it for the others.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, SparseAdam

from fstep.core import Tensors, nest
from fstep.core.history import in_differentiated_loss, keeps_history
from fstep.core.numerics import device_of
from fstep.transforms.common import zero_count

from .builder import OptimizerBuilder
from .optimizer_state import OptimizerState, StateSpec, UnfitState, is_same, named
from .tensors_only import TensorsOnly

OptState = dict[str, Any]


class Inputs(NamedTuple):
    """The arguments of one update. `numbers` are the present values of hypers and schedules."""

    params: Tensors
    grads: Tensors
    opt_state: Any
    numbers: Sequence[Tensor]

    def are_differentiated(self) -> bool:
        """Whether they are inside `torch.func.grad`, `jvp` or the like at any depth, or a loss."""
        for _, tensor in nest.named_leaves(self):
            while (inner := torch.func.debug_unwrap(tensor, recurse=False)) is not tensor:
                if inner.ndim == tensor.ndim:  # `vmap`'s wrapper hides a dimension.
                    return True
                tensor = inner
        return in_differentiated_loss()


Route = Callable[[Inputs], tuple[Tensors, OptState]]


class Result(NamedTuple):
    """The result of one update. `state` lacks the parameters that have none yet."""

    params: dict[str, Tensor]
    state: dict[str, Tensors]
    shared: Tensors


@dataclass(frozen=True, eq=False)
class FunctionalOptimizer:
    """A torch optimizer as pure functions, for one set of parameters."""

    builder: OptimizerBuilder
    specs: dict[str, StateSpec]
    shared: StateSpec

    def init(self, params: Tensors) -> OptState:
        count = zero_count(params)
        return {
            "count": count,
            "started": {key: torch.zeros_like(count, dtype=torch.bool) for key in params},
            "state": {key: self.specs[key].zeros(p.device) for key, p in params.items()},
            "shared": self.shared.zeros(count.device),
        }

    def with_numbers(self, inputs: Inputs) -> tuple[Tensors, OptState]:
        """The update as torch makes it, to the bit. It reads values into Python."""
        opt_state = inputs.opt_state
        started = [key for key in inputs.params if opt_state["started"][key]]
        params = {key: nn.Parameter(p.clone()) for key, p in inputs.params.items()}
        new = self._run(params, inputs, started, is_first=not opt_state["count"], read=True)
        return {key: p.detach() for key, p in new.params.items()}, {
            "count": opt_state["count"] + 1,
            "started": {
                k: torch.full_like(opt_state["started"][k], k in new.state) for k in params
            },
            "state": {key: new.state.get(key, opt_state["state"][key]) for key in params},
            "shared": new.shared,
        }

    def with_tensors(self, inputs: Inputs) -> tuple[Tensors, OptState]:
        """The update without a look at any value: both a first and a later one, then a choice."""
        opt_state, differentiated = inputs.opt_state, inputs.are_differentiated()

        def run(inputs: Inputs, is_first: bool) -> Result:
            params = {key: p.clone() for key, p in inputs.params.items()}
            with TensorsOnly(list(params.values()), differentiated=differentiated):
                started = [] if is_first else list(params)
                return self._run(params, inputs, started, is_first=is_first, read=False)

        # `vmap` and `grad` cannot follow every operation in place.
        pure = torch.func.functionalize(run) if keeps_history() else run
        first, later = pure(inputs, True), pure(inputs, False)
        params, state, started = {}, {}, {}
        for key, has_started in opt_state["started"].items():
            params[key] = torch.where(has_started, later.params[key], first.params[key])
            old = opt_state["state"][key]
            state[key] = _chosen(has_started, later.state.get(key, old), first.state.get(key, old))
            started[key] = has_started | (key in first.state)
        shared = _chosen(opt_state["count"] > 0, later.shared, first.shared)
        count = opt_state["count"] + 1
        return params, {"count": count, "started": started, "state": state, "shared": shared}

    def _run(
        self, params: Tensors, inputs: Inputs, started: Sequence[str], *, is_first: bool, read: bool
    ) -> Result:
        optimizer = self.builder.build(list(params.values()))
        set_numbers = self.builder.setter(optimizer)
        tracked, kept = OptimizerState(optimizer), self.shared.keys()
        for key in started:
            entries = self.specs[key].unpack(inputs.opt_state["state"][key], read=read)
            tracked.restore(params[key], entries)
        if not is_first:
            tracked.restore_shared(self.shared.unpack(inputs.opt_state["shared"], read=read))
        set_numbers([float(x) if read else x.clone() for x in inputs.numbers])
        before = named({key: x for key, x in tracked.shared().items() if key not in kept})

        take_step(optimizer, params, inputs.grads)

        shared = tracked.shared()
        for name, leaf in named({key: x for key, x in shared.items() if key not in kept}).items():
            if not is_same(before.get(name), leaf):
                raise UnfitState(f"it changes its {name}, which its first updates left alone")
        state: dict[str, Tensors] = {}
        for key, p in params.items():
            entries, spec = tracked.of(p), self.specs[key]
            if not spec.misfit(entries) or (entries and key in inputs.grads):
                state[key] = spec.pack(entries, p.device)
        entries = {key: x for key, x in shared.items() if key in kept}
        return Result(dict(params), state, self.shared.pack(entries, device_of(params.values())))


def take_step(optimizer: Optimizer, params: Tensors, grads: Tensors) -> None:
    for key, p in params.items():
        p.grad = grads[key].clone() if key in grads else None  # Some classes write into it.
        if isinstance(optimizer, SparseAdam) and key in grads:
            p.grad = grads[key].to_sparse(1)
    with torch.no_grad():
        optimizer.step()


def _chosen(condition: Tensor, new: Tensors, old: Tensors) -> dict[str, Tensor]:
    return {name: torch.where(condition, new[name], old[name]) for name in new}
