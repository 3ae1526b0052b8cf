"""Repeatable sums by index.

The same fault as in `embeddings`, for every other sum by index: the backward pass of indexing,
pooling, padding and resizing. Most of these appear only once Inductor has decomposed the graph.
"""

import threading

import torch
from torch import Tensor, fx

from fstep.compiler.ops import argument
from fstep.core.operations import define

aten = torch.ops.aten

_SETTING = threading.Lock()  # The flag is the whole process's.
_INDEXING = (
    *(aten.embedding, aten.gather, aten.index, aten.index_put),
    *(aten.scatter, aten.scatter_add, aten.scatter_reduce),
)
_PUTS = (aten.index_put.default, aten._unsafe_index_put.default)


def order_scatters(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if not getattr(node.meta.get("val"), "is_cpu", False):
            continue
        if node.target is aten._unsafe_masked_index_put_accumulate.default:
            node.target = _masked_add_at
        elif node.target in _PUTS and argument(node.target, node.args, node.kwargs, "accumulate"):
            node.target, node.args, node.kwargs = _add_at, node.args[:3], {}


def keep_indexing_kernels(graph: fx.Graph) -> None:
    """For a graph whose indices are not clamped. On a CPU, Inductor would abort at a bad one."""
    for node in graph.nodes:
        is_cpu = getattr(node.meta.get("val"), "is_cpu", False)
        if is_cpu and getattr(node.target, "overloadpacket", None) in _INDEXING:
            node.meta["should_fallback"] = True


def _real_add_at(tensor: Tensor, indices: list[Tensor | None], values: Tensor) -> Tensor:
    with _SETTING:
        before = torch.get_deterministic_debug_mode()
        torch._C._set_deterministic_algorithms(True)  # Only then does ATen add in order.
        try:
            return aten.index_put.default(tensor, indices, values, True)
        finally:
            torch._C._set_deterministic_algorithms(before > 0, warn_only=before == 1)


def _real_masked_add_at(
    tensor: Tensor, mask: Tensor, indices: list[Tensor | None], values: Tensor
) -> Tensor:
    sizes = zip(indices, tensor.shape, strict=False)
    in_range = [None if index is None else index.clamp(-size, size - 1) for index, size in sizes]
    return _real_add_at(tensor, in_range, values.masked_fill(~mask, 0))


_add_at = define(
    "add_at(Tensor self, Tensor?[] indices, Tensor values) -> Tensor",
    _real_add_at,
    lambda tensor, *_: torch.empty_like(tensor),
)
_masked_add_at = define(
    "masked_add_at(Tensor self, Tensor mask, Tensor?[] indices, Tensor values) -> Tensor",
    _real_masked_add_at,
    lambda tensor, *_: torch.empty_like(tensor),
)
