"""What the built-in transforms share: argument checks, update counts and reports."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fstep.core.flow import Flow
from fstep.core.hyper import Hyper, Number, Schedule
from fstep.core.numerics import cast, device_of, scalar
from fstep.core.transform import Tensors


def check_range(owner: str, holds: Callable[[float], bool], rule: str, **values: Number) -> None:
    """Refuse a constant or a hyper's starting value that breaks a rule."""
    for name, value in values.items():
        if isinstance(value, Hyper):
            value = value.value
        if callable(value):
            continue
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(
                f"{owner}: {name} must be a number, a fstep.hyper or a schedule, not a "
                f"{type(value).__name__}. (Parameters are not passed here: make_step finds them.)"
            )
        if not holds(value):
            raise ValueError(f"{owner}: {name} must be {rule}, but is {value}.")


def check_non_negative(owner: str, **values: Number) -> None:
    rule = "finite and not negative (fstep subtracts the gradient itself)"
    check_range(owner, lambda value: 0 <= value < math.inf, rule, **values)


def is_zero(number: Number) -> bool:
    """Whether a term can be left out, because its factor is 0 for good."""
    return not isinstance(number, Hyper | Schedule) and not callable(number) and number == 0


def zero_count(params: Tensors) -> Tensor:
    return torch.zeros((), dtype=torch.int64, device=device_of(params.values()))


def report(flow: Flow, owner: str, metric: str, value: Tensor | float) -> Flow:
    """Add a metric. If its name is taken, it is reported as `metric/owner`."""
    key = f"{metric}/{owner}" if metric in flow.metrics else metric
    return flow.replace(metrics=flow.metrics | {key: scalar(value, flow.loss.device)})


def schedule_count(*values: Number) -> Callable[[Tensors, Tensors], Mapping[str, Any] | None]:
    """An `init` for a transform that has a state only if a schedule needs a count."""
    scheduled = any(callable(value) for value in values)
    return lambda params, buffers: {"count": zero_count(params)} if scheduled else None


def tick(
    opt_state: Mapping[str, Tensor] | None,
) -> tuple[Tensor | None, Mapping[str, Tensor] | None]:
    """The count in a state made by `schedule_count`, and the next state."""
    return (
        (None, None)
        if opt_state is None
        else (opt_state["count"], {"count": opt_state["count"] + 1})
    )


def check_fraction(owner: str, **values: Number) -> None:
    check_range(owner, lambda value: 0 <= value <= 1, "from 0 to 1", **values)


def check_whole(owner: str, least: int, **values: Any) -> None:
    """Refuse a count that is not a plain integer, or is too small."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
            raise ValueError(
                f"{owner}: {name} must be a whole number, {least} or more, not {value!r}."
            )


def check_choice(owner: str, choices: Sequence[str], **values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, str) or value not in choices:
            allowed = " or ".join(f'"{choice}"' for choice in choices)
            raise ValueError(f"{owner}: {name} must be {allowed}, not {value!r}.")


def beta_pair(owner: str, betas: tuple[Number, Number]) -> dict[str, Number]:
    """Two checked decays of moments, as "beta1" and "beta2"."""
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise TypeError(f"{owner}: betas must be a pair such as (0.9, 0.999), not {betas!r}.")
    named = {"betas[0]": betas[0], "betas[1]": betas[1]}
    check_range(owner, lambda value: 0 <= value < 1, "at least 0 and below 1", **named)
    return {"beta1": betas[0], "beta2": betas[1]}


def stored_like(old: Tensor, new: Tensor) -> Tensor:
    """The result of arithmetic on a widened or real view of `old`, back in the dtype of `old`."""
    if new.dtype == old.dtype:
        return new
    if old.is_complex() and not new.is_complex():
        new = torch.complex(new[..., 0], new[..., 1])
    elif old.dtype == torch.float16:  # Its range is so small that a finite update can leave it.
        limit = torch.finfo(old.dtype).max
        new = torch.where(new.isinf(), new, new.clamp(-limit, limit))
    return cast(new, old.dtype)
