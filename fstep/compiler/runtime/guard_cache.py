"""The graphs for calls that differ only in their shapes and in their leaves' values."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from fstep.compiler.capture.arguments import Kind, Plan, kind_of, sizes_of
from fstep.compiler.capture.branches import Path
from fstep.compiler.capture.ragged import ragged_sizes
from fstep.compiler.errors import NotCompiled
from fstep.compiler.runtime.executable import Executable
from fstep.compiler.runtime.shape_history import ShapeHistory
from fstep.core.shapes import compiled_shapes
from fstep.core.state import TrainState

_MOST_REMEMBERED = 4096

# A graph, and its inputs that are neither in the state nor in the call's leaves.
Ready = tuple[Executable, list[Any]]


class GuardCache:
    """The graphs for one structure of call, by shape.

    Args:
        name: The function's, by which a checkpoint knows it.

    Attributes:
        plan: The plan without symbols. It pins more leaves as traces turn out to need them.
        failure: Why there will be no more graphs here, if so.
        changed: The value from outside the arguments that last made a graph useless, if any.
        is_too_ragged: Whether the graph that was last asked for is not worth compiling.
        rng: That of the run whose checkpoints have the history.
    """

    def __init__(self, leaves: Sequence[Any], name: str, exact_shapes: int) -> None:
        self.failure: NotCompiled | None = None
        self.changed: str | None = None
        self.is_too_ragged = False
        self.rng: Any = None
        self.plan = Plan([kind_of(leaf) for leaf in leaves])
        places = sizes_of(leaves, self.plan.kinds)
        dims = "".join("n" if dim is None else str(dim) for _, dim in places)
        types = [(getattr(leaf, "dtype", None), getattr(leaf, "ndim", None)) for leaf in leaves]
        self.history = ShapeHistory(f"{name} {dims}", exact_shapes, types)
        self._graphs: dict[int, list[tuple[Executable, Any]]] = defaultdict(list)
        self._met: set[Any] = set()
        self._found: dict[Any, list[Ready]] = {}
        self._tensors = self.plan.positions(Kind.TENSOR)
        self._arrays = self.plan.positions(Kind.ARRAY)
        self._integers = self.plan.positions(Kind.INTEGER)

    def follow(self, state: TrainState) -> None:
        """Share the history with the run that this state belongs to."""
        self.history.share_with(compiled_shapes(state))
        self.rng = state.rng

    def find(self, leaves: Sequence[Any]) -> Ready | None:
        """A graph that has served these shapes before, and for which nothing else has moved."""
        for executable, symbols in self._found.get(self._key(leaves), ()):  # The oldest first.
            if (tensors := executable.guards.now()) is not None:
                return executable, symbols + tensors
        return None

    def put_last(self, leaves: Sequence[Any], executable: Executable) -> None:
        """The call has gone another way than this graph, and so may the next."""
        key = self._key(leaves)
        self._found[key] = sorted(self._found.get(key, ()), key=lambda x: x[0] is executable)

    def search(
        self, leaves: Sequence[Any], compile: Callable[[Plan], Executable], missed: Container[Path]
    ) -> Ready:
        """The oldest graph that may serve the call. Those that are missing are compiled."""
        sizes, self.changed = sizes_of(leaves, self.plan.kinds), None
        for position, symbols, hints, lists in self.history.candidates(sizes):
            plan = replace(self.plan, symbols=symbols, hints=hints, lists=lists)
            executable = self._compiled(position, leaves, missed) or self._add(
                position, leaves, self._compile(position, plan, compile)
            )
            values = executable.plan.symbolic_sizes(sizes)
            if executable.admits(values):
                break
        if len(self._found) < _MOST_REMEMBERED:
            known = self._found.setdefault(self._key(leaves), [])
            known += [] if (executable, values) in known else [(executable, values)]
        guards = executable.guards
        return executable, [*values, *(guards.tensors_now() or guards.tensors)]

    def give_up(self, failure: NotCompiled) -> None:
        """Drop all graphs, since one of them is wrong, and compile no more."""
        self.failure, self._found = failure, {}
        self._graphs.clear()

    def drop_branches_at(self, lines: Container[str]) -> None:
        """Drop the graphs that check a branch at one of these lines."""
        for graphs in (*self._graphs.values(), *self._found.values()):
            graphs[:] = [x for x in graphs if not any(line in lines for line, _ in x[0].path)]

    def meet(self, leaves: Sequence[Any]) -> bool:
        """Remember shapes that have no graph, and say whether they are new."""
        count = len(self._met)
        self._met |= {self._key(leaves)} if count < _MOST_REMEMBERED else set()
        return len(self._met) > count

    def _compiled(
        self, position: int, leaves: Sequence[Any], missed: Container[Path]
    ) -> Executable | None:
        """The graph at a place in the history. Those that will never serve again are dropped."""
        for executable, fixed in list(self._graphs[position]):
            if executable.path in missed or self._fixed(leaves, executable.plan) != fixed:
                continue
            guards = executable.guards
            if guards.now() is not None or (changed := guards.change()) is None:
                return executable
            self.changed = changed
            if not guards.may_hold_again():
                self._graphs[position].remove((executable, fixed))
                for found in self._found.values():
                    found[:] = [ready for ready in found if ready[0] is not executable]
        return None

    def _compile(
        self, position: int, plan: Plan, compile: Callable[[Plan], Executable]
    ) -> Executable:
        self.is_too_ragged = self.history.is_too_ragged(position)
        with ragged_sizes() if plan.lists else nullcontext():
            return compile(plan)

    def _add(self, position: int, leaves: Sequence[Any], executable: Executable) -> Executable:
        plan = executable.plan
        if plan.pinned != self.plan.pinned:
            self.plan, self._found = Plan(plan.kinds, plan.pinned), {}
        if position == len(self.history):
            self.history.add(sizes_of(leaves, plan.kinds))
        self._graphs[position].append((executable, self._fixed(leaves, plan)))
        return executable

    def _key(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        key: list[Any] = []
        for position in self._tensors:
            key += (leaves[position].shape, leaves[position].stride())
        for position in self._arrays:
            key.append(np.shape(leaves[position]))
        for position in self._integers:
            key.append(leaves[position])
        for position in self.plan.pinned:
            key.append(leaves[position])
        return tuple(key)

    def _fixed(self, leaves: Sequence[Any], plan: Plan) -> Any:
        """All that a graph was compiled for, apart from its symbols."""
        symbolic = {place for places in plan.symbols for place in places}
        sizes = [n for place, n in sizes_of(leaves, plan.kinds).items() if place not in symbolic]
        strides = [leaves[i].stride() for i in self._tensors if i not in plan.reshaped()]
        return sizes, strides, [leaves[position] for position in plan.pinned]
