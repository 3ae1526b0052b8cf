"""Finding the elementwise arithmetic at a graph's end, on which nothing else depends."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._prims_common import is_non_overlapping_and_dense_or_false

from fstep.compiler.passes.alias_analysis import AliasAnalysis, is_operation
from fstep.compiler.passes.nodes import is_pointwise, is_symbolic, layout_of

aten = torch.ops.aten


@dataclass
class Chain:
    """Operations on tensors of one form, and on scalars. Their values are returned as `results`,
    or copied into the inputs among the `operands`."""

    nodes: list[fx.Node]
    operands: list[fx.Node]
    results: list[fx.Node]

    @property
    def size(self) -> int:
        return self.nodes[0].meta["val"].numel()

    def signature(self) -> str:
        """Equal for chains that do the same, whatever their shapes."""
        numbers = {node: f"#{i}" for i, node in enumerate([*self.operands, *self.nodes])}
        kinds = [(node.meta["val"].dtype, not node.meta["val"].ndim) for node in self.operands]
        calls = [(str(node.target), node.args, node.kwargs) for node in self.nodes]
        return repr((kinds, fx.map_arg((calls, self.results), numbers.__getitem__)))


def final_chains(graph: fx.Graph, aliases: AliasAnalysis) -> Iterator[Chain]:
    """Chains that may run after all the rest, in any order. `aliases` is from before donation,
    so the inputs that it calls constant are written only by donation, at the very end."""
    order = {node: time for time, node in enumerate(graph.nodes)}
    donated = {n.args[0]: n for n in graph.nodes if is_donation(n, aliases)}
    given = {storage for node in graph.find_nodes(op="placeholder") for storage in aliases.of(node)}

    def can_wait(node: fx.Node) -> bool:
        for source in node.all_input_nodes:
            is_view_of_input = source.op != "placeholder" and not given.isdisjoint(
                aliases.of(source)
            )
            if not aliases.is_final(source, node) or (is_view_of_input and source.meta["val"].ndim):
                return False
        return aliases.is_constant(node) and all(u in late or u.op == "output" for u in node.users)

    late: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if _is_elementwise(node, aliases) and can_wait(node):
            late.add(node)

    def neighbours(node: fx.Node) -> list[fx.Node]:
        shared = [source for source in node.all_input_nodes if source in donated]
        writers = [donated[source] for source in shared if source.meta["val"].ndim]
        readers = list(node.args[0].users) if is_donation(node, aliases) else []  # type: ignore[union-attr]
        return [*writers, *(n for n in [*node.all_input_nodes, *node.users, *readers] if n in late)]

    seen: set[fx.Node] = set()
    for first in (node for node in graph.nodes if node in late and node not in seen):
        members, waiting = {first}, [first]
        while waiting:
            found = set(neighbours(waiting.pop())) - members
            members |= found
            waiting += found & late
        seen |= members
        if members <= late:  # If not, the rest of the graph overwrites an input that it reads.
            nodes = sorted(members, key=order.__getitem__)
            sources = (source for node in nodes for source in node.all_input_nodes)
            operands = list(dict.fromkeys(source for source in sources if source not in members))
            if not any(_would_fuse(operand, members) for operand in operands):
                yield Chain(nodes, operands, [n for n in nodes if not n.users.keys() <= members])


def entry_of(scalar: fx.Node) -> tuple[fx.Node, int]:
    """The vector that a scalar was unbound from and its place there, or itself and 0."""
    source: Any = scalar.args[0] if scalar.target is operator.getitem else scalar
    if source.target is aten.unbind.int and source.args[0].meta["val"].is_contiguous():
        return source.args[0], scalar.args[1]  # type: ignore[return-value]
    return scalar, 0


def _would_fuse(operand: fx.Node, members: set[fx.Node]) -> bool:
    """Whether the chain is only the end of a loop, which cutting would turn into two."""
    is_loop = is_pointwise(operand)
    if operand.target in (aten.view.default, aten.reshape.default, aten.as_strided.default):
        base = operand.all_input_nodes[0]
        is_loop = len(base.users) == 1 and (
            is_pointwise(base) or base.target is aten._to_copy.default
        )
    return is_loop and operand.meta["val"].ndim > 0 and operand.users.keys() <= members


def is_donation(node: fx.Node, aliases: AliasAnalysis) -> bool:
    target: Any = node.args[0] if node.target is aten.copy_.default else None
    return target is not None and target.op == "placeholder" and aliases.is_constant(target)


def _is_elementwise(node: fx.Node, aliases: AliasAnalysis) -> bool:
    op: Any = node.target
    value = node.meta.get("val")
    if not (is_operation(node) and isinstance(value, Tensor)) or is_symbolic(node):
        return False
    if value.numel() <= 1:
        return False
    is_pure = is_pointwise(node) or op is aten._to_copy.default
    if not (is_donation(node, aliases) or (is_pure and not op._schema.is_mutable)):
        return False
    if node.kwargs.get("memory_format") not in (None, torch.preserve_format):
        return False
    sources = [source.meta.get("val") for source in node.all_input_nodes]
    return is_non_overlapping_and_dense_or_false(value) and all(
        isinstance(x, Tensor)
        and not x.is_complex()
        and (not x.ndim or layout_of(x) == layout_of(value))
        for x in [value, *sources]
    )
