"""Adam and its variants, which compute what their namesakes in `torch.optim` do."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fstep.core import Number, Selector, Transform, factory
from fstep.core.checks import check_non_negative
from fstep.core.numerics import lerp, root, scalar
from fstep.transforms.common import beta_pair
from fstep.transforms.optimizers.base import Hyperparams, UpdateRule, decay_rule, optimizer, zeros
from fstep.transforms.optimizers.layerwise_decay import Rate


@factory
def adam(
    lr: Rate = 1e-3,
    *,
    betas: tuple[Number, Number] = (0.9, 0.999),
    eps: Number = 1e-8,
    weight_decay: Number = 0.0,
    weight_decay_on: Selector | None = None,
    amsgrad: bool = False,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
    name: str = "adam",
) -> Transform:
    """Adam, as `torch.optim.Adam`. Reports `lr`. At a parameter's t-th update:

        g = g + weight_decay * p
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        p = p - lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)

    With `amsgrad`, the last line takes the largest v so far.

    Args:
        lr: The learning rate: a number, a `hyper`, a schedule, a `layerwise_decay` or a dict.
        betas: The decay rates of the first and the second moment.
        eps: A small number that is added to the denominator.
        weight_decay: The strength of the weight decay.
        weight_decay_on: A selector of the parameters that decay. By default all do.
        amsgrad: Whether to divide by the largest second moment so far.
        maximize: Whether to go up the gradient instead of down.
        decoupled_weight_decay: Whether the decay is taken off the weights, as in `adamw`, instead
            of being added to the gradient.
        name: The transform's key in `state.opt_state`.

    Returns:
        The optimizer, as a transform.

    Raises:
        ValueError: A number is outside its range.
        TypeError: An option is not a number, a `hyper` or a schedule.

    >>> import fstep
    >>> step = fstep.make_step({"w": torch.ones(())}, lambda m, _: m["w"] ** 2, adam(0.1))
    >>> step(step.init(), None)[0].params["w"]
    tensor(0.9000)
    """
    check_non_negative(name, eps=eps)

    def prepare(hp: Hyperparams, t: Tensor) -> UpdateRule:
        lr, beta1, beta2, eps = hp["lr"], hp["beta1"], hp["beta2"], hp["eps"]
        decayed = decay_rule(hp, decoupled=decoupled_weight_decay)
        rest1, rest2 = 1 - beta1, 1 - beta2

        def rule(p: Tensor, g: Tensor, old: Sequence[Tensor], size: Tensor, unbias: Tensor) -> Any:
            p, g = decayed(p, g)
            m, v = lerp(old[0], g, rest1), lerp(old[1], g * g, rest2)
            new = (m, v, torch.maximum(old[2], v)) if amsgrad else (m, v)
            return torch.addcmul(p, m / (root(new[-1]) * unbias + eps), size), new

        return UpdateRule(rule, [-lr / (1 - beta1**t), (1 - beta2**t).rsqrt()])

    numbers = {**beta_pair(name, betas), "eps": eps}
    moments = zeros("exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if amsgrad else []))
    return optimizer(name, prepare, lr, weight_decay, weight_decay_on, maximize, numbers, moments)


@factory
def adamw(
    lr: Rate = 1e-3,
    *,
    betas: tuple[Number, Number] = (0.9, 0.999),
    eps: Number = 1e-8,
    weight_decay: Number = 1e-2,
    weight_decay_on: Selector | None = None,
    amsgrad: bool = False,
    maximize: bool = False,
    name: str = "adamw",
) -> Transform:
    """Adam with decoupled weight decay, as `torch.optim.AdamW`. Reports `lr`.

        p = p * (1 - lr * weight_decay), and then `adam` without decay

    Args:
        lr: The learning rate: a number, a `hyper`, a schedule, a `layerwise_decay` or a dict.
        betas: The decay rates of the first and the second moment.
        eps: A small number that is added to the denominator.
        weight_decay: The strength of the weight decay.
        weight_decay_on: A selector of the parameters that decay. By default all do.
        amsgrad: Whether to divide by the largest second moment so far.
        maximize: Whether to go up the gradient instead of down.
        name: The transform's key in `state.opt_state`.

    Returns:
        The optimizer, as a transform.

    Raises:
        ValueError: A number is outside its range.
        TypeError: An option is not a number, a `hyper` or a schedule.

    >>> import fstep
    >>> step = fstep.make_step({"w": torch.ones(())}, lambda m, _: m["w"] ** 2, adamw(0.1))
    >>> step(step.init(), None)[0].params["w"]
    tensor(0.8990)
    """
    return adam(
        lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        weight_decay_on=weight_decay_on,
        amsgrad=amsgrad,
        maximize=maximize,
        decoupled_weight_decay=True,
        name=name,
    )


@factory
def radam(
    lr: Rate = 1e-3,
    *,
    betas: tuple[Number, Number] = (0.9, 0.999),
    eps: Number = 1e-8,
    weight_decay: Number = 0.0,
    weight_decay_on: Selector | None = None,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    name: str = "radam",
) -> Transform:
    """Rectified Adam, as `torch.optim.RAdam`. Reports `lr`. With `adam`'s g, m and v:

        limit = 2 / (1 - beta2) - 1
        rho = limit - 2 * t * beta2**t / (1 - beta2**t)
        r = sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
        scale = r * sqrt(1 - beta2**t) / (sqrt(v) + eps) if rho > 5 else 1
        p = p - lr * scale * m / (1 - beta1**t)

    Args:
        lr: The learning rate: a number, a `hyper`, a schedule, a `layerwise_decay` or a dict.
        betas: The decay rates of the first and the second moment.
        eps: A small number that is added to the denominator.
        weight_decay: The strength of the weight decay.
        weight_decay_on: A selector of the parameters that decay. By default all do.
        decoupled_weight_decay: Whether the decay is taken off the weights, as in `adamw`, instead
            of being added to the gradient.
        maximize: Whether to go up the gradient instead of down.
        name: The transform's key in `state.opt_state`.

    Returns:
        The optimizer, as a transform.

    Raises:
        ValueError: A number is outside its range.
        TypeError: An option is not a number, a `hyper` or a schedule.

    >>> import fstep
    >>> step = fstep.make_step({"w": torch.ones(())}, lambda m, _: m["w"] ** 2, radam(0.1))
    >>> step(step.init(), None)[0].params["w"]
    tensor(0.8000)
    """
    check_non_negative(name, eps=eps)

    def prepare(hp: Hyperparams, t: Tensor) -> UpdateRule:
        beta1, beta2, eps = hp["beta1"], hp["beta2"], hp["eps"]
        decayed = decay_rule(hp, decoupled=decoupled_weight_decay)
        rest1, rest2 = 1 - beta1, 1 - beta2

        def rule(p: Tensor, g: Tensor, old: Sequence[Tensor], late: Tensor, early: Tensor) -> Any:
            p, g = decayed(p, g)
            m, v = lerp(old[0], g, rest1), lerp(old[1], g * g, rest2)
            return p - m * (late / (root(v) + eps) + early), (m, v)

        limit = scalar(2 / rest2 - 1, t.device)
        rho = limit - 2 * t * beta2**t / (1 - beta2**t)
        adapts = (rho > 5).to(t.dtype)
        # The floors matter only where r is not used, and keep it and its derivative finite there.
        r = (_rectifier(rho.clamp_min(5)) / _rectifier(limit.clamp_min(5))).sqrt()
        size = hp["lr"] / (1 - beta1**t)
        return UpdateRule(rule, [size * adapts * r * (1 - beta2**t).sqrt(), size * (1 - adapts)])

    numbers = {**beta_pair(name, betas), "eps": eps}
    moments = zeros("exp_avg", "exp_avg_sq")
    return optimizer(name, prepare, lr, weight_decay, weight_decay_on, maximize, numbers, moments)


@factory
def nadam(
    lr: Rate = 2e-3,
    *,
    betas: tuple[Number, Number] = (0.9, 0.999),
    eps: Number = 1e-8,
    weight_decay: Number = 0.0,
    weight_decay_on: Selector | None = None,
    momentum_decay: Number = 4e-3,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    name: str = "nadam",
) -> Transform:
    """Adam with Nesterov momentum, as `torch.optim.NAdam`. Reports `lr`. With `adam`'s g, m and v:

        mu(t) = beta1 * (1 - 0.96**(t * momentum_decay) / 2)
        M(t) = mu(1) * ... * mu(t)
        ahead = mu(t + 1) * m / (1 - M(t + 1)) + (1 - mu(t)) * g / (1 - M(t))
        p = p - lr * ahead / (sqrt(v / (1 - beta2**t)) + eps)

    Args:
        lr: The learning rate: a number, a `hyper`, a schedule, a `layerwise_decay` or a dict.
        betas: The decay rates of the first and the second moment.
        eps: A small number that is added to the denominator.
        weight_decay: The strength of the weight decay.
        weight_decay_on: A selector of the parameters that decay. By default all do.
        momentum_decay: How fast the momentum's schedule `mu` rises.
        decoupled_weight_decay: Whether the decay is taken off the weights, as in `adamw`, instead
            of being added to the gradient.
        maximize: Whether to go up the gradient instead of down.
        name: The transform's key in `state.opt_state`.

    Returns:
        The optimizer, as a transform.

    Raises:
        ValueError: A number is outside its range.
        TypeError: An option is not a number, a `hyper` or a schedule.

    >>> import fstep
    >>> step = fstep.make_step({"w": torch.ones(())}, lambda m, _: m["w"] ** 2, nadam(0.1))
    >>> step(step.init(), None)[0].params["w"]
    tensor(0.8944)
    """
    check_non_negative(name, eps=eps, momentum_decay=momentum_decay)

    def prepare(hp: Hyperparams, t: Tensor) -> UpdateRule:
        lr, beta1, beta2, eps = hp["lr"], hp["beta1"], hp["beta2"], hp["eps"]
        decayed = decay_rule(hp, decoupled=decoupled_weight_decay)
        rest1, rest2 = 1 - beta1, 1 - beta2

        def rule(p: Tensor, g: Tensor, old: Sequence[Tensor], *coefficients: Tensor) -> Any:
            of_m, of_g, unbias = coefficients
            p, g = decayed(p, g)
            m, v = lerp(old[0], g, rest1), lerp(old[1], g * g, rest2)
            return p - (of_m * m + of_g * g) / (root(v) * unbias + eps), (m, v)

        mu, next_mu = (beta1 * (1 - 0.96 ** (n * hp["momentum_decay"]) / 2) for n in (t, t + 1))
        product = hp["mu_product"] * mu
        of_m, of_g = lr * next_mu / (1 - product * next_mu), lr * (1 - mu) / (1 - product)
        return UpdateRule(rule, [of_m, of_g, (1 - beta2**t).rsqrt()], [product])

    numbers = {**beta_pair(name, betas), "eps": eps, "momentum_decay": momentum_decay}
    moments = zeros("exp_avg", "exp_avg_sq")
    scalars = {"mu_product": 1.0}
    return optimizer(
        name, prepare, lr, weight_decay, weight_decay_on, maximize, numbers, moments, scalars
    )


def _rectifier(rho: Tensor) -> Tensor:
    return (rho - 4) * (rho - 2) / rho
