"""Sums by channel that stay in the cache.

For a statistic of each channel, Inductor walks a whole channels-last tensor once for every few
channels. Summing each line of pixels first keeps that walk inside the cache.
"""

from typing import Any

import torch
from torch import fx

from fstep.compiler.passes.nodes import hint_of, insert

aten = torch.ops.aten

SMALLEST = 2**16  # Entries.
_SHORTEST_LINE = 12


def sum_channels_by_line(graph: fx.Graph) -> None:
    if not graph.find_nodes(op="call_function", target=aten.convolution.default):
        return
    for node in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        if _is_by_channel(node) and not node.kwargs:
            with graph.inserting_before(node):
                node.update_arg(0, _lines(graph, node.target, node.args[0]))
    for node in graph.find_nodes(op="call_function", target=aten.var_mean.correction):
        if _is_by_channel(node) and node.kwargs == {"correction": 0, "keepdim": True}:
            with graph.inserting_before(node):
                mean = _mean(graph, x := node.args[0])
                centred = insert(graph, aten.sub.Tensor, x, mean)
                variance = _mean(graph, insert(graph, aten.mul.Tensor, centred, centred))
            for part in list(node.users):
                part.replace_all_uses_with([variance, mean][part.args[1]])
                graph.erase_node(part)
            graph.erase_node(node)


def _is_by_channel(node: fx.Node) -> bool:
    x = node.args[0].meta["val"]  # type: ignore[union-attr]
    is_large = hint_of(x.numel()) >= SMALLEST and x.is_cpu and x.ndim == 4
    return is_large and x.dtype == torch.float32 and node.args[1:2] == ([0, 2, 3],)


def _lines(graph: fx.Graph, reduction: Any, x: fx.Node) -> fx.Node:
    dims = [3] if hint_of(x.meta["val"].shape[3]) >= _SHORTEST_LINE else [2, 3]
    return insert(graph, reduction, x, dims, True)


def _mean(graph: fx.Graph, x: fx.Node) -> fx.Node:
    return insert(graph, aten.mean.dim, _lines(graph, aten.mean.dim, x), [0, 2, 3], True)
