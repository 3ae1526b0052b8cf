"""What the built-in transforms share: argument checks, update counts and reports."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fstep.core import Flow, Tensors
from fstep.core.checks import check_range
from fstep.core.hyper import Hyper, Number, Schedule
from fstep.core.numerics import cast, device_of, scalar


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
    if opt_state is None:
        return None, None
    return opt_state["count"], {"count": opt_state["count"] + 1}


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
