"""A workaround for narrow 1 x 1 convolutions.

Inductor convolves channels-last. In that layout, oneDNN gives a wrong gradient for strided 1 x 1
filters with fewer channels than a vector has lanes, and writes past its buffer:
github.com/uxlfoundation/oneDNN/issues/6035. These stay in the layout that is safe.
"""

from typing import Any

import torch
from torch import Tensor, fx

from fstep.compiler.passes.alias_analysis import AliasAnalysis
from fstep.core.operations import define

_ATEN = torch.ops.aten.convolution_backward.default

_MOST_LANES = 16


def keep_narrow_convolutions(graph: fx.Graph, aliases: AliasAnalysis) -> None:
    for node in graph.find_nodes(op="call_function", target=_ATEN):
        filters, stride, groups = node.args[2].meta["val"], node.args[4], node.args[9]
        is_narrow = min(filters.shape[0] // groups, filters.shape[1]) < _MOST_LANES
        if filters.is_cpu and is_narrow and set(filters.shape[2:]) == {1} and max(stride) > 1:
            node.target = _contiguous_backward


def _backward(grad: Tensor, x: Tensor, filters: Tensor, *options: Any) -> tuple[Tensor, ...]:
    # A copy, since with 1 x 1 filters `contiguous` would take either layout for its own.
    tensors = (t.clone(memory_format=torch.contiguous_format) for t in (grad, x, filters))
    return tuple(
        x.new_empty(0) if result is None else result.clone(memory_format=torch.contiguous_format)
        for result in _ATEN(*tensors, *options)
    )


_contiguous_backward = define(
    "contiguous_convolution_backward(Tensor grad, Tensor x, Tensor filters, SymInt[]? bias_sizes,"
    " SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed,"
    " SymInt[] output_padding, SymInt groups, bool[3] wanted) -> (Tensor, Tensor, Tensor)",
    _backward,
    _backward,
)
