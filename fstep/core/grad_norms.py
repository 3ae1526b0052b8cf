"""The norm of a flow's gradients, taken once for a guard and for the clip that follows it.

This is for eager code. In a graph, the compiler merges the two.
"""

import torch
from torch import Tensor

from fstep.core.flow import Flow
from fstep.core.foreach import is_launched
from fstep.core.internals import is_readable, write_counts
from fstep.core.numerics import global_norm


def grad_norm(flow: Flow, order: float) -> Tensor:
    """The `global_norm` of the flow's gradients."""
    grads, loss = flow.grads.values(), flow.loss
    is_eager = (is_readable(loss) or is_launched(loss)) and not torch.is_inference_mode_enabled()
    if not is_eager or set(map(type, grads)) != {Tensor}:
        return global_norm(grads, order, loss.device)
    known, key = vars(flow.grads).setdefault("_norms", {}), (order, *write_counts(grads))
    if key not in known:
        known[key] = global_norm(grads, order, loss.device)
    return known[key]


def forget_norms(flow: Flow) -> None:
    """Have the next `grad_norm` look at the gradients again."""
    vars(flow.grads).pop("_norms", None)
