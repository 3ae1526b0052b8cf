"""Cutting a graph where it repeats itself, so that a block is compiled once and called many times.

The blocks are found in the graph, whatever modules or loops they came from. A model's layers give
one repetition in the forward pass and one in the backward pass. Each cut is just before a matrix
product, which is fused with nothing.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from fstep.compiler.ops import written_arguments
from fstep.compiler.passes.alias_analysis import AliasAnalysis, is_operation
from fstep.compiler.passes.nodes import PRODUCTS, form_of, subgraph, tensors_of

aten = torch.ops.aten

FEWEST = 60  # Operations. Fewer compile in about the time that one more graph takes to start.
_LONGEST = 2000


class BlockCall(NamedTuple):
    """A call of a part of a graph. Equal parts have the same `module`."""

    module: fx.GraphModule
    inputs: Sequence[fx.Node]
    outputs: Sequence[fx.Node]


def split_blocks(
    module: fx.GraphModule, aliases: AliasAnalysis, *, enabled: bool
) -> list[BlockCall]:
    """The graph as a sequence of calls, of which the last gives its outputs.

    Literal tensors are among the inputs. A view is made again by each part that uses it.
    """
    work = [node for node in module.graph.nodes if _is_work(node, aliases)]
    if enabled and all(map(_may_be_cut, work)) and (cuts := list(_cuts(work))):
        edges = itertools.pairwise(sorted({0, *cuts, len(work)}))
        parts = [work[start:end] for start, end in edges]
        calls = _calls(module, parts, aliases)
        distinct = {call.module: len(part) for call, part in zip(calls, parts, strict=True)}
        saves_time = sum(size + FEWEST // 2 for size in distinct.values()) < len(work)
        if saves_time and _are_independent(calls, parts, aliases):
            return calls
    return _calls(module, [work], aliases)


def _cuts(work: Sequence[fx.Node], offset: int = 0) -> Iterator[int]:
    """The edges of the blocks in the repetition that saves the most, and then in what is left."""
    numbers: dict[str, int] = {}
    tokens = np.array([numbers.setdefault(_signature(node), len(numbers)) for node in work])
    products = np.array([*(i for i, node in enumerate(work) if node.target in PRODUCTS), len(work)])
    best = range(0)
    for period in range(1, min(len(work) // 2, _LONGEST) + 1):
        breaks = np.flatnonzero(np.r_[True, tokens[period:] != tokens[:-period], True])
        longest = np.diff(breaks).argmax()
        start = products[products.searchsorted(breaks[longest])]
        edges = range(start, breaks[longest + 1] - 1 + period, period)
        best = max(best, edges, key=lambda edges: (len(edges) - 2) * edges.step)
    if (len(best) - 2) * best.step >= FEWEST:
        yield from (offset + edge for edge in best)
        yield from _cuts(work[: best[0]], offset)
        yield from _cuts(work[best[-1] :], offset + best[-1])


def _calls(
    module: fx.GraphModule, parts: list[list[fx.Node]], aliases: AliasAnalysis
) -> list[BlockCall]:
    graph = module.graph
    order = {node: time for time, node in enumerate(graph.nodes)}
    symbols = [node for node in graph.find_nodes(op="placeholder") if not tensors_of(node)]
    outputs: Any = graph.output_node().args[0]
    needed, calls, modules = set[fx.Node](), list[BlockCall](), dict[str, fx.GraphModule]()
    for part in reversed(parts):
        outputs = [node for node in part if node in needed] if calls else outputs
        nodes, inputs = set(part), dict.fromkeys(symbols)
        waiting = [*(source for node in part for source in node.all_input_nodes), *outputs]
        for source in waiting:
            if not isinstance(source, fx.Node) or source in nodes:
                continue
            if source.op != "call_function" or _is_work(source, aliases):
                inputs[source] = None
            else:
                nodes.add(source)
                waiting += source.all_input_nodes
        needed.update(inputs)
        block = subgraph(module, list(inputs), sorted(nodes, key=order.__getitem__), outputs)
        key = repr(
            [(n.target, n.args, n.kwargs) for n in block.graph.nodes] + [*map(form_of, inputs)]
        )
        calls.append(BlockCall(modules.setdefault(key, block), list(inputs), outputs))
    return calls[::-1]


def _are_independent(
    calls: list[BlockCall], parts: list[list[fx.Node]], aliases: AliasAnalysis
) -> bool:
    """Whether each part can take its inputs for separate tensors that no other part changes."""
    for call, part in zip(calls, parts, strict=True):
        storages = [storage for node in call.inputs for storage in aliases.of(node)]
        is_last = call is calls[-1]  # It may write into the state.
        given = [node for node in call.inputs if not (is_last and node.op == "placeholder")]
        written = {s for node in part for tensor in _written(node) for s in aliases.of(tensor)}
        if len(set(storages)) < len(storages):
            return False
        if any(storage in written for node in given for storage in aliases.of(node)):
            return False
        if not all(isinstance(node.meta.get("val"), torch.Tensor | torch.SymInt) for node in given):
            return False
    return True


def _written(node: fx.Node) -> list[fx.Node]:
    return written_arguments(node.target, node.args, node.kwargs) if is_operation(node) else []


def _is_work(node: fx.Node, aliases: AliasAnalysis) -> bool:
    """Whether it is an operation, and neither a view nor arithmetic on sizes."""
    if node.op != "call_function":
        return False
    if isinstance(node.meta.get("val"), torch.SymInt):
        return bool(node.meta.get("unbacked_bindings"))
    if node.target is operator.getitem:
        return _is_work(node.args[0], aliases)  # type: ignore[arg-type]
    is_pure = getattr(node.target, "namespace", None) == "aten" and not _written(node)
    bases = {storage for source in node.all_input_nodes[:1] for storage in aliases.of(source)}
    return not (is_pure and bases and set(aliases.of(node)) == bases)


def _may_be_cut(node: fx.Node) -> bool:
    """Inductor lays out convolutions' tensors across the whole graph, and a size that depends on
    data is known only in the part that computes it."""
    return node.target is not aten.convolution.default and not node.meta.get("unbacked_bindings")


def _signature(node: fx.Node) -> str:
    return repr((str(node.target), fx.map_arg((node.args, node.kwargs), form_of), form_of(node)))
