"""Which nodes of a graph a multi-tensor kernel can compute, and as what."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fstep.compiler.ops import argument
from fstep.compiler.passes.alias_analysis import is_operation
from fstep.compiler.passes.nodes import is_symbolic, layout_of
from fstep.compiler.rng import philox
from fstep.core.internals import is_dense
from fstep.core.numerics import wide_dtype

from .functions import FILLS, TYPES, Function, OperandType, fill_value, literal, translate

aten = torch.ops.aten

_SPLITS = {aten.unbind.int, aten.split.Tensor, aten.split_with_sizes.default}
_VIEWS = _SPLITS | {
    *(aten.alias.default, aten.detach.default, aten.view.default, aten._unsafe_view.default),
    *(aten.reshape.default, aten.t.default, aten.transpose.int, aten.permute.default),
    *(aten.expand.default, aten.select.int, aten.slice.Tensor, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
}
_UNTAGGED_POINTWISE = {aten.floor_divide, aten.rsub, aten.masked_fill}
_KINDS: dict[Any, str] = {
    **dict.fromkeys([aten.sum.default, aten.sum.dim_IntList], "sum"),
    **dict.fromkeys([aten.mean.default, aten.mean.dim], "mean"),
    **dict.fromkeys([aten.max.default, aten.amax.default, aten.any.default], "max"),
    **dict.fromkeys([aten.min.default, aten.amin.default, aten.all.default], "min"),
    aten.linalg_vector_norm.default: "norm",
}

INDEX = "index"  # As an operand: the position of the entry that is being computed.


@dataclass(frozen=True)
class Fill:
    """A constant, as Triton code."""

    text: str


@dataclass(frozen=True)
class Elementwise:
    """An elementwise operation.

    Each tensor among the operands is laid out as the result is, or has one value throughout.
    """

    function: Function
    operands: Sequence[fx.Node | int | str]


@dataclass(frozen=True)
class Reduction:
    """A reduction to one number.

    `after(kind(before(operand)))` over all entries. `kind` is "sum", "max" or "min".

    Attributes:
        dtype: That of the terms.
    """

    operand: fx.Node
    before: Function
    kind: str
    dtype: torch.dtype
    after: Function


@dataclass(frozen=True)
class Concatenation:
    """Tensors whose entries follow each other in the result."""

    pieces: Sequence[fx.Node]


Operation = Fill | Elementwise | Reduction | Concatenation


def operation_of(node: fx.Node, device: torch.device | None) -> Operation | None:
    """`None` if the kernel cannot compute the node."""
    if not is_operation(node) or not is_plain(node, device) or not is_dense(node.meta["val"]):
        return None
    op: Any = node.target
    if op.overloadpacket in FILLS:
        value = fill_value(op, node.args, node.kwargs)
        is_number = isinstance(value, int | float)
        return Fill(literal(value, node.meta["val"].dtype)) if is_number else None
    if not all(is_plain(source, device) for source in node.all_input_nodes):
        return None
    if op is philox.draw:
        return _draw(node)
    if op in _KINDS:
        return _reduction(node)
    if op in (aten.cat.default, aten.stack.default):
        return _concatenation(node)
    if op in (aten._to_copy.default, aten.clone.default, aten.copy.default):
        source = node.args[op is aten.copy.default]
        return _elementwise(node, _same, [source], {}) if isinstance(source, fx.Node) else None
    is_pointwise = torch.Tag.pointwise in op.tags or op.overloadpacket in _UNTAGGED_POINTWISE
    if is_pointwise and not op._schema.is_mutable:
        return _elementwise(node, op, node.args, node.kwargs)
    return None


def is_view(node: fx.Node) -> bool:
    """Whether the node only picks entries of its first argument, in a way that is known now."""
    source: Any = node.args[0] if node.target is operator.getitem else node
    is_known = source.target in (_VIEWS if source is node else _SPLITS)
    return is_known and not any(map(is_symbolic, source.all_input_nodes))


def is_plain(node: fx.Node, device: torch.device | None) -> bool:
    """Whether it gives one tensor, with entries, that a kernel on `device` can read."""
    x = node.meta.get("val")
    if not (isinstance(x, Tensor) and x.device == device and x.layout == torch.strided):
        return False
    return x.dtype in TYPES and not x.is_neg() and type(x.numel()) is int and x.numel() > 0


def is_uniform(node: fx.Node) -> bool:
    """Whether all of its entries are one entry in memory."""
    return not any(stride for _, stride in layout_of(node.meta["val"]))


def lines_up(source: fx.Node, node: fx.Node) -> bool:
    """Whether a walk through the memory of both meets the same entries at the same time."""
    return is_uniform(source) or layout_of(source.meta["val"]) == layout_of(node.meta["val"])


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _elementwise(node: fx.Node, op: Any, args: Any, kwargs: Any) -> Elementwise | None:
    operands: list[fx.Node] = []

    def noted(source: fx.Node) -> Any:
        operands.append(source)
        return _operand(source)

    outline = repr(fx.map_arg((args, kwargs), noted))  # `repr` tells 1 from 1.0.
    if not all(lines_up(operand, node) for operand in operands):
        return None

    def call(*tensors: Tensor) -> Tensor:
        remaining = iter(tensors)
        local_args, local_kwargs = fx.map_arg((args, kwargs), lambda _: next(remaining))
        return op(*local_args, **local_kwargs)

    key = (op, outline, node.meta["val"].dtype)
    if key not in _translations:
        _translations[key] = translate(call, list(map(_operand, operands)), key[-1])
    function = _translations[key]
    return None if function is None else Elementwise(function, operands)


_translations: dict[Any, Function | None] = {}


def _operand(node: fx.Node) -> OperandType:
    return OperandType(node.meta["val"].dtype, node.meta["val"].ndim == 0)


def _draw(node: fx.Node) -> Elementwise | None:
    args: Any = node.args
    seed, offset, _, skip, threads, run, is_normal = args
    operands = [INDEX, seed, offset, skip, threads]  # Leaves differ in the last two.
    function = _translated_draw(run, is_normal)
    return None if function is None else Elementwise(function, operands)


@functools.cache
def _translated_draw(run: int, is_normal: bool) -> Function | None:
    values = functools.partial(philox.values, run=run, is_normal=is_normal)
    return translate(values, [OperandType(torch.int64)] * 5, torch.float32)


def _reduction(node: fx.Node) -> Reduction | None:
    operand: Any = node.args[0]
    x, result, kind = operand.meta["val"], node.meta["val"], _KINDS[node.target]
    if result.numel() != 1 or not is_dense(x):
        return None
    order = argument(node.target, node.args, node.kwargs, "ord")
    parts = _reduction_parts(kind, order, x.numel() if kind == "mean" else 0, x.dtype, result.dtype)
    return None if parts is None else Reduction(operand, *parts)


@functools.cache
def _reduction_parts(
    kind: str, order: float, size: int, source: torch.dtype, result: torch.dtype
) -> tuple[Function, str, torch.dtype, Function] | None:
    dtype = wide_dtype(result) if result.is_floating_point else torch.int64
    before: Callable[[Tensor], Tensor] = _same
    after: Callable[[Tensor], Tensor] = _same
    if kind == "mean":
        kind, after = "sum", lambda total: total / size
    elif kind == "norm" and math.isinf(order):
        kind, before = "max" if order > 0 else "min", torch.abs
    elif kind == "norm" and order == 0:
        kind, before = "sum", lambda x: x != 0
    elif kind == "norm":
        kind, before, after = "sum", lambda x: x.abs() ** order, lambda total: total ** (1 / order)
    first = translate(lambda x: before(x.to(result).to(dtype)), [OperandType(source)], dtype)
    last = translate(after, [OperandType(dtype)], result)
    return None if first is None or last is None else (first, kind, dtype, last)


def _concatenation(node: fx.Node) -> Concatenation | None:
    pieces: Any = node.args[0]
    result = node.meta["val"]
    dim = argument(node.target, node.args, node.kwargs, "dim") % result.ndim
    are_in_order = math.prod(result.shape[:dim]) == 1 and result.is_contiguous()
    fit = all(
        (piece.meta["val"].is_contiguous() or is_uniform(piece))
        and piece.meta["val"].dtype == result.dtype
        for piece in pieces
    )
    return Concatenation(pieces) if are_in_order and fit else None
