"""Keeping the backward pass of convolutions channels-last.

oneDNN and cuDNN convolve channels-last tensors as they are, and rearrange any other at every call.
Inductor lays the forward pass out that way, but converts to and fro around the backward pass.
"""

from typing import Any

import torch
from torch import fx

from fstep.compiler.passes.nodes import insert, is_symbolic

aten = torch.ops.aten


def wants_channels_last(node: fx.Node) -> bool:
    """Whether it is a convolution on a GPU, of a kind that tensor cores can run."""
    if node.target not in (aten.convolution.default, aten.convolution_backward.default):
        return False
    x: Any = node.args[0].meta["val"]  # type: ignore[union-attr]
    return x.is_cuda and x.ndim == 4 and x.dtype != torch.float64 and not is_symbolic(node)


def differentiate_channels_last(graph: fx.Graph) -> None:
    has_onednn = torch.backends.mkldnn.is_available() and torch._C._get_mkldnn_enabled()
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        values = [tensor.meta["val"] for tensor in node.args[:3]]
        suits_onednn = all(x.is_cpu and x.ndim == 4 and x.dtype != torch.float64 for x in values)
        if not ((has_onednn and suits_onednn) or wants_channels_last(node)):
            continue
        with graph.inserting_before(node):
            tensors = [_channels_last(graph, tensor) for tensor in node.args[:3]]
            new = insert(graph, node.target, *tensors, *node.args[3:], **node.kwargs)
        for part in node.users:
            part.meta["val"] = new.meta["val"][part.args[1]]
        node.replace_all_uses_with(new)
        graph.erase_node(node)


def _channels_last(graph: fx.Graph, node: fx.Node) -> fx.Node:
    from torch._inductor.inductor_prims import force_stride_order

    _, channels, height, width = node.meta["val"].shape
    strides = (height * width * channels, 1, width * channels, channels)
    return insert(graph, force_stride_order, node, strides)
