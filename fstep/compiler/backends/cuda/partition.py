"""Cutting a device's graph into parts for Inductor and parts for the multi-tensor kernels.

The model's operations stay together, and go to Inductor. In the update, the multi-tensor kernels
take all that they can, and Inductor the rest, such as collectives and products of matrices.
"""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fstep.compiler.ops import written_arguments
from fstep.compiler.passes.alias_analysis import AliasAnalysis, is_operation
from fstep.compiler.passes.elementwise import is_donation
from fstep.compiler.passes.nodes import is_pointwise, is_symbolic
from fstep.core.ordering import OPTIMIZATION_BARRIER
from fstep.distributed.collectives import is_collective

from .multi_tensor.operations import Elementwise, Fill, is_plain, is_view, lines_up, operation_of

aten = torch.ops.aten

_FEWEST_CASTS = 3  # Fewer are not worth a launch before the model.
_FEWEST_NODES = 8


class Part(NamedTuple):
    """Nodes in their order. Views and constants are in each part that uses them.

    Attributes:
        kind: "inductor", "multi_tensor", or "eager" for what needs no compiling.
    """

    kind: str
    nodes: Sequence[fx.Node]


def partition(graph: fx.Graph, aliases: AliasAnalysis, device: torch.device | None) -> list[Part]:
    """`device` is where the multi-tensor kernels run. With `None`, they get nothing."""
    # A part cannot return a tuple, so its items are taken where it is made.
    for item in graph.find_nodes(op="call_function", target=operator.getitem):
        item.args[0].append(item)
        item.meta["is_update"] = item.args[0].meta.get("is_update", False)
    return _Partition(graph, aliases, device).parts()


