"""Keeping Inductor from writing into memory that is still to be read.

It drops the copies of a functional graph, and later makes scatters in-place again.
"""

import operator
from typing import Any

import torch
from torch import fx

from fstep.compiler.passes.eager_kernels import copied
from fstep.compiler.passes.nodes import pass_through

aten = torch.ops.aten

# Each with the position of the values that it writes.
_SCATTERS = {
    **dict.fromkeys([aten.slice_scatter.default, aten.select_scatter.default], 1),
    **dict.fromkeys([aten.diagonal_scatter.default, aten.as_strided_scatter.default], 1),
    **dict.fromkeys([aten.index_put.default, aten._unsafe_index_put.default], 2),
}


def copy_overlapping_operands(graph: fx.Graph) -> None:
    for node in [node for node in graph.nodes if node.target in _SCATTERS]:
        target, position = _base(node.args[0]), _SCATTERS[node.target]
        if _is_overwritten_input(target):
            pass_through(copied, node, 0)
        elif _base(node.args[position]) is target:
            pass_through(copied, node, position)


def _base(node: Any) -> Any:
    """The node whose memory this one has once its copies are dropped."""
    if node.target is aten.copy.default:
        return _base(node.args[1])
    view = node.args[0] if node.target is operator.getitem else node  # Such as a split.
    is_alias = getattr(view.target, "is_view", False) or node.target is aten.clone.default
    return _base(node.args[0]) if is_alias else node


def _is_overwritten_input(node: fx.Node) -> bool:
    """A write that reads the old value last, as donation does, keeps the input whole till then."""
    writes = [u for u in node.users if u.target is aten.copy_.default and u.args[0] is node]
    return any(node not in write.args[1].all_input_nodes for write in writes)  # type: ignore[union-attr]
