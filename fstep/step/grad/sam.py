"""Sharpness-aware minimization."""

from typing import Any

import torch

from fstep.core import Number, TrainState, evolve, factory, hypers_in
from fstep.core.checks import check_non_negative
from fstep.core.numerics import cast, global_norm, widen
from fstep.step.grad.methods import Differentiate, Gradients, value_in
from fstep.step.grad.result import GradResult


@factory
def sam(rho: Number = 0.05, *, adaptive: bool = False) -> Gradients:
    """Sharpness-aware minimization: the gradient at the worst point within a distance `rho`.

        e = rho * g(p) / |g(p)|                  (with `adaptive`: rho * p**2 * g / |p * g|)
        g = g(p + e)

    Both passes cover the whole batch and make the same random draws. Metrics, buffers and carry
    are those of the first, so BatchNorm's statistics move once. Reports `sharpness`, which is
    `loss(p + e) - loss(p)`.

    Args:
        rho: The distance: a number, a `hyper`, or a schedule of `state.applied`.
        adaptive: Whether to measure it relative to each weight's size, as ASAM does.

    Returns:
        A value for `make_step(gradients=...)`.

    Raises:
        ValueError: `rho` is negative.

    >>> import fstep
    >>> step = fstep.make_step(
    ...     {"w": torch.tensor(1.0)}, lambda m, _: m["w"] ** 2, fstep.sgd(0.25), gradients=sam(0.5)
    ... )
    >>> state, metrics = step(step.init(), None)
    >>> state.params["w"], metrics["sharpness"]
    (tensor(0.2500), tensor(1.2500))
    """
    check_non_negative("sam", rho=rho)

    def of_batch(differentiate: Differentiate, state: TrainState, batch: Any) -> GradResult:
        here = differentiate(state, batch)
        units = {k: widen(state.params[k]).abs() if adaptive else 1.0 for k in here.grads}
        ascent = {k: units[k] * widen(g) for k, g in here.grads.items()}
        norm = global_norm(ascent.values(), 2.0, state.applied.device)
        factor = cast(value_in(rho, state) / torch.where(norm == 0, 1, norm), norm.dtype)
        moved = {
            k: cast(state.params[k] + factor * units[k] * direction, state.params[k].dtype)
            for k, direction in ascent.items()
        }
        there = differentiate(evolve(state, params=state.params | moved), batch)
        # An overflow in the first pass must reach the loss scaler and the guards.
        grads = {
            k: torch.where(norm.isfinite(), g, here.grads.get(k, g)) for k, g in there.grads.items()
        }
        return here.replace(grads=grads, metrics={"sharpness": there.loss - here.loss})

    return Gradients(of_batch, hypers=hypers_in([rho]))
