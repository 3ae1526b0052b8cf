"""An update that cannot be traced, as one operation that a compiled graph calls as it is."""

import hashlib
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fstep.core import Tensors
from fstep.core.messages import FallbackWarning
from fstep.transforms.from_torch.functional import FunctionalOptimizer, Inputs, OptState

_KNOWN: "weakref.WeakValueDictionary[str, CustomOp]" = weakref.WeakValueDictionary()


class CustomOp:
    """An optimizer's update as a custom operation, under a name that a graph can hold."""

    def __init__(self, functional: FunctionalOptimizer, params: Tensors, reason: str) -> None:
        self.functional, self.reason, self.has_warned = functional, reason, False
        self.keys = list(params)
        self.slots = {
            key: list(spec.zeros(torch.device("meta"))) for key, spec in functional.specs.items()
        }
        self.shared = list(functional.shared.zeros(torch.device("meta")))
        # The name is the same in every process, so that the compiler's disk cache is hit.
        digest = hashlib.sha256(repr((functional.builder, self.slots)).encode()).hexdigest()
        self.name = f"{functional.builder.name}-{digest[:12]}"
        while self.name in _KNOWN:
            self.name += "+"
        _KNOWN[self.name] = self

    def __call__(self, inputs: Inputs) -> tuple[Tensors, OptState]:
        reached = [i for i, key in enumerate(self.keys) if key in inputs.grads]
        grads = [inputs.grads[self.keys[i]] for i in reached]
        state = self.flatten(inputs.params, inputs.opt_state)
        return self.unflatten(iter(_update(self.name, reached, state, grads, list(inputs.numbers))))

    def flatten(self, params: Tensors, opt_state: Any) -> list[Tensor]:
        flat = [opt_state["count"], *(opt_state["shared"][name] for name in self.shared)]
        for key in self.keys:
            flat += [params[key], opt_state["started"][key]]
            flat += [opt_state["state"][key][name] for name in self.slots[key]]
        return flat

    def unflatten(self, flat: Iterator[Tensor]) -> tuple[Tensors, OptState]:
        opt_state: OptState = {"count": next(flat), "started": {}, "state": {}}
        opt_state["shared"], params = {name: next(flat) for name in self.shared}, {}
        for key in self.keys:
            params[key], opt_state["started"][key] = next(flat), next(flat)
            opt_state["state"][key] = {name: next(flat) for name in self.slots[key]}
        return params, opt_state


@torch.library.custom_op("fstep_optimizers::update", mutates_args=())
def _update(
    name: str, reached: list[int], state: list[Tensor], grads: list[Tensor], numbers: list[Tensor]
) -> list[Tensor]:
    op = _KNOWN[name]
    params, opt_state = op.unflatten(iter(state))
    named = {op.keys[i]: grad for i, grad in zip(reached, grads, strict=True)}
    inputs = Inputs(params, named, opt_state, numbers)
    results = op.flatten(*op.functional.with_numbers(inputs))
    # An operation's results share no memory, and have the strides that were promised.
    return [torch.empty_like(old).copy_(new) for old, new in zip(state, results, strict=True)]


@_update.register_fake
def _traced(name: str, reached: list[int], state: list[Tensor], *rest: Any) -> list[Tensor]:
    op = _KNOWN[name]
    if not (op.has_warned or state[0].is_meta):
        op.has_warned = True
        warnings.warn(
            f"{op.functional.builder.name} cannot be traced ({op.reason}), so it runs outside "
            "the compiled kernels and waits for the device. The rest of the step is compiled.",
            FallbackWarning,
            stacklevel=2,
        )
    return [torch.empty_like(tensor) for tensor in state]


@_update.register_vmap
def _mapped(
    info: Any, dims: Any, name: str, reached: list[int], *lists: Sequence[Tensor]
) -> tuple[list[Tensor], list[int]]:
    def member(index: int) -> list[Tensor]:
        def row(x: Tensor, dim: int | None) -> Tensor:
            return x if dim is None else x.select(dim, index)

        parts = [list(map(row, xs, ds or ())) for xs, ds in zip(lists, dims[2:], strict=True)]
        return _update(name, reached, *parts)

    results = [torch.stack(x) for x in zip(*map(member, range(info.batch_size)), strict=True)]
    return results, [0] * len(results)
