"""A rate that falls when a metric stops improving."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from fstep.core import Flow, describe, factory, listing, nest
from fstep.core.checks import check_non_negative, check_range, check_whole, require_choice
from fstep.core.hyper import Number, hypers_in, resolve
from fstep.core.metrics import Mean, Scalar
from fstep.core.numerics import scalar
from fstep.core.state import TrainState, evolve, require_state
from fstep.core.transform import Tensors, Transform, require_transform, walk
from fstep.transforms.combinators import chain
from fstep.transforms.common import zero_count
from fstep.transforms.schedules.curves import as_float

OptState = Mapping[str, Tensor]


@dataclass(frozen=True, eq=False, repr=False)
class Plateau(Transform):
    """A transform that also takes values from the loop: `state = plateau.observe(state, value)`."""

    observe: Callable[[TrainState, Any], TrainState] = field(kw_only=True)


class MetricAverager(Transform):
    """The part of a plateau that averages one of the step's metrics, and so needs every call."""


@factory
def reduce_on_plateau(
    inner: Transform,
    *,
    metric: str | None,
    every: int | None = None,
    hyper: str = "lr",
    mode: Literal["min", "max"] = "min",
    factor: Number = 0.1,
    patience: int = 10,
    threshold: Number = 1e-4,
    threshold_mode: Literal["rel", "abs"] = "rel",
    cooldown: int = 0,
    min_lr: Number = 0.0,
    name: str = "plateau",
) -> Plateau:
    """`ReduceLROnPlateau`: scale down a hyper, as `inner` sees it, when a value stops improving.

        scale = scale * factor, once more than `patience` values in a row have not beaten the best
        inner reads max(hyper * scale, min_lr)

    Args:
        inner: An optimizer whose rate is, or is made from, `fstep.hyper("lr", ...)`.
        metric: One of the step's metrics, such as "loss" or "loss/main", whose mean over each
            `every` updates is a value. With `None` the loop gives the values, to `.observe`.
        every: The number of updates that `metric` is averaged over.
        hyper: The name of the hyper. It stays as it is in `state.hypers`.
        mode: Whether a better value is lower, "min", or higher, "max".
        factor: What each reduction multiplies the hyper by.
        patience: The number of values without an improvement that are tolerated.
        threshold: By how much a value must beat the best: a share of it, or with "abs" an amount.
        threshold_mode: Whether `threshold` is relative, "rel", or absolute, "abs".
        cooldown: How many values after a reduction do not count against the patience.
        min_lr: The floor of the reduced hyper.
        name: The transform's key in `state.opt_state`, and its name in metrics.

    Returns:
        The transform. With `metric=None`, call `state = plateau.observe(state, value)` from the
        loop.

    Raises:
        ValueError: An argument is outside its range, or `inner` does not read the hyper.
        TypeError: Only one of `metric` and `every` is given.

    >>> import fstep
    >>> plateau = reduce_on_plateau(fstep.sgd(fstep.hyper("lr", 1.0)), metric=None, patience=1)
    >>> step = fstep.make_step({"w": torch.ones(())}, lambda m, _: m["w"], plateau)
    >>> state = step.init()
    >>> for validation_loss in (3.0, 3.5, 3.2):
    ...     state = plateau.observe(state, validation_loss)
    >>> float(step(state, None)[1]["lr"])
    0.1
    """
    _check_arguments(name, inner, hyper, metric, every)
    require_choice(f"{name}: mode", mode, ("min", "max"))
    require_choice(f"{name}: threshold_mode", threshold_mode, ("rel", "abs"))
    check_range(name, lambda value: 0 <= value < 1, "at least 0 and below 1", factor=factor)
    check_non_negative(name, threshold=threshold, min_lr=min_lr)
    check_whole(name, 0, patience=patience, cooldown=cooldown)
    sign = 1 if mode == "min" else -1

    def init(params: Tensors, buffers: Tensors) -> OptState:
        counts = {key: zero_count(params) for key in ("count", "waited", "cooldown")}
        zero = as_float(counts["count"])
        worst = sign * torch.finfo(zero.dtype).max
        return counts | {"scale": zero + 1, "best": zero + worst, "total": zero, "weight": 0 * zero}

    def judged(opt_state: OptState, value: Tensor, hypers: Tensors) -> dict[str, Tensor]:
        margin, cut = (resolve(x, opt_state["count"], hypers) for x in (threshold, factor))
        if threshold_mode == "rel":
            margin = margin * opt_state["best"].abs()
        improves = value.isfinite() & (sign * value < sign * opt_state["best"] - margin)
        waited = torch.where(improves | (opt_state["cooldown"] > 0), 0, opt_state["waited"] + 1)
        reduces = waited > patience
        return {
            "best": torch.where(improves, value, opt_state["best"]),
            "waited": torch.where(reduces, 0, waited),
            "cooldown": torch.where(reduces, cooldown, (opt_state["cooldown"] - 1).clamp_min(0)),
            "scale": torch.where(reduces, opt_state["scale"] * cut, opt_state["scale"]),
        }

    def watch(flow: Flow, opt_state: OptState) -> tuple[Flow, OptState]:
        new = {**opt_state, "count": opt_state["count"] + 1}
        if metric is None or every is None:
            return flow, new
        value, weight = _weighted(name, flow, metric)
        new["total"] = opt_state["total"] + value * weight
        new["weight"] = opt_state["weight"] + weight
        is_due = (new["count"] % every == 0) & (new["weight"] > 0)
        mean = Mean(new["total"], new["weight"]).value
        after = judged(opt_state, mean, flow.state.hypers) | {"total": 0.0, "weight": 0.0}
        return flow, new | {key: torch.where(is_due, x, new[key]) for key, x in after.items()}

    hypers = hypers_in([factor, threshold, min_lr])
    kind = Transform if metric is None else MetricAverager
    both = chain(inner, kind(name, init, watch, hypers=hypers))

    def update(flow: Flow, entries: Any) -> tuple[Flow, Any]:
        state, opt_state = flow.state, entries[name]
        least, scale = flow.resolve(min_lr, opt_state["count"]), opt_state["scale"]

        def reduced(full: Tensor) -> Tensor:
            floor = full.clamp_max(least)
            return torch.where(full * scale < floor, floor, full * scale)

        rates = nest.map_tensors(reduced, state.hypers[hyper])
        shown = evolve(state, hypers=state.hypers | {hyper: rates})
        flow, entries = both.update(dataclasses.replace(flow, state=shown), entries)
        return dataclasses.replace(flow, state=state), entries

    def observe(state: TrainState, value: Any) -> TrainState:
        require_state(state)
        if metric is not None:
            raise ValueError(f"{name} follows {metric!r}. To feed it, make it with metric=None.")
        seen = _observed(name, value, state.applied)
        entries, found = _rewritten(
            state.opt_state, name, lambda opt_state: judged(opt_state, seen, state.hypers)
        )
        if found != 1:
            raise ValueError(
                f"The state has {found} entries called {name!r}, and observe needs one. It must "
                "come from a step with this transform. Give each plateau its own name=..."
            )
        return state.replace(opt_state=entries)

    return Plateau(None, both.init, update, parts=both.parts, observe=observe)


