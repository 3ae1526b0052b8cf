"""Pinning when a compiled step computes something."""

import torch
from torch import fx

from fstep.core.operations import define
from fstep.core.tracing import current_tracer

OPTIMIZATION_BARRIER = define("optimization_barrier() -> ()", lambda: None, lambda: None)
torch.fx.has_side_effect(OPTIMIZATION_BARRIER)


def optimization_barrier() -> None:
    """Have a graph finish all that was traced before this call, before it begins what follows.

    No operation is merged, fused or moved across it, and a tensor that is used on both sides is
    stored. It costs nothing when the graph runs, and does nothing in eager code.
    """
    if current_tracer() is not None:
        OPTIMIZATION_BARRIER()


def has_optimization_barriers(graph: fx.Graph) -> bool:
    return bool(graph.find_nodes(op="call_function", target=OPTIMIZATION_BARRIER))
