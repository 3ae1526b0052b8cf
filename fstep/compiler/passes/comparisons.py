"""Computing once what is compared with its own maximum, or its own entries.

Inductor inlines an operation into each of its readers. A vectorized loop and a scalar one round
differently, so the values that meet their maximum may not be those that it was taken of.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from fstep.compiler.passes.eager_kernels import copied
from fstep.compiler.passes.nodes import insert

aten = torch.ops.aten

_COMPARISONS = [getattr(aten, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")]
_EXTREMES = (aten.amax, aten.amin, aten.max, aten.min)
_EXACT = (aten.clone, aten.abs, aten.neg, aten.gather, aten.index)
_STORED = (aten.mm, aten.bmm, aten.addmm, aten.convolution, copied.overloadpacket, None)


def store_compared_values(graph: fx.Graph) -> None:
    for node in [node for node in graph.nodes if _family(node) in _COMPARISONS]:
        sides = node.all_input_nodes
        if len(sides) == 1 and _family(sides[0]) is aten.sub:  # As in `x - x.max() == 0`.
            sides = sides[0].all_input_nodes
        origins = dict.fromkeys(map(_origin, sides))
        if len(origins) < len(sides) or any(_family(origin) in _EXTREMES for origin in origins):
            for origin in filter(_may_be_inlined, origins):
                _store(graph, origin)


def _store(graph: fx.Graph, node: fx.Node) -> None:
    with graph.inserting_after(node):
        copy = insert(graph, copied, node)
    node.replace_all_uses_with(copy, lambda user: user is not copy)
    copy.meta["recompute"] = CheckpointPolicy.MUST_SAVE  # For a backward graph of its own.


def _origin(node: Any) -> Any:
    """The node that has computed these values, before views, indexing and changes of sign."""
    is_exact = getattr(node.target, "is_view", False) or _family(node) in _EXACT
    return _origin(node.args[0]) if is_exact or node.target is operator.getitem else node


def _may_be_inlined(node: fx.Node) -> bool:
    value = node.meta.get("val")
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return is_float and _family(node) not in (*_EXTREMES, *_STORED)


def _family(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)
