"""Muon, which makes the update of each matrix nearly orthogonal."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.linalg import vector_norm

from fstep.core import Number, Selector, Tensors, Transform, describe, factory, listing
from fstep.core.checks import (
    check_fraction,
    check_non_negative,
    check_range,
    check_whole,
    require_choice,
)
from fstep.core.numerics import cast, lerp

from .base import Hyperparams, UpdateRule, decay_rule, optimizer, require_real, zeros
from .layerwise_decay import Rate


@factory
def muon(
    lr: Rate = 1e-3,
    *,
    weight_decay: Number = 0.1,
    weight_decay_on: Selector | None = None,
    momentum: Number = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[Number, Number, Number] = (3.4445, -4.775, 2.0315),
    eps: Number = 1e-7,
    ns_steps: int = 5,
    ns_dtype: torch.dtype | None = torch.bfloat16,
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None,
    maximize: bool = False,
    name: str = "muon",
) -> Transform:
    """Muon, as `torch.optim.Muon`: a momentum made nearly orthogonal. Reports `lr`.

        m = momentum * m + (1 - momentum) * g
        X = momentum * m + (1 - momentum) * g if nesterov else m
        X = X / max(|X|, eps)
        X = a * X + (b * X @ X.T + c * (X @ X.T) @ (X @ X.T)) @ X         (ns_steps times)
        p = p * (1 - lr * weight_decay) - lr * ratio * X

    `ratio` is `sqrt(max(1, rows / columns))`, or `0.2 * sqrt(max(rows, columns))` for
    "match_rms_adamw". As in torch, it takes matrices only, and X is in bfloat16 whatever their
    dtype. With `ns_dtype=None`, X is as precise as the momentum.

    Args:
        lr: The learning rate: a number, a `hyper`, a schedule, a `layerwise_decay` or a dict.
        weight_decay: The strength of the weight decay.
        weight_decay_on: A selector of the parameters that decay. By default all do.
        momentum: The decay rate of the momentum.
        nesterov: Whether to use Nesterov's momentum.
        ns_coefficients: The a, b and c of the Newton-Schulz iteration.
        eps: The floor of the norm that X is divided by.
        ns_steps: The number of iterations.
        ns_dtype: The dtype of the iteration, or `None` for the momentum's.
        adjust_lr_fn: How `ratio` depends on a matrix's shape: "original" or "match_rms_adamw".
        maximize: Whether to go up the gradient instead of down.
        name: The transform's key in `state.opt_state`.

    Returns:
        The optimizer, as a transform.

    Raises:
        ValueError: A number is outside its range. `make_step` also refuses what is not a real
            matrix.
        TypeError: An option is not a number, a `hyper` or a schedule.

    >>> import fstep
    >>> step = fstep.make_step({"w": torch.eye(2)}, lambda m, _: m["w"].trace(), muon(0.1))
    >>> step(step.init(), None)[0].params["w"].diag().round(decimals=1)
    tensor([0.9000, 0.9000])
    """
    if not isinstance(ns_coefficients, tuple | list) or len(ns_coefficients) != 3:
        raise TypeError(f"{name}: ns_coefficients must be three numbers, not {ns_coefficients!r}.")
    require_choice(f"{name}: adjust_lr_fn", adjust_lr_fn, (None, "original", "match_rms_adamw"))
    if not (ns_dtype is None or (isinstance(ns_dtype, torch.dtype) and ns_dtype.is_floating_point)):
        raise TypeError(f"{name}: ns_dtype must be a floating-point dtype or None: {ns_dtype!r}.")
    polynomial = {f"ns_coefficients[{i}]": value for i, value in enumerate(ns_coefficients)}
    check_range(name, math.isfinite, "finite", **polynomial)
    check_non_negative(name, eps=eps)
    check_fraction(name, momentum=momentum)
    check_whole(name, 0, ns_steps=ns_steps)

    def check(params: Tensors) -> None:
        require_real(name, params)
        if others := [f"{key} ({describe(p)})" for key, p in params.items() if p.ndim != 2]:
            raise ValueError(
                f"{name} trains matrices only, not {listing(others)}. Give those to another "
                "optimizer: partition(matrices=(lambda name, p: p.ndim == 2, muon()), "
                'rest=("*", adamw())).'
            )

    def prepare(hp: Hyperparams, t: Tensor) -> UpdateRule:
        decayed, rest = decay_rule(hp, decoupled=True), 1 - hp["momentum"]

        def rule(p: Tensor, g: Tensor, old: Sequence[Tensor]) -> Any:
            p, g = decayed(p, g)
            m = lerp(old[0], g, rest)
            x = cast(lerp(g, m, hp["momentum"]) if nesterov else m, ns_dtype or m.dtype)
            x = x / vector_norm(x).clamp_min(hp["eps"])
            x = _newton_schulz(x, ns_steps, *(hp[key] for key in polynomial))
            rows, columns = p.shape
            if adjust_lr_fn == "match_rms_adamw":
                ratio = 0.2 * math.sqrt(max(rows, columns))
            else:
                ratio = math.sqrt(max(1, rows / max(1, columns)))
            return p - hp["lr"] * ratio * cast(x, p.dtype), (m,)

        return UpdateRule(rule, is_elementwise=False)

    numbers = {"momentum": momentum, "eps": eps, **polynomial}
    moments = zeros("momentum_buffer")
    return optimizer(
        name, prepare, lr, weight_decay, weight_decay_on, maximize, numbers, moments, check=check
    )


def _newton_schulz(x: Tensor, steps: int, a: Any, b: Any, c: Any) -> Tensor:
    """Put the singular values through `a * s + b * s**3 + c * s**5`, `steps` times."""
    if x.shape[0] > x.shape[1]:  # The transpose has the smaller Gram matrix.
        return _newton_schulz(x.T, steps, a, b, c).T
    for _ in range(steps):
        gram = x @ x.T
        x = _add_product(a, x, 1, _add_product(b, gram, c, gram, gram), x)
    return x


def _add_product(beta: Any, x: Tensor, alpha: Any, left: Tensor, right: Tensor) -> Tensor:
    """`beta * x + alpha * left @ right`. `addmm` rounds once, but its factors are no tensors."""
    if isinstance(beta, Tensor) or isinstance(alpha, Tensor):
        return beta * x + alpha * (left @ right)
    return torch.addmm(x, left, right, beta=beta, alpha=alpha)
