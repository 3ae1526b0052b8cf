"""Repeatable gradients for embeddings.

Inductor sums an embedding's gradient with atomic additions, in an order that differs from run to
run. ATen's own kernel gives the same bits every time.
"""

from typing import Any

import torch
from torch import Tensor, fx

from fstep.compiler.passes.alias_analysis import AliasAnalysis, same_metadata
from fstep.core.operations import define

_ATEN = torch.ops.aten.embedding_dense_backward.default


def keep_embedding_backward(graph: fx.Graph, aliases: AliasAnalysis) -> None:
    for node in graph.find_nodes(op="call_function", target=_ATEN):
        node.target = _embedding_backward


def _fake(grad: Tensor, indices: Tensor, rows: int, *_: Any) -> Tensor:
    return grad.new_empty((rows, grad.shape[-1]))


_embedding_backward = define(
    "embedding_backward(Tensor grad, Tensor indices, SymInt rows, SymInt padding, bool scale)"
    " -> Tensor",
    _ATEN,
    _fake,
)


def add_rows_in_place(graph: fx.Graph, aliases: AliasAnalysis) -> None:
    """A tied embedding's gradient is a table, plus a few rows in a table of zeros. Add the rows."""
    for node in graph.find_nodes(op="call_function", target=_embedding_backward):
        rows, indices, _, padding, scales = node.args
        total, *others = node.users or [node]
        if others or scales or total.target is not torch.ops.aten.add.Tensor or total.kwargs:
            continue
        tables = [source for source in total.all_input_nodes if source is not node]
        fits = len(tables) == 1 and node.meta["val"].is_cpu and same_metadata(tables[0], node)
        if fits and all(map(aliases.is_constant, [node, rows, indices])):
            total.target, total.args = add_rows, (tables[0], rows, indices, padding)


def _real_add_rows(table: Tensor, rows: Tensor, indices: Tensor, padding: int) -> Tensor:
    return _ATEN(rows, indices, len(table), padding, False).add_(table)


add_rows = define(
    "add_rows(Tensor table, Tensor rows, Tensor indices, SymInt padding) -> Tensor",
    _real_add_rows,
    lambda table, *_: table.new_empty(table.shape),
)
