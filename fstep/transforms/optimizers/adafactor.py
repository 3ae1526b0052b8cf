"""Adafactor, which keeps a row and a column in place of each matrix of second moments."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from fstep.core import Number, Selector, Transform, factory
from fstep.core.checks import check_non_negative, check_range
from fstep.core.numerics import lerp, root

from .base import Hyperparams, Start, UpdateRule, decay_rule, optimizer, require_real
from .layerwise_decay import Rate


@factory
def adafactor(
    lr: Rate = 1e-2,
    *,
    beta2_decay: Number = -0.8,
    eps: tuple[Number | None, Number] = (None, 1e-3),
    d: Number = 1.0,
    weight_decay: Number = 0.0,
    weight_decay_on: Selector | None = None,
    maximize: bool = False,
    name: str = "adafactor",
) -> Transform:
    """Adafactor, as `torch.optim.Adafactor`. Reports `lr`. At a parameter's t-th update:

        v = v + t**beta2_decay * (g**2 - v)
        u = g / sqrt(max(v, eps[0]**2))
        size = max(eps[1], rms(p)) * min(lr, 1 / sqrt(t))
        p = p * (1 - lr * weight_decay) - size * u / max(1, rms(u) / d)

    With two or more dimensions only the means of v along each of the last two are kept, and v is
    `rows * columns / max(mean(rows), eps[0])`. `eps[0]=None` is the moments' machine epsilon.

    Args:
        lr: The learning rate: a number, a `hyper`, a schedule, a `layerwise_decay` or a dict.
        beta2_decay: The exponent of t in the weight that a new square gets.
        eps: The floor of the denominator, and that of the weights' root mean square.
        d: The limit on an update's root mean square.
        weight_decay: The strength of the weight decay.
        weight_decay_on: A selector of the parameters that decay. By default all do.
        maximize: Whether to go up the gradient instead of down.
        name: The transform's key in `state.opt_state`.

    Returns:
        The optimizer, as a transform.

    Raises:
        ValueError: A number is outside its range. `make_step` also refuses complex parameters.
        TypeError: An option is not a number, a `hyper` or a schedule.

    >>> import fstep
    >>> step = fstep.make_step({"w": torch.ones(())}, lambda m, _: m["w"] ** 2, adafactor(0.1))
    >>> step(step.init(), None)[0].params["w"]
    tensor(0.9000)
    """
    if not isinstance(eps, tuple | list) or len(eps) != 2:
        raise TypeError(f"{name}: eps must be a pair such as (None, 1e-3), not {eps!r}.")
    floors = {"eps[1]": eps[1]} if eps[0] is None else {"eps[0]": eps[0], "eps[1]": eps[1]}
    check_non_negative(name, **floors)
    check_range(name, lambda value: value <= 0, "0 or less", beta2_decay=beta2_decay)
    check_range(name, lambda value: value >= 1, "1 or more", d=d)

    def prepare(hp: Hyperparams, t: Tensor) -> UpdateRule:
        decayed = decay_rule(hp, decoupled=True)

        def rule(p: Tensor, g: Tensor, old: Sequence[Tensor], share: Tensor, rate: Tensor) -> Any:
            floor = hp.get("eps[0]", torch.finfo(g.dtype).eps)
            size = _rms(p).clamp_min(hp["eps[1]"]) * rate
            p, g = decayed(p, g)
            squares = g * g
            if g.ndim > 1:
                rows = lerp(old[0], squares.mean(-1, keepdim=True), share)
                columns = lerp(old[1], squares.mean(-2, keepdim=True), share)
                v = rows / rows.mean(-2, keepdim=True).clamp_min(floor) * columns
                new = [rows, columns]
            else:
                new = [v := lerp(old[0], squares, share)]
            u = g / root(v).clamp_min(floor)
            return p - size / (_rms(u) / hp["d"]).clamp_min(1) * u, new

        coefficients = [t ** hp["beta2_decay"], t.rsqrt().clamp_max(hp["lr"])]
        return UpdateRule(rule, coefficients, is_elementwise=False)

    moments: dict[str, Start] = {
        "row_var": lambda p: p.new_zeros(*p.shape[:-1], 1) if p.ndim > 1 else None,
        "col_var": lambda p: p.new_zeros(*p.shape[:-2], 1, p.shape[-1]) if p.ndim > 1 else None,
        "variance": lambda p: None if p.ndim > 1 else torch.zeros_like(p),
    }
    numbers = {"beta2_decay": beta2_decay, "d": d, **floors}
    check = partial(require_real, name)
    return optimizer(
        name, prepare, lr, weight_decay, weight_decay_on, maximize, numbers, moments, check=check
    )


def _rms(x: Tensor) -> Tensor:
    return vector_norm(x) / math.sqrt(max(1, x.numel()))
