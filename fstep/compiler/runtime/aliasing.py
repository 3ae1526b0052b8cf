"""Where a graph's results go: into new memory, into the donated state, or nowhere if unchanged."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fstep.compiler.barrier import barrier
from fstep.compiler.capture.trace import Trace
from fstep.compiler.passes.alias_analysis import AliasAnalysis
from fstep.compiler.passes.nodes import insert
from fstep.core.layout import TensorMetadata, spans_of

aten = torch.ops.aten


@dataclass(frozen=True)
class InputOutputAliasing:
    """The inputs that a graph reads and overwrites, and the places of its results.

    Positions count through all of a trace's inputs, and then on through the graph's outputs.

    Attributes:
        reads: The inputs that the graph takes.
        writes: The leaves of the state that it overwrites.
        sources: Where each of the trace's outputs is found after a run.
    """

    reads: Sequence[int]
    writes: frozenset[int]
    sources: Sequence[int]


def alias_outputs(
    trace: Trace, aliases: AliasAnalysis, *, donate: bool, lend: bool
) -> InputOutputAliasing:
    """Rewrite the graph's two ends. With `lend`, any result may be one of the inputs themselves."""
    graph = trace.module.graph
    inputs = graph.find_nodes(op="placeholder")
    (end,) = graph.find_nodes(op="output")
    (mark,) = graph.find_nodes(op="call_function", target=barrier)
    successors = _successors(trace)
    donated = trace.states[0].positions if donate and trace.states else range(0)
    positions = {node: position for position, node in enumerate(inputs)}
    taken = {storage for node in inputs for storage in aliases.of(node)}
    results = list(end.args[0])

    sources: list[int] = []
    outputs: list[Any] = []
    writes: dict[int, fx.Node] = {}
    with graph.inserting_before(end):
        for position, node in enumerate(results):
            old = successors.get(position)
            is_frozen = old is not None and old in trace.layout.spans["frozen"]
            may_stay = not donate or position in donated or is_frozen
            if node is None:  # The result has no use for it.
                sources.append(-1)
            elif old is not None and node is inputs[old] and may_stay:
                sources.append(old)
            elif lend and node in positions:
                sources.append(positions[node])
            elif (
                old is not None
                and position in donated
                and not is_frozen
                and _fits(node, trace.layout.metadata[old])
            ):
                sources.append(old)
                writes[old] = node
            else:
                if old is not None and _fits(node, meta := trace.layout.metadata[old]):
                    node = _strided(graph, node, meta)
                if isinstance(node, fx.Node) and "val" in node.meta:
                    is_shared = not taken.isdisjoint(aliases.of(node))
                    taken.update(aliases.of(node))
                    node = insert(graph, aten.clone.default, node) if is_shared else node
                sources.append(len(inputs) + len(outputs))
                outputs.append(node)
        if writes:
            _write(graph, aliases, mark, {inputs[old]: node for old, node in writes.items()})
        else:  # As an output, it stays alive for the index checks and for a check of the gradients.
            mark.update_arg(0, mark.args[0][: len(trace.gradients)])
            outputs += [mark] if trace.gradients or mark.args[1] is not None else []
    end.args = (outputs,)
    graph.eliminate_dead_code()

    reads = [i for i, node in enumerate(inputs) if node.users or not _is_tensor(node)]
    for node in inputs:
        if not node.users and _is_tensor(node):
            graph.erase_node(node)
    return InputOutputAliasing(reads, frozenset(writes), sources)


def _successors(trace: Trace) -> dict[int, int]:
    """For each output that is a leaf of a state, the incoming leaf in the same place."""
    successors: dict[int, int] = {}
    for state in trace.states:
        for name, span in spans_of(state.structures).items():
            if state.structures[name] == trace.layout.structures[name]:
                positions = state.positions[span.start : span.stop]
                successors |= zip(positions, trace.layout.spans[name], strict=True)
    return successors


def _write(
    graph: fx.Graph, aliases: AliasAnalysis, mark: fx.Node, writes: dict[fx.Node, Any]
) -> None:
    """Add the writes behind the barrier."""
    gradients, in_range, _ = mark.args

    @functools.cache
    def opened(device: torch.device, accept: fx.Node | None = None) -> fx.Node:
        if accept is None:
            return insert(graph, barrier, gradients, in_range, device)
        return insert(graph, aten.logical_and.default, opened(device), accept)

    values = {}
    for old, new in writes.items():
        device = old.meta["val"].device
        is_choice = new.target is aten.where.self and new.args[2] is old  # As commit makes.
        if is_choice and all(map(aliases.is_constant, [new, *new.all_input_nodes])):
            condition, new = opened(device, new.args[0]), new.args[1]
        else:
            condition = opened(device)
        values[old] = insert(graph, aten.where.self, condition, new, old)
    for old, value in values.items():
        write = graph.call_function(aten.copy_.default, (old, value))
        write.meta |= {"val": old.meta["val"], "is_update": value.meta["is_update"]}


def _is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), Tensor)


def _fits(node: Any, meta: TensorMetadata) -> bool:
    """Whether the node's value can take the place of a leaf of this form."""
    value = node.meta["val"]
    is_same = (value.dtype, value.device, str(value.shape)) == (*meta[:2], str(meta.shape))
    outline = torch.empty_strided(meta.shape, meta.stride, device="meta")
    return is_same and torch.empty_like(outline).stride() == meta.stride  # Not an expanded one.


def _strided(graph: fx.Graph, node: fx.Node, meta: TensorMetadata) -> fx.Node:
    """With other strides than the incoming leaf, the next call would need another graph."""
    if node.meta["val"].stride() == meta.stride:
        return node
    options: dict[str, Any] = {"dtype": meta.dtype, "device": meta.device}
    empty = insert(graph, aten.empty_strided.default, meta.shape, meta.stride, **options)
    return insert(graph, aten.copy.default, empty, node)
