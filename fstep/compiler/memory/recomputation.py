"""Rewriting a graph so that it recomputes activations."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from fstep.compiler.memory.dataflow import Buffer, Operation, operations_of, written_by
from fstep.compiler.memory.estimate import Estimate
from fstep.compiler.memory.search import BATCH_NORMS, Search
from fstep.compiler.passes.alias_analysis import AliasAnalysis
from fstep.compiler.passes.nodes import insert


def recompute_to_fit(graph: fx.Graph, aliases: AliasAnalysis, room: int, has_arena: bool) -> None:
    """Bring a graph's `Estimate` down to `room` bytes, or else as far as it will go."""
    operations = operations_of(graph, aliases)
    before = Estimate(operations, has_arena=has_arena).peak()
    if before > room:
        schedule = Search(operations, has_arena=has_arena).schedule_within(room)
        if Estimate(schedule, has_arena=has_arena).peak() < before:
            _follow(schedule, [operation.node for operation in operations], aliases)
            graph.eliminate_dead_code()


def _follow(schedule: Sequence[Operation], nodes: list[fx.Node], aliases: AliasAnalysis) -> None:
    graph = nodes[0].graph
    bases: dict[Buffer, fx.Node] = {}  # For each copy, the new node that has allocated it.

    def again(node: fx.Node, operands: dict[fx.Node, fx.Node], reader: fx.Node) -> fx.Node:
        op: Any = node.target
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: operands.get(x, x))
        if op in BATCH_NORMS and written_by(node):  # The statistics have been updated once.
            op, args = BATCH_NORMS[op], (*args[:3], None, None, *args[5:])
        copy = insert(graph, op, *args, **kwargs)
        copy.meta |= {"source": node.meta.get("source"), "is_update": False}
        aliases.add(copy, before=reader)
        return copy

    def in_copy(node: Any, buffer: Buffer, reader: fx.Node) -> fx.Node:
        """The same view of the buffer's copy as `node` is of the original."""
        if node is buffer.base:
            return bases[buffer]
        viewed = in_copy(node.args[0], buffer, reader)
        return viewed if written_by(node) else again(node, {node.args[0]: viewed}, reader)

    for operation in schedule:
        node, reader = operation.node, nodes[operation.time]
        with graph.inserting_before(reader):
            copied = {k: x for k, x in operation.sources.items() if x in bases}
            operands = {k: in_copy(k, x, reader) for k, x in copied.items()}
            if node is reader:
                for old, new in operands.items():
                    node.replace_input_with(old, new)
            elif not operation.makes:
                graph.call_function(node.target)  # type: ignore[arg-type]
            else:
                copy = again(node, operands, reader)
                for buffer in operation.makes:
                    bases[buffer] = copy if buffer.base is node else bases[copied[node.args[0]]]  # type: ignore[index]
