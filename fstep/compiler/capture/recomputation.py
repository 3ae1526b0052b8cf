"""Keeping activation checkpointing's second forward pass where eager code has it.

In a trace it is a copy of the first, and depends on nothing in the backward pass. A compiler would
merge the two, or run it early, and all activations would be held after all.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fstep.core.internals import running_node
from fstep.core.ordering import OPTIMIZATION_BARRIER
from fstep.core.tracing import current_tracer


class Recomputation:
    """The watch for a backward pass that turns autograd on again, as every checkpoint does."""

    def __init__(self) -> None:
        self._pinned: set[int] = set()

    def before_operation(self) -> None:
        """Record an optimization barrier if this operation is the first to be recomputed."""
        if not torch.is_grad_enabled() or (node := running_node()) is None:
            return
        # With `create_graph`, autograd is on throughout, and what is recomputed stays alive.
        keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph()
        if not keeps_graph and node.number not in self._pinned:
            self._pinned.add(node.number)
            OPTIMIZATION_BARRIER()


def is_tracing() -> bool:
    """Whether this thread is. Another may be training in eager code."""
    return current_tracer() is not None


def within(mode: TorchFunctionMode, function: Callable[..., Any]) -> Callable[..., Any]:
    """A checkpointed function, which must be traced the second time as it was the first."""

    def again(*args: Any) -> Any:
        with mode:
            return function(*args)

    return again
