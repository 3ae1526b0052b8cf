"""Adding to a graph."""

from typing import Any

from torch import fx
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
