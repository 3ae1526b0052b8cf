"""The graphs for calls that differ only in their shapes and in their leaves' values."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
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
        changed: The value from outside the arguments that last made a graph useless, if any.
    """

    def __init__(self, leaves: Sequence[Any]) -> None:
        self.failure: NotCompiled | None = None
        self.changed: str | None = None
        self._symbolic: list[tuple[Executable, Any]] = []
        self._met: set[Any] = set()
        self._history: list[dict[Place, int]] = []
        self._exact: list[dict[Place, int]] = []
        self.plan = Plan([kind_of(leaf) for leaf in leaves])
        self._found: dict[Any, list[Ready]] = {}
        self._tensors = self.plan.positions(Kind.TENSOR)
        self._arrays = self.plan.positions(Kind.ARRAY)
        self._integers = self.plan.positions(Kind.INTEGER)

    def find(self, leaves: Sequence[Any]) -> Ready | None:
        """A graph that has served these shapes before, and for which nothing else has moved."""
        for executable, symbols in self._found.get(self._key(leaves), ()):  # The oldest first.
            if (tensors := executable.guards.now()) is not None:
                return executable, symbols + tensors
        return None

    def search(self, leaves: Sequence[Any]) -> Ready | None:
        """Any graph that can serve the call. Those that never will again are dropped."""
        key, self.changed = self._key(leaves), None
        known = self._found.get(key, [])
        for ready in [*known, *self._match_symbolic(leaves)]:
            executable, symbols = ready
            if (changed := executable.guards.change()) is None:
                if ready not in known and len(self._found) < _MOST_REMEMBERED:
                    self._found[key] = [*known, ready]
                return executable, symbols + (executable.guards.tensors_now() or [])
            self.changed = changed
            if not executable.guards.may_hold_again():
                self._discard(executable)
        return None

    def had_own_graph(self, leaves: Sequence[Any]) -> bool:
        """Whether these sizes have had a graph for them alone, before a value changed."""
        return self.changed is not None and sizes_of(leaves, self.plan.kinds) in self._exact

    def give_up(self, failure: NotCompiled) -> None:
        """Drop all graphs, since one of them is wrong, and compile no more."""
        self.failure, self._found, self._symbolic = failure, {}, []

    def meet(self, leaves: Sequence[Any]) -> bool:
        """Remember shapes that have no graph, and say whether they are new."""
        count = len(self._met)
        self._met |= {self._key(leaves)} if count < _MOST_REMEMBERED else set()
        return len(self._met) > count

    def _match_symbolic(self, leaves: Sequence[Any]) -> Iterator[Ready]:
        """The graphs with symbolic sizes whose guards hold for these shapes."""
        sizes = sizes_of(leaves, self.plan.kinds) if self._symbolic else {}
        for executable, fixed in self._symbolic:
            values = [{sizes[place] for place in places} for places in executable.plan.symbols]
            is_ambiguous = any(len(candidates) > 1 for candidates in values)
            if is_ambiguous or self._fixed(leaves, executable.plan) != fixed:
                continue
            if executable.admits(symbols := [candidates.pop() for candidates in values]):
                yield executable, symbols

    def add(self, leaves: Sequence[Any], executable: Executable) -> Ready:
        plan, sizes = executable.plan, sizes_of(leaves, self.plan.kinds)
        if plan.pinned != self.plan.pinned:
            self.plan, self._found = replace(plan, symbols=()), {}
        self._history.append(sizes)
        if plan.symbols:
            self._symbolic.append((executable, self._fixed(leaves, plan)))
        else:
            self._exact.append(sizes)
        symbols = [sizes[places[0]] for places in plan.symbols]
        self._found.setdefault(self._key(leaves), []).append((executable, symbols))
        return executable, [*symbols, *executable.guards.tensors]

    def _discard(self, executable: Executable) -> None:
        for found in self._found.values():
            found[:] = [ready for ready in found if ready[0] is not executable]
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