def _check_arguments(name: str, inner: Transform, hyper: str, metric: Any, every: Any) -> None:
    require_transform(inner, f"{name}: inner")
    if hyper not in {declared.name for part in walk(inner) for declared in part.hypers}:
        raise ValueError(
            f"{name} reduces the hyper {hyper!r}, which {inner!r} does not read. Write its rate "
            f"as fstep.hyper({hyper!r}, ...), or name another with hyper=..."
        )
    if not isinstance(metric, str | None):
        raise TypeError(f'{name}: metric is a name such as "loss", or None; got {metric!r}.')
    if (metric is None) != (every is None):
        raise TypeError(
            f"{name}: a metric goes with every=..., the number of updates that it is averaged "
            "over, such as an epoch's. metric=None takes its values from .observe, with no every."
        )
    if every is not None:
        check_whole(name, 1, every=every)


def _weighted(owner: str, flow: Flow, metric: str) -> tuple[Tensor, Tensor]:
    """A metric's value in this call, and its weight in a mean over calls, as a meter has it."""
    if metric not in flow.metrics:
        raise ValueError(
            f"{owner} follows {metric!r}, but the step reports only "
            f"{listing(map(repr, flow.metrics), most=20)}."
        )
    found = flow.metrics[metric]
    value = _observed(owner, found, flow.state.applied)
    weight = found.count if isinstance(found, Mean) else flow.metrics["examples"]
    return value, as_float(scalar(weight, value.device))


def _observed(owner: str, value: Any, like: Tensor) -> Tensor:
    """One number as a tensor, or one for each member if `like` is from stacked states."""
    value = value.value if isinstance(value, Scalar) else value
    if isinstance(value, numbers.Real):
        value = scalar(float(value), like.device)
    if not isinstance(value, Tensor) or value.shape not in ((), like.shape):
        raise TypeError(f"{owner} follows one number, not {describe(value)}.")
    return as_float(scalar(value.detach(), like.device))


def _rewritten(entries: Any, name: str, changes: Callable[[OptState], OptState]) -> tuple[Any, int]:
    """`entries` with changes to each plateau of that name, however deep, and how many there are."""
    new, found = {}, 0
    for key, entry in entries.items():
        if key == name and isinstance(entry, Mapping) and "waited" in entry:
            entry, found = {**entry, **changes(entry)}, found + 1
        elif isinstance(entry, Mapping):
            entry, inside = _rewritten(entry, name, changes)
            found += inside
        new[key] = entry
    return new, found
