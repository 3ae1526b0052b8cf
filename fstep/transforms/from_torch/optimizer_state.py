"""What a torch optimizer remembers between updates, and how that becomes tensors.

Most of it is in `optimizer.state[p]`. But classes also count in their groups, in attributes, and
in optimizers that they wrap.
"""

import numbers
from collections import deque
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from fstep.core import Tensors, describe, listing, nest
from fstep.core.numerics import finest_float, scalar

Table = MutableMapping[Any, Any]

_STRUCTURE = ("params", "state", "param_groups", "defaults")
_CONSTANTS = (type(None), str, torch.dtype, torch.device)


class UnfitState(ValueError):
    """An optimizer remembers something that a `TrainState` cannot hold."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"from_torch cannot keep this optimizer's state: {reason}. A state is a fixed set of "
            "tensors and numbers, which must be complete after the first update."
        )


class OptimizerState:
    """A view of one optimizer's memory: that of each parameter, and that which they share."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._states: dict[str, Table] = {}
        self._tables: dict[str, Table] = {}
        for prefix, part in parts_of(optimizer).items():
            groups = {f"param_groups.{i}.": group for i, group in enumerate(part.param_groups)}
            tables: dict[str, Table] = {"": vars(part), "state.": part.state, **groups}
            for name, table in tables.items():
                if not any(table is known for known in self._tables.values()):
                    self._tables[prefix + name] = table
                    if table is part.state:
                        self._states[prefix] = table

    def of(self, p: Tensor) -> dict[tuple[str, Any], Any]:
        """One parameter's entries, by (table, key)."""
        states = self._states.items()
        return {(name, key): x for name, state in states for key, x in state.get(p, {}).items()}

    def restore(self, p: Tensor, entries: Mapping[tuple[str, Any], Any]) -> None:
        for (name, key), value in entries.items():
            self._states[name][p][key] = value

    def shared(self) -> dict[tuple[str, Any], Any]:
        """All the other entries, options too, by (table, key)."""
        return {
            (name, key): value
            for name, table in self._tables.items()
            for key, value in table.items()
            if not (isinstance(key, Tensor) or key in _STRUCTURE or isinstance(value, Optimizer))
        }

    def restore_shared(self, entries: Mapping[tuple[str, Any], Any]) -> None:
        for (name, key), value in entries.items():
            self._tables[name][key] = value


class StateSpec:
    """The structure of some entries. Its tensors and Python numbers are the ones with values."""

    def __init__(self, entries: Mapping[tuple[str, Any], Any]) -> None:
        self._outline = nest.map_tensors(lambda t: t.detach().to("meta"), dict(entries))
        self._leaves = named(self._outline)
        for name, leaf in self._leaves.items():
            if not (has_value(leaf) or isinstance(leaf, _CONSTANTS) or callable(leaf)):
                raise UnfitState(f"its {name} is {describe(leaf)}")

    def keys(self) -> list[tuple[str, Any]]:
        return list(self._outline)

    def zeros(self, device: torch.device) -> dict[str, Tensor]:
        return {
            name: torch.zeros_like(x, device=device)
            if isinstance(x, Tensor)
            else scalar(0.0, device)
            for name, x in self._leaves.items()
            if has_value(x)
        }

    def misfit(self, entries: Mapping[tuple[str, Any], Any]) -> str | None:
        """Why these entries do not have this form, if they do not."""
        found = named(entries)
        if odd := sorted(found.keys() ^ self._leaves.keys()):
            return f"it has {listing(odd)} after some updates only"
        for name, new in found.items():
            old = self._leaves[name]
            if has_value(old) and has_value(new):
                fits = getattr(old, "shape", ()) == getattr(new, "shape", ())
            else:
                fits = (callable(old) and callable(new)) or (type(old) is type(new) and old == new)
            if not fits:
                return f"its {name} changes between {describe(old)} and {describe(new)}"
        return None

    def pack(
        self, entries: Mapping[tuple[str, Any], Any], device: torch.device
    ) -> dict[str, Tensor]:
        if reason := self.misfit(entries):
            raise UnfitState(reason)
        found, packed = named(entries), {}
        for name, old in self._leaves.items():
            if has_value(old):
                new = found[name] if isinstance(found[name], Tensor) else float(found[name])
                dtype = old.dtype if isinstance(old, Tensor) else finest_float(device)
                packed[name] = scalar(new, device).to(dtype)
        return packed

    def unpack(self, packed: Tensors, *, read: bool) -> dict[tuple[str, Any], Any]:
        """Entries with copies of the tensors. Python numbers are `read`, or else stay tensors."""
        names = iter(self._leaves)

        def leaf(old: Any) -> Any:
            name = next(names)
            if not has_value(old):
                return old
            if isinstance(old, Tensor) or not read:
                return packed[name].clone()
            value = float(packed[name])
            return type(old)(value) if value.is_integer() else value

        return nest.map_leaves(leaf, self._outline)


def parts_of(optimizer: Optimizer) -> dict[str, Optimizer]:
    """An optimizer and those that it wraps, by the prefixes of their entries' names."""
    found = [("", optimizer)]
    for prefix, part in found:  # The list grows as it is walked.
        for name, value in vars(part).items():
            if isinstance(value, Optimizer) and all(value is not known for _, known in found):
                found.append((f"{prefix}{name}.", value))
    return dict(found)


def named(entries: Mapping[tuple[str, Any], Any]) -> dict[str, Any]:
    """The leaves of some entries, by dotted names such as "exp_avg" and "param_groups.0.step"."""
    return dict(pair for (table, key), x in entries.items() for pair in _leaves(f"{table}{key}", x))


def _leaves(name: str, node: Any) -> Iterator[tuple[str, Any]]:
    items = nest.children(node)
    if items is None:
        yield name, node
        return
    for key, child in items.items():
        if isinstance(key, Tensor):
            raise UnfitState(f"its {name} is keyed by tensors, as only `state` may be")
        yield from _leaves(f"{name}.{key}", child)


def has_value(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | numbers.Real)


def hides_values(leaf: Any) -> bool:
    """Whether an object that is no container to fstep looks as if it held some of the memory."""
    if isinstance(leaf, deque | np.ndarray | torch.Generator):
        return True
    if isinstance(leaf, Tensor) or callable(leaf):
        return False
    inside = nest.named_leaves(getattr(leaf, "__dict__", None))
    return any(isinstance(value, Tensor) for _, value in inside)


def is_same(old: Any, new: Any) -> bool:
    """Whether a leaf is still the same number, or the same object."""
    return old is new or (
        isinstance(old, numbers.Real | str) and type(old) is type(new) and old == new
    )
