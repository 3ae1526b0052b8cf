"""Schedule-free AdamW, which keeps an average of its iterates in place of a decaying rate."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fstep.core import Number, Selector, Transform, factory
from fstep.core.checks import check_non_negative
from fstep.core.numerics import lerp, root
from fstep.transforms.common import beta_pair
from fstep.transforms.optimizers.base import Hyperparams, UpdateRule, decay_rule, optimizer, zeros
from fstep.transforms.optimizers.layerwise_decay import Rate


class Overwriting(Transform):
    """An optimizer that makes the parameters from its own state, whatever they were."""


@factory
def schedule_free_adamw(
    lr: Rate = 2.5e-3,
    *,
    betas: tuple[Number, Number] = (0.9, 0.999),
    eps: Number = 1e-8,
    weight_decay: Number = 0.0,
    weight_decay_on: Selector | None = None,
    warmup_steps: Number = 0,
    maximize: bool = False,
    name: str = "schedule_free_adamw",
) -> Transform:
    """Schedule-free AdamW (Defazio et al., 2024). Reports `lr`, without the warm-up.

        rate = lr * min(1, t / warmup_steps)
        v = beta2 * v + (1 - beta2) * g**2
        z = z - rate * (g / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * p)
        w = (the highest rate so far)**2
        x = x + (z - x) * w / (the sum of w so far)
        p = beta1 * x + (1 - beta1) * z

    p is only where gradients are taken. Evaluate and export x, with `weights=name`. z and x start
    as p at the first update, and from then on p is made from them alone.

    Args:
        lr: The learning rate: a number, a `hyper`, a schedule, a `layerwise_decay` or a dict.
        betas: The share of the average x in p, and the decay rate of the second moment.
        eps: A small number that is added to the denominator.
        weight_decay: The strength of the weight decay.
        weight_decay_on: A selector of the parameters that decay. By default all do.
        warmup_steps: The number of updates over which the rate rises from 0.
        maximize: Whether to go up the gradient instead of down.
        name: The transform's key in `state.opt_state`, and the name of the weights x.

    Returns:
        The optimizer, as a transform.

    Raises:
        ValueError: A number is outside its range.
        TypeError: An option is not a number, a `hyper` or a schedule.

    >>> import fstep
    >>> model = {"w": torch.zeros(())}
    >>> step = fstep.make_step(model, lambda m, _: -m["w"], schedule_free_adamw(1.0))
    >>> state, _ = step(step(step.init(), None)[0], None)
    >>> state.params["w"], fstep.state_dict(model, state, weights="schedule_free_adamw")["w"]
    (tensor(1.5500), tensor(1.5000))
    """
    check_non_negative(name, eps=eps, warmup_steps=warmup_steps)

    def prepare(hp: Hyperparams, t: Tensor) -> UpdateRule:
        beta1, beta2, eps = hp["beta1"], hp["beta2"], hp["eps"]
        decayed, rest2 = decay_rule(hp, decoupled=False), 1 - beta2

        def rule(p: Tensor, g: Tensor, old: Sequence[Tensor], *coefficients: Tensor) -> Any:
            is_first, rate, share, unbias = coefficients
            # The weights may have been replaced since `init`, or be what is differentiated.
            x, z = torch.where(is_first, p, old[0]), torch.where(is_first, p, old[1])
            v = lerp(old[2], g * g, rest2)
            p, u = decayed(p, g / (root(v) * unbias + eps))
            z = z - rate * u
            x = x + share * (z - x)
            return z + beta1 * (x - z), (x, z, v)

        rate = hp["lr"] * t / t.clamp_min(hp["warmup_steps"])
        # By the current rate, x would all but stop following z once that rate has been lowered.
        weight = torch.where(rate * rate >= hp["weight"], rate * rate, hp["weight"])
        total = hp["weight_sum"] + weight
        share = weight / torch.where(total == 0, 1.0, total)
        return UpdateRule(rule, [t == 1, rate, share, (1 - beta2**t).rsqrt()], [weight, total])

    numbers = {**beta_pair(name, betas), "eps": eps, "warmup_steps": warmup_steps}
    moments = {"params": torch.clone, "z": torch.clone, **zeros("exp_avg_sq")}
    scalars = {"weight": 0.0, "weight_sum": 0.0}
    made = optimizer(
        name, prepare, lr, weight_decay, weight_decay_on, maximize, numbers, moments, scalars
    )
    return Overwriting(name, made.init, made.update, made.stage, hypers=made.hypers)
