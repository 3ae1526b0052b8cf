"""Looking at a graph's nodes, and adding to them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx._lazy_graph_module import _LazyGraphModule

aten = torch.ops.aten

PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)


def insert(graph: fx.Graph, op: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
    """`graph.call_function`, with the fake value and the scope that later passes look at."""
    node = graph.call_function(op, args, kwargs)
    node.meta["is_update"] = node.prev.meta.get("is_update", False)
    sources = node.all_input_nodes or graph.find_nodes(op="placeholder")
    fake_args, fake_kwargs = fx.map_arg((args, kwargs), lambda source: source.meta["val"])
    mode: Any = detect_fake_mode([source.meta["val"] for source in sources])
    with mode, enable_python_dispatcher():
        node.meta["val"] = op(*fake_args, **fake_kwargs)
    return node


def pass_through(op: Any, node: fx.Node, position: int) -> None:
    """Put an operation that keeps its operand's values between a node and one of its arguments."""
    with node.graph.inserting_before(node):
        node.update_arg(position, insert(node.graph, op, node.args[position]))


def subgraph(
    module: fx.GraphModule,
    inputs: Sequence[fx.Node],
    work: Sequence[fx.Node],
    outputs: Sequence[fx.Node],
) -> fx.GraphModule:
    """A module of copies of some nodes. They get new names, so equal parts share a cache entry."""
    graph, copies = fx.Graph(), {}
    for number, node in enumerate(inputs):
        copies[node] = graph.placeholder(f"input_{number}")
        copies[node].meta["val"] = node.meta["val"]
    for node in work:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs)
        copies[node].meta = dict(node.meta)
    graph.output(fx.map_arg(list(outputs), copies.__getitem__))
    return lazy_module(module, graph)


def lazy_module(root: fx.GraphModule, graph: fx.Graph) -> fx.GraphModule:
    """A module that writes its Python code only if it is asked for, since that is slow."""
    return _LazyGraphModule(root, graph)


def layout_of(tensor: Tensor) -> list[tuple[int, int]]:
    """The size and stride of each dimension. A stride that is never taken counts as 0."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [(size, stride if size > 1 else 0) for size, stride in pairs]


def tensors_of(node: fx.Node) -> list[Tensor]:
    """The fake tensors that the node gives."""
    return [x for x in _values(node) if isinstance(x, Tensor)]


def form_of(node: fx.Node) -> str:
    """The dtype, shape, strides and offset of each tensor that the node gives, as text."""
    return repr(
        [
            (x.dtype, tuple(x.shape), x.stride(), x.storage_offset())
            if isinstance(x, Tensor)
            else x
            for x in _values(node)
        ]
    )


def is_pointwise(node: fx.Node) -> bool:
    """Whether torch tags the node's operation as elementwise. Casts have no such tag."""
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_symbolic(node: fx.Node) -> bool:
    """Whether it gives a number, or a tensor of a size, that is not known until the graph runs."""
    return any(
        isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool)
        or (isinstance(x, Tensor) and type(x.numel()) is not int)
        for x in _values(node)
    )


def hint_of(size: Any) -> int:
    """A symbolic size as it was traced, with no guard on it. 0 if it depends on data."""
    return size if isinstance(size, int) else size.node.hint or 0


def decides_a_size(node: fx.Node) -> bool:
    """Whether a size depends on its values. Two such nodes must stay two, since torch would find
    one symbol where the trace has two."""
    return any(user.meta.get("unbacked_bindings") for user in node.users)


def symbols_of(graph: fx.Graph) -> list[torch.SymInt]:
    """The symbolic sizes among the graph's inputs."""
    inputs = [node.meta["val"] for node in graph.find_nodes(op="placeholder")]
    return [x for x in inputs if isinstance(x, torch.SymInt)]


def _values(node: fx.Node) -> list[Any]:
    value = node.meta.get("val")
    return [value] if isinstance(value, Tensor) else pytree.tree_leaves(value)
