"""The short remedies of `inductor_faults`, which has the reason for each."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor, fx

from fstep.compiler.ops import argument
from fstep.compiler.passes.eager_kernels import eager_kernel
from fstep.compiler.passes.nodes import insert, is_pointwise, pass_through, tensors_of
from fstep.compiler.passes.scalars import stored
from fstep.core.numerics import is_inexact

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.bmm.default)
_LARGEST_UNROLLED_WINDOW = 24
_SAMPLERS = (aten.normal, aten.poisson, aten.binomial, aten._standard_gamma)
_contiguous_copy = eager_kernel(aten.clone.default)
_LOWERED_CAST = torch.ops.prims.convert_element_type.default


def on_contiguous(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
        args, kwargs = pytree.tree_map_only(Tensor, Tensor.contiguous, (args, kwargs))
        return function(*args, **kwargs) if out is None else function(*args, **kwargs, out=out)

    return call


def broadcast_masked_select(input: Tensor, mask: Tensor, **kwargs: Any) -> Tensor:
    return torch.masked_select(*torch.broadcast_tensors(input, mask), **kwargs)


def along_first_dim(unique: Callable[..., Any]) -> Callable[..., Any]:
    def call(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (dim := kwargs.get("dim")):
            return unique(input, *args, **kwargs)
        result = unique(input.movedim(dim, 0).contiguous(), *args, **kwargs | {"dim": 0})
        if isinstance(result, Tensor):
            return result.movedim(0, dim)
        return result[0].movedim(0, dim), *result[1:]

    return call


def copy_samplers_arguments(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if getattr(node.target, "overloadpacket", None) in _SAMPLERS:
            for position, source in enumerate(node.args):
                if isinstance(source, fx.Node) and tensors_of(source):
                    pass_through(_contiguous_copy, node, position)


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


def store_attention_weights(graph: fx.Graph) -> None:
    """The product reads them from memory anyway, and no pattern matches the store."""
    for node in graph.find_nodes(op="call_function", target=aten.bmm.default):
        weights = _origin(node.args[0], through=(aten.clone.default, _LOWERED_CAST))
        if weights.target is aten.div.Tensor and _is_exp(weights.args[0]):
            pass_through(stored, node, 0)


def _is_exp(node: Any) -> bool:
    return isinstance(node, fx.Node) and node.target is aten.exp.default


def store_summed_constants(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.cumsum.default):
        if node.kwargs.get("dtype") and node.args[0].target is aten.full.default:
            pass_through(stored, node, 0)


def addmm_without_zero_terms(
    x: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Any:
    if beta == 0:
        return aten.mm.default(left, right) * alpha
    return x.expand(left.shape[0], right.shape[1]) * beta if alpha == 0 else NotImplemented


def max_pool(dims: int) -> Callable[..., Any]:
    kernel = eager_kernel(getattr(aten, f"max_pool{dims}d_with_indices").default)

    def decompose(x: Tensor, window: list[int], *args: Any, **kwargs: Any) -> Any:
        is_large = math.prod(window * (dims // len(window))) > _LARGEST_UNROLLED_WINDOW
        return kernel(x, window, *args, **kwargs) if is_large else NotImplemented

    return decompose


def keep_flat_argmax(graph: fx.Graph) -> None:
    for op in (aten.argmax.default, aten.argmin.default):
        for node in graph.find_nodes(op="call_function", target=op):
            is_flat = argument(op, node.args, node.kwargs, "dim") is None
            if is_flat and node.args[0].meta["val"].ndim > 1:
                node.meta["should_fallback"] = True


def keep_fractional_pooling_kernels(graph: fx.Graph) -> None:
    for op in (aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default):
        for node in graph.find_nodes(op="call_function", target=op):
            node.meta["should_fallback"] = True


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
            pass_through(stored, node, 0)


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


def _origin(node: Any, through: tuple[Any, ...] = (aten.clone.default,)) -> Any:
    """The node that has computed these values, before any views and these operations."""
    is_passed = getattr(node.target, "is_view", False) or node.target in through
    return _origin(node.args[0], through) if is_passed else node


def _is_pointwise_or_cast(node: fx.Node) -> bool:
    return is_pointwise(node) or node.target in (aten._to_copy.default, _LOWERED_CAST)
