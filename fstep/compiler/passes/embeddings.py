"""Inductor sums an embedding's gradient with atomic additions, in an order that differs from run
to run. ATen's own kernel gives the same bits every time."""

from typing import Any

import torch
from torch import Tensor, fx

from fstep.compiler.ops import define
from fstep.compiler.passes.memory import Memory

_ATEN = torch.ops.aten.embedding_dense_backward.default


def keep_embedding_backward(graph: fx.Graph, memory: Memory) -> None:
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
