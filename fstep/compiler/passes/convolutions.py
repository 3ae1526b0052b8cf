"""oneDNN convolves channels-last tensors as they are, and rearranges any other at every call.
Inductor lays the forward pass out that way, but converts to and fro around the backward pass."""

import torch
from torch import Tensor, fx

from fstep.compiler.passes.nodes import insert

aten = torch.ops.aten


def differentiate_channels_last(graph: fx.Graph) -> None:
    if not (torch.backends.mkldnn.is_available() and torch._C._get_mkldnn_enabled()):
        return
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        values = [tensor.meta["val"] for tensor in node.args[:3]]
        if not all(x.is_cpu and x.ndim == 4 and x.dtype != torch.float64 for x in values):
            continue
        if _trips_onednn(values[2], node.args[4]):
            continue
        with graph.inserting_before(node):
            tensors = [_channels_last(graph, tensor) for tensor in node.args[:3]]
            new = insert(graph, node.target, *tensors, *node.args[3:], **node.kwargs)
        for part in node.users:
            part.meta["val"] = new.meta["val"][part.args[1]]
        node.replace_all_uses_with(new)
        graph.erase_node(node)


def _trips_onednn(filters: Tensor, stride: list[int]) -> bool:
    """Channels-last, it gives a wrong gradient for strided 1 x 1 filters with fewer channels than
    a vector has lanes, and writes past its buffer: github.com/uxlfoundation/oneDNN/issues/6035."""
    return filters.shape[1] < 16 and filters.shape[2:] == (1, 1) and max(stride) > 1


def _channels_last(graph: fx.Graph, node: fx.Node) -> fx.Node:
    from torch._inductor.inductor_prims import force_stride_order

    _, channels, height, width = node.meta["val"].shape
    strides = (height * width * channels, 1, width * channels, channels)
    return insert(graph, force_stride_order, node, strides)
