"""Optimizers that divide a gradient by the root of its past squares."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fstep.core import Number, Selector, Transform, factory
from fstep.core.checks import check_fraction, check_non_negative
from fstep.core.numerics import lerp, root
from fstep.transforms.common import is_zero
from fstep.transforms.optimizers.base import Hyperparams, UpdateRule, decay_rule, optimizer, zeros
from fstep.transforms.optimizers.layerwise_decay import Rate


@factory
def rmsprop(
    lr: Rate = 1e-2,
    *,
    alpha: Number = 0.99,
    eps: Number = 1e-8,
    weight_decay: Number = 0.0,
    weight_decay_on: Selector | None = None,
    momentum: Number = 0.0,
    centered: bool = False,
    maximize: bool = False,
    name: str = "rmsprop",
) -> Transform:
    """RMSprop, as `torch.optim.RMSprop`. Reports `lr`.

        g = g + weight_decay * p
        v = alpha * v + (1 - alpha) * g**2
        m = alpha * m + (1 - alpha) * g if centered else 0
        b = momentum * b + g / (sqrt(v - m**2) + eps)
        p = p - lr * b

    Args:
        lr: The learning rate: a number, a `hyper`, a schedule, a `layerwise_decay` or a dict.
        alpha: The decay rate of the mean of squares.
        eps: A small number that is added to the denominator.
        weight_decay: The strength of the weight decay.
        weight_decay_on: A selector of the parameters that decay. By default all do.
        momentum: The decay rate of the momentum.
        centered: Whether to divide by the gradients' standard deviation instead of their root mean
            square.
        maximize: Whether to go up the gradient instead of down.
        name: The transform's key in `state.opt_state`.

    Returns:
        The optimizer, as a transform.

    Raises:
        ValueError: A number is outside its range.
        TypeError: An option is not a number, a `hyper` or a schedule.

    >>> import fstep, torch
    >>> step = fstep.make_step({"w": torch.ones(())}, lambda m, _: m["w"] ** 2, rmsprop(0.01))
    >>> step(step.init(), None)[0].params["w"]
    tensor(0.9000)
    """
    check_non_negative(name, eps=eps, momentum=momentum)
    check_fraction(name, alpha=alpha)
    moments = zeros("square_avg")
    if centered:
        moments |= zeros("grad_avg")
    if not is_zero(momentum):
        moments |= zeros("momentum_buffer")

    def prepare(hp: Hyperparams, t: Tensor) -> UpdateRule:
        decayed, rest = decay_rule(hp, decoupled=False), 1 - hp["alpha"]

        def rule(p: Tensor, g: Tensor, old: Sequence[Tensor]) -> Any:
            p, g = decayed(p, g)
            variance = lerp(old[0], g * g, rest)
            new = [variance]
            if centered:
                new.append(m := lerp(old[1], g, rest))
                variance = variance - m * m
            b = g / (root(variance) + hp["eps"])
            if not is_zero(momentum):
                new.append(b := hp["momentum"] * old[-1] + b)
            return p - hp["lr"] * b, new

        return UpdateRule(rule)

    numbers = {"alpha": alpha, "eps": eps, "momentum": momentum}
    return optimizer(name, prepare, lr, weight_decay, weight_decay_on, maximize, numbers, moments)


@factory
def adagrad(
    lr: Rate = 1e-2,
    *,
    lr_decay: Number = 0.0,
    weight_decay: Number = 0.0,
    weight_decay_on: Selector | None = None,
    initial_accumulator_value: Number = 0.0,
    eps: Number = 1e-10,
    maximize: bool = False,
    name: str = "adagrad",
) -> Transform:
    """Adagrad, as `torch.optim.Adagrad`. Reports `lr`, without `lr_decay`. At the t-th update:

        g = g + weight_decay * p
        s = s + g**2                                  (s starts at initial_accumulator_value)
        p = p - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    Args:
        lr: The learning rate: a number, a `hyper`, a schedule, a `layerwise_decay` or a dict.
        lr_decay: How fast the rate falls with the number of updates.
        weight_decay: The strength of the weight decay.
        weight_decay_on: A selector of the parameters that decay. By default all do.
        initial_accumulator_value: The value at which the sum of squares starts.
        eps: A small number that is added to the denominator.
        maximize: Whether to go up the gradient instead of down.
        name: The transform's key in `state.opt_state`.

    Returns:
        The optimizer, as a transform.

    Raises:
        ValueError: A number is outside its range.
        TypeError: An option is not a number, a `hyper` or a schedule.

    >>> import fstep, torch
    >>> step = fstep.make_step({"w": torch.ones(())}, lambda m, _: m["w"] ** 2, adagrad(0.1))
    >>> step(step.init(), None)[0].params["w"]
    tensor(0.9000)
    """
    numbers = {"lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value}
    numbers["eps"] = eps
    check_non_negative(name, **numbers)

    def prepare(hp: Hyperparams, t: Tensor) -> UpdateRule:
        decayed = decay_rule(hp, decoupled=False)

        def rule(p: Tensor, g: Tensor, old: Sequence[Tensor], size: Tensor, start: Tensor) -> Any:
            p, g = decayed(p, g)
            s = old[0] + start + g * g
            return p - size * g / (root(s) + hp["eps"]), (s,)

        # The sum gets its start at the first update, since `init` cannot read a hyper.
        start = hp["initial_accumulator_value"] * (t == 1).to(t.dtype)
        return UpdateRule(rule, [hp["lr"] / (1 + (t - 1) * hp["lr_decay"]), start])

    moments = zeros("sum")
    return optimizer(name, prepare, lr, weight_decay, weight_decay_on, maximize, numbers, moments)
