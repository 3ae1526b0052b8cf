"""Optimizers that compute what their namesakes in `torch.optim` do."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fstep.core.flow import Flow
from fstep.core.hyper import Number, hypers_in
from fstep.core.numerics import cast, finest_float, widen
from fstep.core.transform import Tensors, Transform
from fstep.transforms.common import check_non_negative, check_range, is_zero, report, zero_count

# (parameter, gradient, moments, its own entry of each coefficient) -> (parameter, moments)
Rule = Callable[..., tuple[Tensor, Sequence[Tensor]]]


def sgd(
    lr: Number = 1e-3,
    *,
    momentum: Number = 0.0,
    dampening: Number = 0.0,
    weight_decay: Number = 0.0,
    nesterov: bool = False,
    maximize: bool = False,
    name: str = "sgd",
) -> Transform:
    """Stochastic gradient descent, as `torch.optim.SGD`. Reports `lr`.

    g = g + weight_decay * p
    b = momentum * b + (1 - dampening) * g        (b = g at the first update)
    p = p - lr * (g + momentum * b if nesterov else b)
    """
    check_non_negative(name, lr=lr, momentum=momentum, weight_decay=weight_decay)
    check_range(name, lambda value: 0 <= value <= 1, "from 0 to 1", dampening=dampening)
    if nesterov and (is_zero(momentum) or not is_zero(dampening)):
        raise ValueError(f"{name}: nesterov=True needs a momentum and no dampening.")
    numbers = {"lr": lr, "momentum": momentum, "dampening": dampening, "decay": weight_decay}
    moments = () if is_zero(momentum) else ("momentum_buffer",)

    def prepare(now: Mapping[str, Any], updates: Tensor) -> tuple[Rule, Sequence[Tensor]]:
        def rule(p: Tensor, g: Tensor, old: Sequence[Tensor], *share: Tensor) -> Any:
            if not is_zero(weight_decay):
                g = g + now["decay"] * p
            if not moments:
                return p - now["lr"] * g, ()
            b = now["momentum"] * old[0] + (share[0] * g if share else g)
            return p - now["lr"] * (g + now["momentum"] * b if nesterov else b), (b,)

        if is_zero(dampening):
            return rule, ()
        return rule, [1 - now["dampening"] * (updates > 1).to(updates.dtype)]

    return _optimizer(name, numbers, moments, prepare, maximize)


def adam(
    lr: Number = 1e-3,
    *,
    betas: tuple[Number, Number] = (0.9, 0.999),
    eps: Number = 1e-8,
    weight_decay: Number = 0.0,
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
    """
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise TypeError(f"{name}: betas must be a pair such as (0.9, 0.999), not {betas!r}.")
    check_non_negative(name, lr=lr, eps=eps, weight_decay=weight_decay)
    named_betas = {"betas[0]": betas[0], "betas[1]": betas[1]}
    check_range(name, lambda value: 0 <= value < 1, "at least 0 and below 1", **named_betas)
    numbers = {"lr": lr, "beta1": betas[0], "beta2": betas[1], "eps": eps, "decay": weight_decay}
    moments = ("exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if amsgrad else []))

    def prepare(now: Mapping[str, Any], updates: Tensor) -> tuple[Rule, Sequence[Tensor]]:
        lr, beta1, beta2, eps, decay = (now[key] for key in numbers)
        rest1, rest2, kept = 1 - beta1, 1 - beta2, 1 - lr * decay

        def rule(p: Tensor, g: Tensor, old: Sequence[Tensor], size: Tensor, unbias: Tensor) -> Any:
            if not is_zero(weight_decay):
                p, g = (
                    (p * kept, g) if decoupled_weight_decay else (p, cast(g + decay * p, g.dtype))
                )
            m = torch.lerp(old[0], g, rest1)
            v = torch.lerp(old[1], g * g, rest2)
            new = (m, v, torch.maximum(old[2], v)) if amsgrad else (m, v)
            # The floor changes no update, but keeps the derivative of sqrt finite at 0.
            root = new[-1].clamp_min(torch.finfo(v.dtype).tiny).sqrt()
            return torch.addcmul(p, m / (root * unbias + eps), size), new

        return rule, [-lr / (1 - beta1**updates), (1 - beta2**updates).rsqrt()]

    return _optimizer(name, numbers, moments, prepare, maximize)


def adamw(
    lr: Number = 1e-3,
    *,
    betas: tuple[Number, Number] = (0.9, 0.999),
    eps: Number = 1e-8,
    weight_decay: Number = 1e-2,
    amsgrad: bool = False,
    maximize: bool = False,
    name: str = "adamw",
) -> Transform:
    """Adam with decoupled weight decay, as `torch.optim.AdamW`. Reports `lr`.

    p = p * (1 - lr * weight_decay), and then `adam` without decay
    """
    return adam(
        lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        amsgrad=amsgrad,
        maximize=maximize,
        decoupled_weight_decay=True,
        name=name,
    )


def _optimizer(
    name: str,
    numbers: Mapping[str, Number],
    moments: Sequence[str],
    prepare: Callable[[Mapping[str, Any], Tensor], tuple[Rule, Sequence[Tensor]]],
    maximize: bool,
) -> Transform:
    """The bookkeeping around an elementwise rule.

    `prepare` gets the current value of each of `numbers`, and a vector that says which update
    this is for each parameter. It returns the rule and its coefficients, as such vectors.

    torch counts updates by parameter, and the counts differ where the loss reaches a parameter
    on some calls only. The state holds that difference as `missed`, which seldom needs writing.
    """

    def init(params: Tensors, buffers: Tensors) -> dict[str, Any]:
        own: dict[str, Any] = {"count": zero_count(params)}
        if moments:
            own["missed"] = {key: zero_count(params) for key in params}
        for moment in moments:
            own[moment] = {key: torch.zeros_like(widen(p)) for key, p in params.items()}
        return own

    def update(flow: Flow, own: Any) -> tuple[Flow, Any]:
        count, reached = own["count"], list(flow.grads)
        now = {key: flow.resolve(number, count) for key, number in numbers.items()}
        new = {key: dict(own[key].items()) for key in own if key != "count"}
        updates = (count + 1).expand(len(reached))
        if moments and reached:
            updates = updates - torch.stack([own["missed"][key] for key in reached])
        rule, coefficients = prepare(now, updates.to(finest_float(count.device)))

        params = dict(flow.params.items())
        for key, *own_coefficients in zip(
            reached, *(c.unbind() for c in coefficients), strict=True
        ):
            p, g = params[key], flow.grads[key]
            old = [_real(own[moment][key]) for moment in moments]
            wide = _real(widen(p))
            g = cast(_real(-g if maximize else g), wide.dtype)
            updated, new_moments = rule(wide, g, old, *own_coefficients)
            params[key] = _stored_like(p, updated)
            for moment, value in zip(moments, new_moments, strict=True):
                new[moment][key] = _stored_like(own[moment][key], value)
        if moments:
            new["missed"] |= {
                key: own["missed"][key] + 1 for key in params if key not in flow.grads
            }
        return report(flow.replace(params=params), name, "lr", now["lr"]), {
            "count": count + 1,
            **new,
        }

    return Transform(name, init, update, "optimizer", hypers=hypers_in(numbers.values()))


def _real(tensor: Tensor) -> Tensor:
    """torch's optimizers treat a complex number as two real ones."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _stored_like(old: Tensor, new: Tensor) -> Tensor:
    if new.dtype == old.dtype:
        return new
    if old.is_complex():
        new = torch.complex(new[..., 0], new[..., 1])
    elif old.dtype == torch.float16:  # Its range is so small that a finite update can leave it.
        limit = torch.finfo(old.dtype).max
        new = torch.where(new.isinf(), new, new.clamp(-limit, limit))
    return cast(new, old.dtype)
