"""Optimizers that keep a momentum and nothing else."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fstep.core import Number, Selector, Transform, factory
from fstep.core.checks import check_fraction, check_non_negative
from fstep.core.numerics import lerp
from fstep.transforms.common import beta_pair, is_zero
from fstep.transforms.optimizers.base import Hyperparams, UpdateRule, decay_rule, optimizer, zeros
from fstep.transforms.optimizers.layerwise_decay import Rate


@factory
def sgd(
    lr: Rate = 1e-3,
    *,
    momentum: Number = 0.0,
    dampening: Number = 0.0,
    weight_decay: Number = 0.0,
    weight_decay_on: Selector | None = None,
    nesterov: bool = False,
    maximize: bool = False,
    name: str = "sgd",
) -> Transform:
    """Stochastic gradient descent, as `torch.optim.SGD`. Reports `lr`.

        g = g + weight_decay * p
        b = momentum * b + (1 - dampening) * g        (b = g at the first update)
        p = p - lr * (g + momentum * b if nesterov else b)

    Args:
        lr: The learning rate: a number, a `hyper`, a schedule, a `layerwise_decay` or a dict.
        momentum: The decay rate of the momentum. With 0, none is kept.
        dampening: The share of each gradient that is kept out of the momentum.
        weight_decay: The strength of the weight decay.
        weight_decay_on: A selector of the parameters that decay. By default all do.
        nesterov: Whether to use Nesterov's momentum.
        maximize: Whether to go up the gradient instead of down.
        name: The transform's key in `state.opt_state`.

    Returns:
        The optimizer, as a transform.

    Raises:
        ValueError: A number is outside its range, or `nesterov` comes with dampening or no
            momentum.
        TypeError: An option is not a number, a `hyper` or a schedule.

    >>> import fstep, torch
    >>> step = fstep.make_step({"w": torch.ones(())}, lambda m, _: m["w"] ** 2, sgd(0.1))
    >>> step(step.init(), None)[0].params["w"]
    tensor(0.8000)
    """
    check_non_negative(name, momentum=momentum)
    check_fraction(name, dampening=dampening)
    if nesterov and (is_zero(momentum) or not is_zero(dampening)):
        raise ValueError(f"{name}: nesterov=True needs a momentum and no dampening.")
    moments = {} if is_zero(momentum) else zeros("momentum_buffer")

    def prepare(hp: Hyperparams, t: Tensor) -> UpdateRule:
        decayed = decay_rule(hp, decoupled=False)

        def rule(p: Tensor, g: Tensor, old: Sequence[Tensor], *share: Tensor) -> Any:
            p, g = decayed(p, g)
            if not moments:
                return p - hp["lr"] * g, ()
            b = hp["momentum"] * old[0] + (share[0] * g if share else g)
            return p - hp["lr"] * (g + hp["momentum"] * b if nesterov else b), (b,)

        if is_zero(dampening):
            return UpdateRule(rule)
        return UpdateRule(rule, [1 - hp["dampening"] * (t > 1).to(t.dtype)])

    numbers = {"momentum": momentum, "dampening": dampening}
    return optimizer(name, prepare, lr, weight_decay, weight_decay_on, maximize, numbers, moments)


@factory
def lion(
    lr: Rate = 1e-4,
    *,
    betas: tuple[Number, Number] = (0.9, 0.99),
    weight_decay: Number = 0.0,
    weight_decay_on: Selector | None = None,
    maximize: bool = False,
    name: str = "lion",
) -> Transform:
    """Lion (Chen et al., 2023): steps of one size along a momentum's sign. Reports `lr`.

        p = p * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * g)
        m = beta2 * m + (1 - beta2) * g

    Args:
        lr: The learning rate: a number, a `hyper`, a schedule, a `layerwise_decay` or a dict.
        betas: The momentum's share in the direction of a step, and its own decay rate.
        weight_decay: The strength of the weight decay.
        weight_decay_on: A selector of the parameters that decay. By default all do.
        maximize: Whether to go up the gradient instead of down.
        name: The transform's key in `state.opt_state`.

    Returns:
        The optimizer, as a transform.

    Raises:
        ValueError: A number is outside its range.
        TypeError: An option is not a number, a `hyper` or a schedule.

    >>> import fstep, torch
    >>> step = fstep.make_step({"w": torch.ones(())}, lambda m, _: m["w"] ** 2, lion(0.1))
    >>> step(step.init(), None)[0].params["w"]
    tensor(0.9000)
    """

    def prepare(hp: Hyperparams, t: Tensor) -> UpdateRule:
        decayed = decay_rule(hp, decoupled=True)
        rest1, rest2 = 1 - hp["beta1"], 1 - hp["beta2"]

        def rule(p: Tensor, g: Tensor, old: Sequence[Tensor]) -> Any:
            p, g = decayed(p, g)
            direction = lerp(old[0], g, rest1).sign()
            return p - hp["lr"] * direction, (lerp(old[0], g, rest2),)

        return UpdateRule(rule)

    numbers = beta_pair(name, betas)
    moments = zeros("exp_avg")
    return optimizer(name, prepare, lr, weight_decay, weight_decay_on, maximize, numbers, moments)
