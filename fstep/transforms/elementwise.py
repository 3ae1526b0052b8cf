"""Changes to single entries of the gradients: zeroing, scaling and noise."""

import math
from typing import Any

import torch
from torch import Tensor

from fstep.core import Flow, Number, Selector, Sum, Transform, factory, hypers_in, selected
from fstep.core.checks import check_range
from fstep.core.foreach import foreach, rows_of
from fstep.core.numerics import cast, scalar, widen
from fstep.transforms.common import schedule_count, tick


@factory
def zero_nonfinite(*, keep_nan: bool = False, name: str = "zero_nonfinite") -> Transform:
    """Set each infinite or NaN entry of the gradients to 0, and go on with the rest.

    With `keep_nan`, only infinities are zeroed, and a guard after it still refuses a NaN. It
    reports the number of entries as the `Sum` `<name>/entries`. An overflow under
    `precision="fp16"` skips the step all the same.

    Args:
        keep_nan: Whether to zero only the infinities.
        name: The transform's key in `state.opt_state`, and its name in metrics.

    Returns:
        The transform.

    Raises:
        ValueError: From `chain`, if it comes after the optimizer.

    >>> import fstep
    >>> transform = fstep.chain(zero_nonfinite(), fstep.sgd(1.0))
    >>> step = fstep.make_step({"w": torch.ones(3)}, lambda m, x: m["w"] @ x, transform)
    >>> state, metrics = step(step.init(), torch.tensor([0.5, math.inf, math.nan]))
    >>> state.params["w"], metrics["zero_nonfinite/entries"].item()
    (tensor([0.5000, 1.0000, 1.0000]), 2)
    """

    def update(flow: Flow, opt_state: None) -> tuple[Flow, None]:
        bad = {k: g.isinf() if keep_nan else ~g.isfinite() for k, g in flow.grads.items()}
        grads = {key: torch.where(bad[key], 0, g) for key, g in flow.grads.items()}
        entries = sum((mask.sum() for mask in bad.values()), scalar(0, flow.loss.device))
        metrics = flow.metrics | {f"{name}/entries": Sum(entries)}
        return flow.replace(grads=grads, metrics=metrics), opt_state

    return Transform(name, lambda params, buffers: None, update, "gradients")


@factory
def scale_grads(factor: Number, *, select: Selector = "*", name: str = "scale_grads") -> Transform:
    """Multiply the selected gradients by `factor`, which may be negative.

        g = factor * g

    Adam and its kind divide a constant factor out again. To give them a rate for each part of a
    model, use `partition`.

    Args:
        factor: The multiplier.
        select: A selector of the parameters whose gradients it changes.
        name: The transform's key in `state.opt_state`, and its name in metrics.

    Returns:
        The transform.

    Raises:
        ValueError: An argument is outside its range.

    >>> import fstep
    >>> transform = fstep.chain(scale_grads(0.25, select="b"), fstep.sgd(1.0))
    >>> model = {"a": torch.zeros(()), "b": torch.zeros(())}
    >>> step = fstep.make_step(model, lambda m, x: m["a"] + m["b"], transform)
    >>> dict(step(step.init(), None)[0].params)
    {'a': tensor(-1.), 'b': tensor(-0.2500)}
    """
    check_range(name, math.isfinite, "finite", factor=factor)

    def update(flow: Flow, opt_state: Any) -> tuple[Flow, Any]:
        count, opt_state = tick(opt_state)
        now = flow.resolve(factor, count)
        rows = rows_of(_chosen(select, flow, name))
        grads = foreach(lambda g: cast(widen(g) * now, g.dtype), rows)
        return flow.replace(grads=flow.grads | grads), opt_state

    return Transform(name, schedule_count(factor), update, "gradients", hypers=hypers_in([factor]))


@factory
def add_noise(std: Number, *, select: Selector = "*", name: str = "add_noise") -> Transform:
    """Add Gaussian noise to the selected gradients, drawn from the state's `rng` and `step`.

        g = g + std * N(0, 1)

    Args:
        std: The standard deviation. It may be a schedule, such as `lambda n: 0.1 / (1 + n) **
            0.275`.
        select: A selector of the parameters whose gradients it changes.
        name: The transform's key in `state.opt_state`, and its name in metrics.

    Returns:
        The transform.

    Raises:
        ValueError: An argument is outside its range.

    >>> import fstep
    >>> transform = fstep.chain(add_noise(2.0), fstep.sgd(1.0))
    >>> step = fstep.make_step({"w": torch.zeros(9999)}, lambda m, x: m["w"].sum(), transform)
    >>> f"{step(step.init(), None)[0].params['w'].std():.1f}"
    '2.0'
    """
    check_range(name, lambda value: 0 <= value < math.inf, "finite and not negative", std=std)

    def update(flow: Flow, opt_state: Any) -> tuple[Flow, Any]:
        count, opt_state = tick(opt_state)
        now = flow.resolve(std, count)

        def noisy(g: Tensor) -> Tensor:
            wide = widen(g)
            noise = torch.randn(g.shape, dtype=wide.dtype, device=g.device)
            return cast(wide + now * noise, g.dtype)

        grads = {key: noisy(g) for key, g in _chosen(select, flow, name).items()}
        return flow.replace(grads=flow.grads | grads), opt_state

    return Transform(name, schedule_count(std), update, "gradients", hypers=hypers_in([std]))


def _chosen(select: Selector, flow: Flow, owner: str) -> dict[str, Tensor]:
    return {k: flow.grads[k] for k in selected(select, flow.params, owner) if k in flow.grads}
