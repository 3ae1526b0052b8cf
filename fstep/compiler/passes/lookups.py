"""Storing what is looked up and then broadcast.

Inductor would repeat the lookup for every entry of the larger tensor. An attention mask is made
this way, and would be made again for each head of each layer.
"""

import functools

import torch
from torch import Tensor, fx

from fstep.compiler.passes.nodes import is_pointwise
from fstep.compiler.passes.scalars import stored_copy

aten = torch.ops.aten

_LOOKUPS = (aten.index.Tensor, aten._unsafe_index.Tensor, aten.gather.default)
_CAST = torch.ops.prims.convert_element_type.default


def store_broadcast_lookups(graph: fx.Graph) -> None:
    looked_up: set[fx.Node] = set()  # The nodes that would have a lookup inlined.
    store = functools.cache(stored_copy)
    for node in list(graph.nodes):
        if not getattr(value := node.meta.get("val"), "is_cpu", False):
            continue
        is_inlined = (
            is_pointwise(node) or node.target is _CAST or getattr(node.target, "is_view", False)
        )
        sources = [source for source in node.all_input_nodes if source in looked_up]
        if node.target in _LOOKUPS or (is_inlined and sources):
            looked_up.add(node)
        for source in sources if is_pointwise(node) else ():
            if _is_smaller(source.meta["val"], value):
                node.replace_input_with(source, store(source))


def _is_smaller(operand: Tensor, result: Tensor) -> bool:
    """Whether the operand is broadcast. It puts no guard on a symbolic size."""
    return sum(str(n) != "1" for n in operand.shape) < sum(str(n) != "1" for n in result.shape)
