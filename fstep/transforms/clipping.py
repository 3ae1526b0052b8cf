"""Limits on the size of gradients."""

from typing import Any

import torch
from torch import Tensor

from fstep.core import Flow, Number, Selector, Transform, factory, hypers_in, selected
from fstep.core.checks import check_range
from fstep.core.foreach import foreach, rows_of
from fstep.core.grad_norms import grad_norm
from fstep.core.numerics import can_branch_on, cast, widen
from fstep.transforms.common import report, schedule_count, tick


@factory
def clip_by_global_norm(
    max_norm: Number, norm_type: float | str = 2.0, *, name: str = "clip_by_global_norm"
) -> Transform:
    """Scale all gradients down together, as `torch.nn.utils.clip_grad_norm_` does.

        g = g * min(1, max_norm / (norm + 1e-6))

    `norm_type` is the order of the norm, `inf` included. Reports the norm before clipping as
    `grad_norm`, so `max_norm=float("inf")` only measures.

    Args:
        max_norm: The largest norm that all gradients together may have.
        norm_type: The order of the norm, which may be `inf`.
        name: The transform's key in `state.opt_state`, and its name in metrics.

    Returns:
        The transform.

    Raises:
        ValueError: An argument is outside its range.

    >>> import fstep
    >>> transform = fstep.chain(clip_by_global_norm(1.0), fstep.sgd(1.0))
    >>> step = fstep.make_step({"w": torch.zeros(2)}, lambda m, x: m["w"] @ x, transform)
    >>> state, metrics = step(step.init(), torch.tensor([3.0, 4.0]))
    >>> state.params["w"], metrics["grad_norm"]
    (tensor([-0.6000, -0.8000]), tensor(5.))
    """
    order = float(norm_type)
    check_range(name, lambda value: value >= 0, "0 or more", max_norm=max_norm, norm_type=order)

    def update(flow: Flow, opt_state: Any) -> tuple[Flow, Any]:
        count, opt_state = tick(opt_state)
        norm = grad_norm(flow, order)
        factor = torch.clamp(flow.resolve(max_norm, count) / (norm + 1e-6), max=1.0)
        factor = cast(factor, norm.dtype)
        if not can_branch_on(factor) or float(factor) != 1:
            grads = foreach(lambda g: cast(widen(g) * factor, g.dtype), rows_of(flow.grads))
            flow = flow.replace(grads=grads)
        return report(flow, name, "grad_norm", norm), opt_state

    init = schedule_count(max_norm)
    return Transform(name, init, update, "gradients", hypers=hypers_in([max_norm]))


@factory
def clip_by_value(clip_value: Number, *, name: str = "clip_by_value") -> Transform:
    """Clamp each gradient entry, as `torch.nn.utils.clip_grad_value_` does.

        g = min(max(g, -clip_value), clip_value)

    Args:
        clip_value: The largest magnitude that an entry may have.
        name: The transform's key in `state.opt_state`, and its name in metrics.

    Returns:
        The transform.

    Raises:
        ValueError: An argument is outside its range.

    >>> import fstep
    >>> transform = fstep.chain(clip_by_value(2.0), fstep.sgd(1.0))
    >>> step = fstep.make_step({"w": torch.zeros(2)}, lambda m, x: m["w"] @ x, transform)
    >>> step(step.init(), torch.tensor([1.0, 4.0]))[0].params["w"]
    tensor([-1., -2.])
    """
    check_range(name, lambda value: value >= 0, "0 or more", clip_value=clip_value)

    def update(flow: Flow, opt_state: Any) -> tuple[Flow, Any]:
        count, opt_state = tick(opt_state)
        limit: Tensor = flow.resolve(clip_value, count)
        grads = foreach(lambda g: cast(g.clamp(-limit, limit), g.dtype), rows_of(flow.grads))
        return flow.replace(grads=grads), opt_state

    init = schedule_count(clip_value)
    return Transform(name, init, update, "gradients", hypers=hypers_in([clip_value]))


@factory
def clip_adaptive(
    max_ratio: Number = 0.01,
    *,
    eps: Number = 1e-3,
    select: Selector = "*",
    name: str = "clip_adaptive",
) -> Transform:
    """Limit each unit's gradient by the size of its weights (Brock et al., 2021).

        g = g * min(1, max_ratio * max(norm(p), eps) / norm(g))

    A unit is one index of dimension 0, such as a row of a matrix or a filter of a convolution. A
    vector is one unit. `eps` lets weights that start at 0 move.

    Args:
        max_ratio: The largest ratio of a unit's gradient norm to its weight norm.
        eps: The floor of the weight norm.
        select: A selector of the parameters whose gradients it changes.
        name: The transform's key in `state.opt_state`, and its name in metrics.

    Returns:
        The transform.

    Raises:
        ValueError: An argument is outside its range.

    >>> import fstep
    >>> transform = fstep.chain(clip_adaptive(0.1), fstep.sgd(1.0))
    >>> model = {"w": torch.tensor([[1.0], [100.0]])}
    >>> step = fstep.make_step(model, lambda m, x: m["w"].sum(), transform)
    >>> step(step.init(), None)[0].params["w"].flatten()
    tensor([ 0.9000, 99.0000])
    """
    check_range(name, lambda value: value > 0, "above 0", max_ratio=max_ratio, eps=eps)

    def update(flow: Flow, opt_state: Any) -> tuple[Flow, Any]:
        count, opt_state = tick(opt_state)
        ratio, floor = flow.resolve(max_ratio, count), flow.resolve(eps, count)

        def clipped(g: Tensor, p: Tensor) -> Tensor:
            limit, norm = ratio * _unit_norms(p).clamp_min(floor), _unit_norms(g)
            # Dividing by 1 where there is nothing to clip keeps 0/0 out of a meta-gradient.
            is_within = norm <= limit
            factor = torch.where(is_within, 1, limit / torch.where(is_within, 1, norm))
            return cast(widen(g) * factor, g.dtype)

        keys = [key for key in selected(select, flow.params, name) if key in flow.grads]
        grads = {key: clipped(flow.grads[key], flow.params[key]) for key in keys}
        return flow.replace(grads=flow.grads | grads), opt_state

    init = schedule_count(max_ratio, eps)
    return Transform(name, init, update, "gradients", hypers=hypers_in([max_ratio, eps]))


def _unit_norms(tensor: Tensor) -> Tensor:
    dims = tuple(range(1, tensor.ndim)) or None
    return torch.linalg.vector_norm(widen(tensor), dim=dims, keepdim=True)
