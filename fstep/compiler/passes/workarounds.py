"""The short passes of `inductor_faults`, which has the reason for each."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from fstep.compiler.ops import argument
from fstep.compiler.passes.nodes import insert, is_pointwise
from fstep.compiler.passes.scalars import stored
from fstep.core.numerics import is_inexact

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.bmm.default)
_EXTREMES = (aten.amax.default, aten.amin.default, aten.max.default, aten.min.default)
_LOWERED_CAST = torch.ops.prims.convert_element_type.default
_EXACT = (aten.clone.default, aten.abs.default, aten.neg.default)


def multiply_by_alpha(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        alpha, (left, right) = node.kwargs.get("alpha", 1), node.args
        has_product = any(_origin(source).target in _PRODUCTS for source in node.all_input_nodes)
        if has_product and alpha != 1 and isinstance(right, fx.Node):
            with graph.inserting_before(node):
                node.args, node.kwargs = (left, insert(graph, aten.mul.Tensor, right, alpha)), {}


def multiply_by_float_zero(graph: fx.Graph) -> None:
    for op in (aten.mul.Tensor, aten.mul.Scalar):
        for node in graph.find_nodes(op="call_function", target=op):
            if isinstance(value := node.meta.get("val"), Tensor) and is_inexact(value):
                node.args = tuple(0.0 if isinstance(x, int) and x == 0 else x for x in node.args)


def store_compared_values(graph: fx.Graph) -> None:
    """torch's own kernel computes them once, and a backward pass of its own gets them as saved."""
    for node in graph.find_nodes(op="call_function", target=aten.eq.Tensor):
        origins = [_origin(source) for source in node.all_input_nodes]
        if any(origin.target in _EXTREMES for origin in origins):
            for origin in filter(_is_pointwise_or_cast, origins):
                origin.meta |= {"should_fallback": True, "recompute": CheckpointPolicy.MUST_SAVE}


def keep_pooling_kernels(graph: fx.Graph) -> None:
    for op in (aten.avg_pool2d_backward.default, aten.avg_pool3d_backward.default):
        for node in graph.find_nodes(op="call_function", target=op):
            is_short = any(len(sizes) == 1 for sizes in node.args[2:5])
            if is_short or argument(op, node.args, node.kwargs, "ceil_mode"):
                node.meta["should_fallback"] = True


def separate_casts(graph: fx.Graph) -> None:
    if torch.__version__ >= "2.13" or not torch._inductor.config.emulate_precision_casts:
        return
    for node in graph.find_nodes(op="call_function", target=_LOWERED_CAST):
        if node.args[0].target is node.target and node.args[0].args[1].itemsize == 2:
            with graph.inserting_before(node):
                node.update_arg(0, insert(graph, stored, node.args[0]))


def must_keep_casts(graph: fx.Graph) -> bool:
    """Whether a captured graph needs each rounding to half precision, which makes it slower."""
    values = [node.meta.get("val") for node in graph.nodes]
    has_fp16 = any(isinstance(x, Tensor) and x.dtype == torch.float16 for x in values)
    return has_fp16 or any(map(_rounds_to_bf16, graph.nodes))


def _rounds_to_bf16(node: fx.Node) -> bool:
    """Whether it casts to bf16 for a reader of a wider dtype. Inductor would skip the rounding."""
    if node.target is not aten._to_copy.default or node.kwargs.get("dtype") != torch.bfloat16:
        return False
    return any(map(_reads_wider, node.users))


def _reads_wider(node: fx.Node) -> bool:
    if getattr(node.target, "is_view", False):
        return any(map(_reads_wider, node.users))
    dtype = getattr(node.meta.get("val"), "dtype", node.kwargs.get("dtype"))
    return _is_pointwise_or_cast(node) and dtype not in (torch.bfloat16, None)


def _origin(node: Any) -> Any:
    """The node that has computed these values, before any views, copies and changes of sign."""
    is_exact = getattr(node.target, "is_view", False) or node.target in _EXACT
    return _origin(node.args[0]) if is_exact else node


def _is_pointwise_or_cast(node: fx.Node) -> bool:
    return is_pointwise(node) or node.target in (aten._to_copy.default, _LOWERED_CAST)