class _Partition:
    """The assignment of a graph's nodes to parts.

    Parts are numbered in the order in which they run. Inductor's have the odd numbers.
    """

    def __init__(
        self, graph: fx.Graph, aliases: AliasAnalysis, device: torch.device | None
    ) -> None:
        self._graph, self._aliases, self._device = graph, aliases, device
        work = [node for node in graph.nodes if node.op == "call_function"]
        self._ends = [node for node in work if _is_end(node, aliases)]
        work = [node for node in work if not _is_end(node, aliases)]
        self._uncut, written = _uncut(work, aliases)
        self._operations = {
            node: operation
            for node in work
            if node not in self._uncut and (operation := operation_of(node, device))
        }
        self._leave_broadcasts_whole(work)
        self._repeated = {
            node
            for node in work
            if (is_view(node) and (node not in self._uncut or written.isdisjoint(aliases.of(node))))
            or (isinstance(self._operations.get(node), Fill) and not node.all_input_nodes)
        }
        self._numbers: dict[fx.Node, int] = {}
        self._models: set[int] = set()
        self._last = 0
        for is_update, nodes in self._regions([n for n in work if n not in self._repeated]):
            self._place_update(nodes) if is_update else self._place_model(nodes)

    def parts(self) -> list[Part]:
        members: dict[int, list[fx.Node]] = {number: [] for number in range(self._last + 2)}
        for node, number in self._numbers.items():
            members[number].append(node)
        for number in range(2, self._last, 2):
            if self._is_interlude(number, members):
                members[number + 1] += [*members.pop(number - 1), *members.pop(number)]
        results = filter(self._repeated.__contains__, self._graph.output_node().all_input_nodes)
        for node in [*self._ends, *results]:
            members[self._last + (not self._can_end_with(node))].append(node)
        order = {node: position for position, node in enumerate(self._graph.nodes)}
        return [
            Part(
                self._kind(number, nodes), sorted(self._with_repeats(nodes), key=order.__getitem__)
            )
            for number, nodes in members.items()
            if nodes
        ]

    def _kind(self, number: int, nodes: Sequence[fx.Node]) -> str:
        if number % 2 == 0:
            return "multi_tensor"
        has_kernels = any(not is_collective(n) and n.target is not operator.getitem for n in nodes)
        return "inductor" if has_kernels and number < self._last else "eager"

    def _is_interlude(self, number: int, members: Mapping[int, Sequence[fx.Node]]) -> bool:
        """Whether a part is too small to come between two of Inductor's in one update.

        What follows a collective must round alike on every rank, so it joins nothing before it.
        """
        is_apart = not self._models.isdisjoint([number - 1, number + 1])
        return len(members[number]) < _FEWEST_NODES and not (
            is_apart or any(map(is_collective, members[number - 1]))
        )

    def _leave_broadcasts_whole(self, work: Sequence[fx.Node]) -> None:
        """Inductor gets an operation that broadcasts, as most do in a sweep. It also gets the
        elementwise work before that, which it fuses in, where a cut would store it."""
        for node in reversed(work):
            if isinstance(self._operations.get(node), Elementwise) and node.meta["val"].numel() > 1:
                users = [user for user in node.users if user.meta.get("is_update")]
                if any(_is_arithmetic(user) and user not in self._operations for user in users):
                    del self._operations[node]

    def _regions(self, work: Sequence[fx.Node]) -> Iterator[tuple[bool, list[fx.Node]]]:
        """Runs of nodes, with what the model's can hand to their neighbours already moved."""
        runs = [list(run) for _, run in itertools.groupby(work, self._is_in_model)]
        update: list[fx.Node] = []
        for run in runs:
            if not self._is_in_model(run[0]) or self._operations.keys() >= set(run):
                update += run
                continue
            pins = [time for time, node in enumerate(run) if node.target is OPTIMIZATION_BARRIER]
            before = set() if pins else self._weight_casts(run)
            after = self._trailing(run[pins[-1] :] if pins else run)
            yield True, [*update, *filter(before.__contains__, run)]
            yield False, [node for node in run if node not in before and node not in after]
            update = [node for node in run if node in after and node not in before]
        yield True, update

    def _is_in_model(self, node: fx.Node) -> bool:
        return node in self._uncut or not node.meta.get("is_update")

    def _weight_casts(self, run: Sequence[fx.Node]) -> set[fx.Node]:
        """Autocast's. Inductor joins that of a convolution's weight with a change of layout."""
        inside = set(run)
        casts = {
            node
            for node in run
            if node.target is aten._to_copy.default
            and node in self._operations
            and node.meta["val"].ndim in (1, 2)
            and inside.isdisjoint(self._sources(node))
            and self._aliases.is_constant(node.all_input_nodes[0])
        }
        return casts if len(casts) >= _FEWEST_CASTS else set()

    def _trailing(self, run: Sequence[fx.Node]) -> set[fx.Node]:
        """Work that only the update needs, and for which the model stores nothing more: the casts
        of gradients, scalars, and checks of the batch."""
        inside, independent = set(run), set[fx.Node]()
        for node in run:
            if node in self._operations and all(
                source in independent or source not in inside for source in self._sources(node)
            ):
                independent.add(node)
        trailing: set[fx.Node] = set()
        for node in reversed(run):
            is_cheap = isinstance(self._operations.get(node), Elementwise) and (
                node.target is aten._to_copy.default or node.meta["val"].numel() == 1
            )
            if (is_cheap or node in independent) and all(
                user in trailing or user not in inside for user in self._users(node)
            ):
                trailing.add(node)
        return trailing

    def _place_model(self, nodes: Sequence[fx.Node]) -> None:
        self._numbers |= dict.fromkeys(nodes, self._last + 1)
        self._models.add(self._last + 1)
        self._last += 2

    def _place_update(self, nodes: Sequence[fx.Node]) -> None:
        """Inductor's nodes run as early as they can and the others as late, so few are stored."""
        first = self._last
        for node in nodes:
            number = max([first, *(self._numbers.get(x, 0) for x in self._sources(node))])
            self._numbers[node] = number + (number % 2 == (node in self._operations))
            self._last = max(self._last, self._numbers[node] + self._numbers[node] % 2)
        for node in filter(self._operations.__contains__, reversed(nodes)):
            users = (self._numbers.get(user, self._last) for user in self._users(node))
            self._numbers[node] = min([self._last, *users]) // 2 * 2

    def _sources(self, node: fx.Node) -> Iterator[fx.Node]:
        for source in node.all_input_nodes:
            yield from self._sources(source) if source in self._repeated else [source]

    def _users(self, node: fx.Node) -> Iterator[fx.Node]:
        for user in node.users:
            yield from self._users(user) if user in self._repeated else [user]

    def _with_repeats(self, nodes: Sequence[fx.Node]) -> set[fx.Node]:
        found, waiting = set(nodes), list(nodes)
        while waiting:
            sources = waiting.pop().all_input_nodes
            news = {x for x in sources if x in self._repeated or x.op == "get_attr"} - found
            found |= news
            waiting += news
        return found

    def _can_end_with(self, node: fx.Node) -> bool:
        """Whether the last multi-tensor part can make this write, or give this result."""
        if node.target is not aten.copy_.default:
            return is_plain(node, self._device)
        old, new = node.all_input_nodes
        return is_plain(old, self._device) and is_plain(new, self._device) and lines_up(new, old)


def _is_arithmetic(node: fx.Node) -> bool:
    return is_pointwise(node) and node.target is not aten.clone.default


def _is_end(node: fx.Node, aliases: AliasAnalysis) -> bool:
    """A write into the donated state, or an assertion. Nothing reads their results."""
    is_assertion = node.target is aten._assert_async.msg and node.meta.get("is_update", False)
    return is_assertion or is_donation(node, aliases)


def _uncut(work: Sequence[fx.Node], aliases: AliasAnalysis) -> tuple[set[fx.Node], set[Any]]:
    """The nodes that must stay with their neighbours, and the storages that are written.

    A part is compiled by itself. So no cut goes between the making of a tensor and the last write
    into it, nor between two uses of a size that is not known yet. And the work between two
    optimization barriers keeps its order.
    """
    spans: dict[Any, list[int]] = {}
    first_use: dict[Any, int] = {}
    for time, node in enumerate(work):
        for each in [node] if node.target is operator.getitem else [node, *node.all_input_nodes]:
            for storage in aliases.of(each):
                first_use.setdefault(storage, time)
            if is_symbolic(each):
                spans.setdefault("symbols", [time, time])[1] = time
        if node.target is OPTIMIZATION_BARRIER:
            spans.setdefault("barriers", [time, time])[1] = time
        if is_operation(node):
            for target in written_arguments(node.target, node.args, node.kwargs):
                spans |= {memory: [first_use[memory], time] for memory in aliases.of(target)}
    uncut = {node for start, end in spans.values() for node in work[start : end + 1]}
    uncut |= {user for node in uncut for user in node.users if user.target is operator.getitem}
    return uncut, set(spans)
