"""Dividing a graph of elementwise operations and reductions among a few launches.

The tasks of one launch run in any order, so one cannot read what another stores. A value waits for
the next launch if it needs a reduction's result, or a scalar for each of its entries. Other values
are computed again by each task that needs them, which is cheaper than a trip through memory.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fstep.compiler.passes.alias_analysis import AliasAnalysis

from .operations import (
    Concatenation,
    Elementwise,
    Fill,
    Operation,
    Reduction,
    is_uniform,
    is_view,
    operation_of,
)

# Scalars that meet in one launch become one task. Beyond so many, one would hold all the leaves.
_FEW = 8

BLOCK = 1024  # Entries at a time, and the most programs of a task: their results are one block.


class Address(NamedTuple):
    """An entry in memory: of a node's value, of its partial results, or of a copy in waiting."""

    node: fx.Node
    offset: int = 0
    role: str = "value"


class Read(NamedTuple):
    """`size` entries from `place` on."""

    place: Address
    size: int


@dataclass
class Write:
    """`size` entries of a node, or of a place, go to `target`. So do a reduction's partial sums."""

    source: fx.Node | Address
    target: Address
    size: int
    launch: int
    computed: set[fx.Node] = field(default_factory=set)
    reads: set[Read] = field(default_factory=set)


Task = Sequence[Write]  # They have one size, and share a loop.


