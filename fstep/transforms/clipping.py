"""Limits on the size of gradients."""

from typing import Any

import torch
from torch import Tensor

from fstep.core.flow import Flow
from fstep.core.hyper import Number, hypers_in
from fstep.core.numerics import cast, global_norm, widen
from fstep.core.transform import Transform
from fstep.transforms.common import check_range, report, schedule_count, tick


def clip_by_global_norm(
    max_norm: Number, norm_type: float | str = 2.0, *, name: str = "clip_by_global_norm"
) -> Transform:
    """Scale all gradients down together, as `torch.nn.utils.clip_grad_norm_` does.

        g = g * min(1, max_norm / (norm + 1e-6))

    `norm_type` is the order of the norm, `inf` included. Reports the norm before clipping as
    `grad_norm`, so `max_norm=float("inf")` only measures.
    """
    order = float(norm_type)
    check_range(name, lambda value: value >= 0, "0 or more", max_norm=max_norm, norm_type=order)

    def update(flow: Flow, own: Any) -> tuple[Flow, Any]:
        count, own = tick(own)
        norm = global_norm(flow.grads.values(), order, flow.loss.device)
        factor = torch.clamp(flow.resolve(max_norm, count) / (norm + 1e-6), max=1.0)
        factor = cast(factor, norm.dtype)
        grads = {key: cast(widen(g) * factor, g.dtype) for key, g in flow.grads.items()}
        return report(flow.replace(grads=grads), name, "grad_norm", norm), own

    init = schedule_count(max_norm)
    return Transform(name, init, update, "gradients", hypers=hypers_in([max_norm]))


def clip_by_value(clip_value: Number, *, name: str = "clip_by_value") -> Transform:
    """Clamp each gradient entry, as `torch.nn.utils.clip_grad_value_` does.

    g = min(max(g, -clip_value), clip_value)
    """
    check_range(name, lambda value: value >= 0, "0 or more", clip_value=clip_value)

    def update(flow: Flow, own: Any) -> tuple[Flow, Any]:
        count, own = tick(own)
        limit: Tensor = flow.resolve(clip_value, count)
        grads = {key: cast(g.clamp(-limit, limit), g.dtype) for key, g in flow.grads.items()}
        return flow.replace(grads=grads), own

    init = schedule_count(clip_value)
    return Transform(name, init, update, "gradients", hypers=hypers_in([clip_value]))
