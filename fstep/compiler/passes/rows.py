"""Gathering and summing whole rows.

A graph network passes its messages with an index that is repeated along each row. Inductor and
ATen look that index up again for every entry.
"""

from typing import Any

import torch
from torch import fx

from fstep.compiler.passes.alias_analysis import AliasAnalysis, is_operation
from fstep.compiler.passes.embeddings import add_rows
from fstep.compiler.passes.nodes import insert

aten = torch.ops.aten

_SUMS = (aten.scatter_add, aten.scatter_add_, aten.index_add, aten.index_add_)
_NO_PADDING = -1


def index_whole_rows(graph: fx.Graph, aliases: AliasAnalysis) -> None:
    for node in list(graph.nodes):
        op: Any = node.target
        if not is_operation(node) or op.overloadpacket not in (aten.gather, *_SUMS) or node.kwargs:
            continue
        table, dim, index, *rows = node.args
        matrices = [x.meta["val"] for x in (node, table, *rows) if isinstance(x, fx.Node)]
        widths = {str(x.shape[1:]) for x in matrices}
        are_plain = all(x.is_cpu and x.ndim == 2 and x.is_floating_point() for x in matrices)
        if not (are_plain and dim in (0, -2) and len(widths) == 1):
            continue
        is_gather = op.overloadpacket is aten.gather
        indexed = matrices[0] if is_gather else matrices[-1]
        with graph.inserting_before(node):
            if (vector := _by_row(graph, index, indexed, aliases)) is None:
                continue
            if is_gather:
                node.target, node.args = aten.index_select.default, (table, 0, vector)
            elif op._schema.is_mutable:
                total = insert(graph, add_rows, table, *rows, vector, _NO_PADDING)
                node.target, node.args = aten.copy_.default, (table, total)
            elif node.meta["val"].is_contiguous():
                node.target, node.args = add_rows, (table, *rows, vector, _NO_PADDING)


def _by_row(
    graph: fx.Graph, index: Any, rows: torch.Tensor, aliases: AliasAnalysis
) -> fx.Node | None:
    """The index as a vector with an entry for each of the rows, if it is the same along them."""
    value = index.meta["val"]
    if not aliases.is_constant(index):
        return None
    if str(value.shape) == str(rows.shape[:1]):
        return index
    if str(value.shape) == str(rows.shape) and str(value.stride(1)) == "0":
        return insert(graph, aten.select.int, index, 1, 0)
    return None