class LaunchPlan:
    """The launches for a graph, which may end in `copy_`s into its inputs.

    Attributes:
        launches: The tasks of each. No input is overwritten before the last that reads one.
    """

    def __init__(self, graph: fx.Graph, aliases: AliasAnalysis, device: torch.device) -> None:
        self._aliases = aliases
        self._outlines: dict[fx.Node, Any] = {}
        writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        self.order = {node: position for position, node in enumerate(graph.nodes)}
        self.operations: dict[fx.Node, Operation] = {
            node: found for node in graph.nodes if (found := operation_of(node, device))
        }
        self.has_writes = bool(writes)
        self._has_few_reductions = sum(map(self._is_reduction, self.operations)) <= _FEW
        scalars = [node for node in self.operations if _size(node) == 1]
        self._scalar_users = Counter(self.place(x).node for n in scalars for x in self._operands(n))
        self._launch: dict[fx.Node, int] = {}
        for node in self.operations:
            self._launch[node] = self._earliest(node)

        outputs: Any = graph.output_node().args[0]
        results = [base for node in outputs if (base := self.place(node).node) in self.operations]
        ends = [self._ready(node.args[1], _size(node)) for node in writes]
        last = max([*ends, *map(self._launch.__getitem__, results)], default=0)
        stores = [Write(n.args[1], Address(n.args[0]), _size(n), last) for n in writes]
        self._add_what_they_need(stores, results, last)
        self._delay_hazards(stores, stores[: len(writes)])
        by_launch = [[s for s in stores if s.launch == launch] for launch in range(last + 2)]
        self.launches = [self._tasks(found) for found in by_launch if found]

    def place(self, node: fx.Node) -> Address:
        """Where the first entry of a node's value lies, in a node that is no view."""
        base: Any = node
        while is_view(base):
            base = base.args[0]
        return Address(base, 0 if base is node else int(self._outline(node).storage_offset()))

    def is_computed(self, operand: fx.Node, size: int, launch: int) -> bool:
        """Whether a task computes the operand itself, and does not load it."""
        base = self.place(operand).node
        if isinstance(self.operations.get(base), Fill):
            return True
        return self._can_inline(operand, size) and (size > 1 or self._launch[base] == launch)

    def terms_of(self, reduction: fx.Node) -> Address:
        """The one block that gives a reduction's result: a short stack, or its partial results."""
        operand = reduction.all_input_nodes[0]
        is_stack = isinstance(self.operations.get(operand), Concatenation)
        is_short = is_stack and _size(operand) <= BLOCK
        return Address(operand) if is_short else Address(reduction, 0, "partials")

    def _outline(self, node: fx.Node) -> Any:
        if node not in self._outlines:
            if is_view(node):
                args, kwargs = fx.map_arg((node.args, node.kwargs), self._outline)
                self._outlines[node] = node.target(*args, **kwargs)  # type: ignore[operator]
            else:
                x: Tensor = node.meta["val"]
                self._outlines[node] = torch.empty_strided(x.shape, x.stride(), device="meta")
        return self._outlines[node]

    def _is_reduction(self, node: fx.Node) -> bool:
        return isinstance(self.operations.get(node), Reduction)

    def _can_inline(self, operand: fx.Node, size: int) -> bool:
        base = self.place(operand).node
        operation = self.operations.get(base)
        if not isinstance(operation, Elementwise | Reduction) or _size(base) != size:
            return False
        if size > 1:
            return not is_uniform(operand)
        is_one_of_many = isinstance(operation, Reduction) and not (
            self._has_few_reductions
            or isinstance(self.operations.get(operation.operand), Concatenation)
        )
        return self._scalar_users[base] <= _FEW and not is_one_of_many

    def _ready(self, operand: fx.Node, size: int) -> int:
        """The first launch in which a task of this size can have the operand."""
        base = self.place(operand).node
        if base not in self.operations or isinstance(self.operations[base], Fill):
            return 0
        return self._launch[base] + (not self._can_inline(operand, size))

    def _earliest(self, node: fx.Node) -> int:
        operation = self.operations[node]
        if isinstance(operation, Reduction):
            ready = self._ready(operation.operand, _size(operation.operand))
            return ready + (self.terms_of(node).role == "partials")
        if isinstance(operation, Concatenation):
            return max(map(self._launch_of_piece, operation.pieces))
        return max((self._ready(x, _size(node)) for x in self._operands(node)), default=0)

    def _launch_of_piece(self, piece: fx.Node) -> int:
        """The task that computes a piece stores it as well."""
        return (
            self._launch[piece] if self._is_reduction(piece) else self._ready(piece, _size(piece))
        )

    def _operands(self, node: fx.Node) -> list[fx.Node]:
        operation = self.operations[node]
        operands = operation.operands if isinstance(operation, Elementwise) else ()
        return [operand for operand in operands if isinstance(operand, fx.Node)]

    def _add_what_they_need(
        self, stores: list[Write], results: Sequence[fx.Node], last: int
    ) -> None:
        wanted = {Address(node) for node in results}
        stores += [
            store for node in dict.fromkeys(results) for store in self._stores(Address(node))
        ]
        loaded: set[fx.Node] = set()
        for store in stores:  # The list grows on the way.
            self._trace_back(store)
            for (node, _, role), _ in sorted(store.reads, key=lambda r: self.order[r.place.node]):
                loaded.add(node)
                if node in self.operations and (place := Address(node, 0, role)) not in wanted:
                    wanted.add(place)
                    stores += self._stores(place)
        # A leaf's results share most of their work, so they are best stored together.
        for store in stores:
            if store.size > 1 and store.target.role == "value" and store.target.node not in loaded:
                store.launch = last

    def _stores(self, place: Address) -> list[Write]:
        node, operation = place.node, self.operations[place.node]
        if isinstance(operation, Reduction) and place.role == "partials":
            return [
                Write(operation.operand, place, _size(operation.operand), self._launch[node] - 1)
            ]
        if not isinstance(operation, Concatenation):
            return [Write(node, place, _size(node), self._launch[node])]
        stores, offset = [], 0
        for piece in operation.pieces:
            launch = self._launch_of_piece(piece)
            stores.append(Write(piece, Address(node, offset), _size(piece), launch))
            offset += _size(piece)
        return stores

    def _trace_back(self, store: Write) -> None:
        """Find what a store computes, and what it reads for that."""
        source: Any = store.source
        is_due = self._launch.get(source) == store.launch and store.target.role == "value"
        is_made_here = is_due and not isinstance(self.operations[source], Concatenation)
        waiting = [source]
        while waiting:
            operand = waiting.pop()
            place = self.place(operand)
            if not (
                (operand is source and is_made_here)
                or self.is_computed(operand, store.size, store.launch)
            ):
                store.reads.add(Read(place, 1 if is_uniform(operand) else store.size))
            elif place.node not in store.computed:
                store.computed.add(place.node)
                waiting += self._operands(place.node)
                if self._is_reduction(place.node):
                    store.reads.add(Read(self.terms_of(place.node), 0))

    def _tasks(self, stores: Sequence[Write]) -> list[Task]:
        """Stores that share a computation, or the memory of a leaf, go into one task."""
        leaders = list(range(len(stores)))

        def leader(index: int) -> int:
            while leaders[index] != index:
                index = leaders[index] = leaders[leaders[index]]
            return index

        targets = {store.target for store in stores}
        first: dict[Any, int] = {}
        for index, store in enumerate(stores):
            shared: list[Any] = [Read(store.target, store.size)]
            shared += [n for n in store.computed if not isinstance(self.operations[n], Fill)]
            shared += [
                read
                for read in store.reads
                if read.size == store.size and (read.size > 1 or read.place in targets)
            ]
            for key in shared:
                leaders[leader(first.setdefault(key, index))] = leader(index)
        tasks: dict[int, list[Write]] = defaultdict(list)
        for index, store in enumerate(stores):
            tasks[leader(index)].append(store)
        return list(tasks.values())

    def _delay_hazards(self, stores: list[Write], writes: Sequence[Write]) -> None:
        """An input that another task reads, or other entries of this one, is written afterwards."""
        writers = {self._aliases.of(write.target.node)[0]: write for write in writes}
        last = [store for store in stores if writes and store.launch == writes[0].launch]
        delayed: dict[Address, Write] = {}
        for task in self._tasks(last):
            targets = {Read(store.target, store.size) for store in task}
            for read in set().union(*(store.reads for store in task)):
                is_input = read.place.node.op == "placeholder"
                write = writers.get(self._aliases.of(read.place.node)[0]) if is_input else None
                if write is not None and not (read in targets and read.size == task[0].size):
                    delayed[write.target] = write
        for write in [write for write in writes if write.target in delayed]:
            target, write.target = write.target, write.target._replace(role="waiting")
            stores.append(Write(write.target, target, write.size, write.launch + 1))


def _size(node: fx.Node) -> int:
    value = node.meta.get("val")
    return value.numel() if isinstance(value, Tensor) else 0
