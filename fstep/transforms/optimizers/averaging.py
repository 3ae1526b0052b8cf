"""Optimizers that keep a second, slower set of weights, which `weights=name` gives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fstep.core.calls import factory
from fstep.core.flow import Flow
from fstep.core.hyper import Number, hypers_in
from fstep.core.numerics import cast, widen
from fstep.core.selectors import Selector
from fstep.core.transform import Tensors, Transform, require_transform, walk
from fstep.transforms.combinators import chain
from fstep.transforms.common import (
    beta_pair,
    check_fraction,
    check_non_negative,
    check_whole,
    zero_count,
)
from fstep.transforms.optimizers.driver import (
    Now,
    Update,
    decay_rule,
    lerp,
    optimizer,
    root,
    zeros,
)
from fstep.transforms.optimizers.layers import Rate


class _Overwriting(Transform):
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

    >>> import fstep
    >>> model = {"w": torch.zeros(())}
    >>> step = fstep.make_step(model, lambda m, _: -m["w"], schedule_free_adamw(1.0))
    >>> state, _ = step(step(step.init(), None)[0], None)
    >>> state.params["w"], fstep.state_dict(model, state, weights="schedule_free_adamw")["w"]
    (tensor(1.5500), tensor(1.5000))
    """
    check_non_negative(name, eps=eps, warmup_steps=warmup_steps)

    def prepare(now: Now, t: Tensor) -> Update:
        beta1, beta2, eps = now["beta1"], now["beta2"], now["eps"]
        decayed, rest2 = decay_rule(now, decoupled=False), 1 - beta2

        def rule(p: Tensor, g: Tensor, old: Sequence[Tensor], *coefficients: Tensor) -> Any:
            is_first, rate, share, unbias = coefficients
            # The weights may have been replaced since `init`, or be what is differentiated.
            x, z = torch.where(is_first, p, old[0]), torch.where(is_first, p, old[1])
            v = lerp(old[2], g * g, rest2)
            p, u = decayed(p, g / (root(v) * unbias + eps))
            z = z - rate * u
            x = x + share * (z - x)
            return z + beta1 * (x - z), (x, z, v)

        rate = now["lr"] * t / t.clamp_min(now["warmup_steps"])
        # By the current rate, x would all but stop following z once that rate has been lowered.
        weight = torch.where(rate * rate >= now["weight"], rate * rate, now["weight"])
        total = now["weight_sum"] + weight
        share = weight / torch.where(total == 0, 1.0, total)
        return Update(rule, [t == 1, rate, share, (1 - beta2**t).rsqrt()], [weight, total])

    made = optimizer(
        name,
        prepare,
        lr=lr,
        weight_decay=weight_decay,
        weight_decay_on=weight_decay_on,
        maximize=maximize,
        numbers={**beta_pair(name, betas), "eps": eps, "warmup_steps": warmup_steps},
        moments={"params": torch.clone, "z": torch.clone, **zeros("exp_avg_sq")},
        tallies={"weight": 0.0, "weight_sum": 0.0},
    )
    return _Overwriting(name, made.init, made.update, made.stage, hypers=made.hypers)


@factory
def lookahead(
    inner: Transform, *, every: int = 5, alpha: Number = 0.5, name: str = "lookahead"
) -> Transform:
    """Lookahead (Zhang et al., 2019) around an optimizer. After each `every` runs of `inner`:

        slow = slow + alpha * (p - slow)
        p = slow

    `inner` keeps its state, under its own name. `weights=name` gives the slow weights.

    >>> import fstep
    >>> transform = lookahead(fstep.sgd(1.0), every=2)
    >>> step = fstep.make_step({"w": torch.zeros(())}, lambda m, _: -m["w"], transform)
    >>> state = step.init()
    >>> [(state := step(state, None)[0]).params["w"].item() for _ in range(4)]
    [1.0, 1.0, 2.0, 2.0]
    """
    require_transform(inner, f"{name}: inner")
    for part in walk(inner):
        if isinstance(part, _Overwriting):
            raise ValueError(
                f"{name}: {part.name} makes the parameters from its own state, and would undo "
                "each pull toward the slow weights. It averages by itself, so use it alone."
            )
    check_whole(name, 1, every=every)
    check_fraction(name, alpha=alpha)

    def init(params: Tensors, buffers: Tensors) -> dict[str, Any]:
        slow = {key: widen(p).clone() for key, p in params.items()}
        return {"count": zero_count(params), "params": slow}

    def update(flow: Flow, own: Any) -> tuple[Flow, Any]:
        count = own["count"]
        share = flow.resolve(alpha, count)
        is_first, is_due = count == 0, (count + 1) % every == 0
        params, slow = {}, {}
        for key, p in flow.params.items():
            # The weights may have been replaced since `init`, or be what is differentiated.
            old = torch.where(is_first, widen(flow.state.params[key]), own["params"][key])
            slow[key] = torch.where(is_due, cast(old + share * (widen(p) - old), old.dtype), old)
            params[key] = torch.where(is_due, cast(slow[key], p.dtype), p)
        return flow.replace(params=params), {"count": count + 1, "params": slow}

    return chain(inner, Transform(name, init, update, "optimizer", hypers=hypers_in([alpha])))
