"""Optimizers for large batches, which size each tensor's step by that tensor's norm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from fstep.core import Number, Selector, Transform, factory
from fstep.core.checks import check_non_negative
from fstep.core.numerics import lerp, root
from fstep.transforms.common import beta_pair
from fstep.transforms.optimizers.base import Hyperparams, UpdateRule, decay_rule, optimizer, zeros
from fstep.transforms.optimizers.layerwise_decay import Rate


@factory
def lars(
    lr: Rate = 1.0,
    *,
    momentum: Number = 0.9,
    weight_decay: Number = 0.0,
    weight_decay_on: Selector | None = None,
    trust_coefficient: Number = 1e-3,
    maximize: bool = False,
    name: str = "lars",
) -> Transform:
    """LARS (You, Gitman and Ginsburg, 2017). Reports `lr`. With |x| the norm of a whole tensor:

        trust = trust_coefficient * |p| / (|g| + weight_decay * |p|)      (1 if either side is 0)
        b = momentum * b + lr * trust * (g + weight_decay * p)
        p = p - b

    Args:
        lr: The learning rate: a number, a `hyper`, a schedule, a `layerwise_decay` or a dict.
        momentum: The decay rate of the momentum.
        weight_decay: The strength of the weight decay.
        weight_decay_on: A selector of the parameters that decay. By default all do.
        trust_coefficient: The size of a step relative to the weights, at a rate of 1.
        maximize: Whether to go up the gradient instead of down.
        name: The transform's key in `state.opt_state`.

    Returns:
        The optimizer, as a transform.

    Raises:
        ValueError: A number is outside its range.
        TypeError: An option is not a number, a `hyper` or a schedule.

    >>> import fstep
    >>> step = fstep.make_step({"w": torch.ones(())}, lambda m, _: m["w"] ** 2, lars(10.0))
    >>> step(step.init(), None)[0].params["w"]
    tensor(0.9900)
    """
    numbers = {"momentum": momentum, "trust_coefficient": trust_coefficient}
    check_non_negative(name, **numbers)

    def prepare(hp: Hyperparams, t: Tensor) -> UpdateRule:
        decayed = decay_rule(hp, decoupled=False)

        def rule(p: Tensor, g: Tensor, old: Sequence[Tensor]) -> Any:
            norm = vector_norm(p)
            bound = vector_norm(g) + hp["weight_decay"] * norm
            trust = _trust(norm, bound, hp["trust_coefficient"])
            p, g = decayed(p, g)
            b = hp["momentum"] * old[0] + hp["lr"] * trust * g
            return p - b, (b,)

        return UpdateRule(rule, is_elementwise=False)

    moments = zeros("velocity")
    return optimizer(name, prepare, lr, weight_decay, weight_decay_on, maximize, numbers, moments)


@factory
def lamb(
    lr: Rate = 1e-3,
    *,
    betas: tuple[Number, Number] = (0.9, 0.999),
    eps: Number = 1e-6,
    weight_decay: Number = 0.0,
    weight_decay_on: Selector | None = None,
    maximize: bool = False,
    name: str = "lamb",
) -> Transform:
    """LAMB (You et al., 2020). Reports `lr`. With `adam`'s m and v, and |x| a tensor's norm:

        u = m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * p
        p = p - lr * |p| / |u| * u                    (the ratio is 1 if either norm is 0)

    Args:
        lr: The learning rate: a number, a `hyper`, a schedule, a `layerwise_decay` or a dict.
        betas: The decay rates of the first and the second moment.
        eps: A small number that is added to the denominator.
        weight_decay: The strength of the weight decay.
        weight_decay_on: A selector of the parameters that decay. By default all do.
        maximize: Whether to go up the gradient instead of down.
        name: The transform's key in `state.opt_state`.

    Returns:
        The optimizer, as a transform.

    Raises:
        ValueError: A number is outside its range.
        TypeError: An option is not a number, a `hyper` or a schedule.

    >>> import fstep
    >>> step = fstep.make_step({"w": torch.ones(())}, lambda m, _: m["w"] ** 2, lamb(0.1))
    >>> step(step.init(), None)[0].params["w"]
    tensor(0.9000)
    """
    check_non_negative(name, eps=eps)

    def prepare(hp: Hyperparams, t: Tensor) -> UpdateRule:
        beta1, beta2, eps = hp["beta1"], hp["beta2"], hp["eps"]
        decayed = decay_rule(hp, decoupled=False)
        rest1, rest2 = 1 - beta1, 1 - beta2

        def rule(p: Tensor, g: Tensor, old: Sequence[Tensor], *unbias: Tensor) -> Any:
            m, v = lerp(old[0], g, rest1), lerp(old[1], g * g, rest2)
            p, u = decayed(p, m * unbias[0] / (root(v) * unbias[1] + eps))
            return p - hp["lr"] * _trust(vector_norm(p), vector_norm(u), 1.0) * u, (m, v)

        return UpdateRule(rule, [1 / (1 - beta1**t), (1 - beta2**t).rsqrt()], is_elementwise=False)

    numbers = {**beta_pair(name, betas), "eps": eps}
    moments = zeros("exp_avg", "exp_avg_sq")
    return optimizer(name, prepare, lr, weight_decay, weight_decay_on, maximize, numbers, moments)


def _trust(weights: Tensor, step: Tensor, coefficient: Tensor | float) -> Tensor:
    """`coefficient * weights / step` for two norms, or 1, so that zero weights can move."""
    undefined = (weights == 0) | (step == 0)
    # The inner `where` keeps 0 / 0 out of the derivative.
    return torch.where(undefined, 1.0, coefficient * weights / torch.where(undefined, 1.0, step))
