"""The loop of a scan: taking each iteration's batch out, and stacking the outputs."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fstep.core import describe, listing, nest, tree
from fstep.core.history import in_differentiated_loss
from fstep.core.internals import func_transforms, is_differentiated
from fstep.core.state import TrainState
from fstep.core.tracing import current_tracer, loops_cut_short
from fstep.step.base import outside_dynamo


@dataclass(frozen=True)
class ScanLoop:
    """A function that calls `body` for each entry of the batches, or `length` times for all."""

    body: Callable[..., Any]
    length: int | None

    def __call__(self, state: TrainState, batches: Any) -> tuple[TrainState, Any]:
        if torch.compiler.is_dynamo_compiling():
            return outside_dynamo("a scan", self, state, batches)
        length, tracer = self.length_of(batches), current_tracer()
        is_rolled = (tracer is not None or loops_cut_short.get()) and _can_roll(state, batches)
        if is_rolled and tracer is not None:
            scanned = [] if self.length else [x for x in nest.tensors_of(batches) if x.ndim]

            def body(state: TrainState, entries: Sequence[Tensor]) -> tuple[TrainState, Any]:
                batch = batches if self.length else _with_entries(batches, entries)
                state, outputs = state_and_outputs(self.body(state, batch))
                return state, nest.map_leaves(_as_tensor, outputs)

            return tracer.loop(body, state, scanned, length)
        rows = []
        for index in range(1 if is_rolled else length):
            state, outputs = state_and_outputs(self.body(state, self.batch_at(batches, index)))
            rows.append(outputs)
        return state, joined(torch.stack, rows * length if is_rolled else rows)

    def length_of(self, batches: Any) -> int:
        """The number of iterations."""
        if self.length is not None:
            return self.length
        sizes = {name: len(x) for name, x in nest.named_leaves(batches, "batches") if is_scanned(x)}
        first, *others = list(sizes.values()) or [0]
        if first == 0 or any(size != first for size in others):
            found = sizes and listing(f"{name} has {size}" for name, size in sizes.items())
            raise ValueError(
                "Each tensor in the batches of a scan needs an entry for each call along dimension "
                f"0, but {found or 'there is none'}. To give all calls the same, pass length=..."
            )
        return first

    def batch_at(self, batches: Any, index: int) -> Any:
        """The batch of one iteration."""
        if self.length is not None:
            return batches
        return nest.map_leaves(lambda x: x[index] if is_scanned(x) else x, batches)


def is_scanned(leaf: Any) -> bool:
    """Whether a leaf of the batches has an entry for each iteration."""
    return isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 0


def state_and_outputs(result: Any) -> tuple[TrainState, Any]:
    if not (type(result) is tuple and len(result) == 2 and isinstance(result[0], TrainState)):
        raise TypeError(
            f"The function of a scan must return (state, outputs), not {describe(result)}. "
            "With no outputs, return (state, None)."
        )
    return result


def joined(join: Callable[[list[Tensor]], Tensor], parts: Sequence[Any]) -> Any:
    """The outputs of several iterations, or stretches of them, with `join` of each leaf's."""
    named = [dict(nest.named_leaves(part, "outputs")) for part in parts]
    if other := next((each for each in named if each.keys() != named[0].keys()), None):
        raise ValueError(
            "The outputs of a scan's function must have the same structure each time, but "
            f"{listing(sorted(other.keys() ^ named[0].keys()))} comes and goes."
        )
    columns: Any = ([_as_tensor(each[name]) for each in named] for name in named[0])
    return nest.with_leaves(parts[0], (None if c[0] is None else join(c) for c in columns))


def _as_tensor(leaf: Any) -> Tensor | None:
    if leaf is None or isinstance(leaf, Tensor):
        return leaf
    if isinstance(leaf, numbers.Number | np.ndarray | np.generic):
        return torch.as_tensor(leaf, device="cpu")
    raise TypeError(f"The outputs of a scan are tensors and numbers, unlike {describe(leaf)}.")


def _with_entries(batches: Any, entries: Sequence[Tensor]) -> Any:
    remaining = iter(entries)
    return nest.map_tensors(lambda x: next(remaining) if x.ndim else x, batches)


def _can_roll(state: TrainState, batches: Any) -> bool:
    """Whether a graph may hold the loop as one operation. A gradient needs every iteration's."""
    leaves = [leaf for _, leaf in nest.named_leaves(batches)] + tree.leaves(state)
    if any(not isinstance(leaf, Tensor) and is_scanned(leaf) for leaf in leaves):
        return False
    is_tracked = any(isinstance(x, Tensor) and is_differentiated(x) for x in leaves)
    return set(func_transforms()) <= {"Vmap"} and not (in_differentiated_loss() or is_tracked)
