"""The graphs for calls that differ only in their shapes and in their leaves' values."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fstep.compiler.capture.arguments import Kind, Place, Plan, kind_of, sizes_of
from fstep.compiler.errors import NotCompiled
from fstep.compiler.runtime.executable import Executable

_MOST_REMEMBERED = 4096

# A graph, and its inputs that are neither in the state nor in the call's leaves.
Ready = tuple[Executable, list[Any]]


class GuardCache:
    """The graphs for one structure of call, by shape, with a record of the sizes that have varied.

    Attributes:
        plan: The plan without symbols. It pins more leaves as traces turn out to need them.
        failure: Why there will be no more graphs here, if so.
    """

    def __init__(self, leaves: Sequence[Any]) -> None:
        self.failure: NotCompiled | None = None
        self._symbolic: list[tuple[Executable, Any]] = []
        self._met: set[Any] = set()
        self._history: list[dict[Place, int]] = []
        self.plan = Plan([kind_of(leaf) for leaf in leaves])
        self._found: dict[Any, Ready] = {}
        self._tensors = self.plan.positions(Kind.TENSOR)
        self._arrays = self.plan.positions(Kind.ARRAY)
        self._integers = self.plan.positions(Kind.INTEGER)

    def find(self, leaves: Sequence[Any]) -> Ready | None:
        """The graph that has served these shapes before, if the closed-over tensors still fit."""
        return self._with_closure(self._found.get(self._key(leaves)))

    def find_symbolic(self, leaves: Sequence[Any]) -> Ready | None:
        """A graph with symbolic sizes whose guards hold for these shapes."""
        if not self._symbolic:
            return None
        return self._with_closure(self._match_symbolic(self._key(leaves), leaves))

    def meet(self, leaves: Sequence[Any]) -> bool:
        """Remember shapes that have no graph, and say whether they are new."""
        count = len(self._met)
        self._met |= {self._key(leaves)} if count < _MOST_REMEMBERED else set()
        return len(self._met) > count

    def _with_closure(self, found: Ready | None) -> Ready | None:
        if found is None or found[0].closed_over is None:
            return found
        if (tensors := found[0].closed_over.now()) is None:
            self._discard(found[0])
            return None
        return found[0], [*found[1], *tensors]

    def _match_symbolic(self, key: Any, leaves: Sequence[Any]) -> Ready | None:
        sizes = sizes_of(leaves, self.plan.kinds)
        for executable, fixed in self._symbolic:
            values = [{sizes[place] for place in places} for places in executable.plan.symbols]
            is_ambiguous = any(len(candidates) > 1 for candidates in values)
            if is_ambiguous or self._fixed(leaves, executable.plan) != fixed:
                continue
            if executable.admits(symbols := [candidates.pop() for candidates in values]):
                if len(self._found) < _MOST_REMEMBERED:
                    self._found[key] = executable, symbols
                return executable, symbols
        return None

    def add(self, leaves: Sequence[Any], executable: Executable) -> Ready:
        plan, sizes = executable.plan, sizes_of(leaves, self.plan.kinds)
        if plan.pinned != self.plan.pinned:
            self.plan, self._found = replace(plan, symbols=()), {}
        self._history.append(sizes)
        if plan.symbols:
            self._symbolic.append((executable, self._fixed(leaves, plan)))
        symbols = [sizes[places[0]] for places in plan.symbols]
        self._found[self._key(leaves)] = executable, symbols
        closed_over = executable.closed_over.tensors if executable.closed_over else ()
        return executable, [*symbols, *closed_over]

    def _discard(self, executable: Executable) -> None:
        self._found = {k: found for k, found in self._found.items() if found[0] is not executable}
        self._symbolic = [entry for entry in self._symbolic if entry[0] is not executable]

    def symbolic_plan(self, leaves: Sequence[Any]) -> Plan:
        """A symbol for each size that has varied. Sizes that always agreed share one."""
        sizes = sizes_of(leaves, self.plan.kinds)
        groups: dict[tuple[int, ...], list[Place]] = defaultdict(list)
        for place, size in sizes.items():
            history = (*(earlier[place] for earlier in self._history), size)
            if len(set(history)) > 1 and size > 1:  # 0 and 1 broadcast, and need their own graph.
                groups[history].append(place)
        return replace(self.plan, symbols=list(groups.values()))

    def _key(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        key: list[Any] = []
        for position in self._tensors:
            key += (leaves[position].shape, leaves[position].stride())
        for position in self._arrays:
            key.append(leaves[position].shape)
        for position in self._integers:
            key.append(leaves[position])
        for position in self.plan.pinned:
            key.append(leaves[position])
        return tuple(key)

    def _fixed(self, leaves: Sequence[Any], plan: Plan) -> Any:
        """All that a symbolic graph was compiled for, apart from its symbols."""
        symbolic = {place for places in plan.symbols for place in places}
        sizes = [n for place, n in sizes_of(leaves, plan.kinds).items() if place not in symbolic]
        strides = [leaves[i].stride() for i in self._tensors if i not in plan.reshaped()]
        return sizes, strides, [leaves[position] for position in plan.pinned]
