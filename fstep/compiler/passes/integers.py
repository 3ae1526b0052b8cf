"""Integer arithmetic on `arange`, where it overflows.

Inductor turns it into arithmetic on its loops' indices. That has 32 bits, whatever the dtype.
"""

import math
from typing import Any

import torch
from torch import Tensor, fx

from fstep.compiler.passes.eager_kernels import copied
from fstep.compiler.passes.nodes import is_pointwise, pass_through

aten, prims = torch.ops.aten, torch.ops.prims


def store_overflowing_ranges(graph: fx.Graph) -> None:
    bounds: dict[Any, float] = {}  # On the magnitude of each node that is made from ranges.
    for node in list(graph.nodes):
        value = node.meta.get("val")
        if not isinstance(value, Tensor) or value.is_floating_point() or value.is_complex():
            continue
        if node.target is prims.iota.default:
            numbers: Any = node.args[0], node.kwargs["start"], node.kwargs["step"]
            if all(isinstance(number, int) for number in numbers):
                bounds[node] = abs(numbers[1]) + abs(numbers[2]) * (numbers[0] - 1)
        elif value.dtype != torch.bool and _is_inlined(node, bounds):
            bound = _bound(node, bounds)
            limits = torch.iinfo(value.dtype)
            if bound <= min(-limits.min, limits.max, 2**31 - 1):
                bounds[node] = bound
                continue
            for position, source in enumerate(node.args):
                if isinstance(source, fx.Node):
                    pass_through(copied, node, position)


def _is_inlined(node: fx.Node, bounds: dict[Any, float]) -> bool:
    is_move = getattr(node.target, "is_view", False)
    is_cast = node.target is prims.convert_element_type.default
    sources = set(node.all_input_nodes)
    return (is_pointwise(node) or is_move or is_cast) and set() < sources <= bounds.keys()


def _bound(node: Any, bounds: dict[Any, float]) -> float:
    operands = [x for x in node.args if isinstance(x, fx.Node | int | float)]
    sizes = [bounds[x] if isinstance(x, fx.Node) else abs(x) for x in operands]
    family = getattr(node.target, "overloadpacket", None)
    if not is_pointwise(node):
        return sizes[0]
    if family is aten.pow:
        return math.inf if sizes[1] > 64 else sizes[0] ** sizes[1]
    if family in (aten.add, aten.sub):
        return sizes[0] + sizes[1] * abs(node.kwargs.get("alpha", 1))
    return math.prod(sizes) if family is aten.mul else max(sizes)
