"""Looking at a graph's nodes, and adding to them."""

from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode


def insert(graph: fx.Graph, op: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
    """`graph.call_function`, and the fake value that later passes look at."""
    node = graph.call_function(op, args, kwargs)
    sources = node.all_input_nodes or graph.find_nodes(op="placeholder")
    fake_args, fake_kwargs = fx.map_arg((args, kwargs), lambda source: source.meta["val"])
    mode: Any = detect_fake_mode([source.meta["val"] for source in sources])
    with mode, enable_python_dispatcher():
        node.meta["val"] = op(*fake_args, **fake_kwargs)
    return node


def tensors_of(node: fx.Node) -> list[Tensor]:
    """The fake tensors that the node gives."""
    return [x for x in pytree.tree_leaves(node.meta.get("val")) if isinstance(x, Tensor)]


def is_symbolic(node: fx.Node) -> bool:
    """Whether it gives a number, or a tensor of a size, that is not known until the graph runs."""
    return any(
        isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool)
        or (isinstance(x, Tensor) and type(x.numel()) is not int)
        for x in pytree.tree_leaves(node.meta.get("val"))
    )
