"""A shorter gradient for cross-entropy.

The gradient of a cross-entropy is traced as a table that is zero but for one entry a row, and then
the sum of each of its rows. Over a large vocabulary that is a needless pass.
"""

import functools

import torch
from torch import fx

from fstep.compiler.passes.alias_analysis import AliasAnalysis
from fstep.compiler.passes.nodes import insert

aten = torch.ops.aten

_MEAN = 1


def shorten_cross_entropy(graph: fx.Graph, aliases: AliasAnalysis) -> None:
    call = functools.partial(insert, graph)
    for node in graph.find_nodes(
        op="call_function", target=aten._log_softmax_backward_data.default
    ):
        table, logs, dim, dtype = node.args
        if table.target is not aten.nll_loss_backward.default or logs.meta["val"].ndim != 2:
            continue
        grad, _, labels, weights, reduction, ignored, total_weight = table.args
        is_wide = logs.meta["val"].dtype == dtype and dtype.itemsize >= 4
        if weights is not None or dim not in (1, -1) or not is_wide:
            continue
        if not all(map(aliases.is_constant, [node, table, logs, *table.all_input_nodes])):
            continue
        classes, device = logs.meta["val"].shape[1], logs.meta["val"].device
        if type(classes) is not int or not node.meta["val"].is_contiguous():
            continue
        with graph.inserting_before(node):
            share = call(aten.div.Tensor, grad, total_weight) if reduction == _MEAN else grad
            is_ignored = call(aten.eq.Scalar, labels, ignored)
            share = call(aten.where.ScalarSelf, is_ignored, 0.0, share)
            column = call(aten.unsqueeze.default, labels, 1)
            is_label = call(
                aten.eq.Tensor,
                call(aten._to_copy.default, column, dtype=torch.int32),
                call(aten.arange.default, classes, dtype=torch.int32, device=device),
            )
            hits = call(aten._to_copy.default, is_label, dtype=dtype)
            errors = call(aten.sub.Tensor, call(aten.exp.default, logs), hits)
            shares = call(aten.unsqueeze.default, share, 1)
        node.target, node.args = aten.mul.Tensor, (errors, shares)
