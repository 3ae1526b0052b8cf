"""cuBLAS can apply a ReLU as it stores a product, where Inductor would launch a kernel for it."""

import torch
from torch import Tensor, fx

from fstep.compiler.passes.memory import Memory
from fstep.core.operations import define

aten = torch.ops.aten

_VIEWS = (aten.view.default, aten._unsafe_view.default)


def fuse_activations(graph: fx.Graph, memory: Memory) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.relu.default):
        source = node.all_input_nodes[0]
        product = source.all_input_nodes[0] if source.target in _VIEWS else source
        if (
            product.target is aten.addmm.default
            and not product.kwargs
            and len(product.users) == len(source.users) == 1
            and product.all_input_nodes[0].meta["val"].ndim == 1
            and all(map(memory.is_constant, [product, node]))
        ):
            product.target = _addmm_relu
            memory.replace(node, by=source)


def _fake(bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1])


_addmm_relu = define(
    "addmm_relu(Tensor bias, Tensor a, Tensor b) -> Tensor", torch._addmm_activation, _fake
)
