"""Transforms that refuse an update."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from fstep.core import Flow, Number, Selector, factory, hypers_in, nest, selected
from fstep.core.checks import check_range, check_whole, require_choice
from fstep.core.foreach import Row, are_plain, foreach
from fstep.core.grad_norms import grad_norm
from fstep.core.metrics import REFUSALS, Output, Scalar
from fstep.core.numerics import (
    cast,
    device_of,
    finest_float,
    global_norm,
    is_finite,
    is_inexact,
    scalar,
)
from fstep.core.sparse import stored_values
from fstep.core.transform import Tensors, Transform
from fstep.transforms.common import schedule_count, tick, zero_count


class StatefulGuard(Transform):
    """A guard that compares each call with earlier ones, and so must see them all alike."""


@factory
def skip_nonfinite(*, metrics: Selector = (), name: str = "skip_nonfinite") -> Transform:
    """Refuse an update whose loss, gradients, new buffers or new carry hold a NaN or an infinity.

    Gradients whose squares overflow count as non-finite, since they would poison a second moment.
    An entry that was already non-finite, such as the `-inf` of an attention mask, does not count.
    It never gives up: watch `state.skip_streak` to learn that a run is stuck. Like every guard, it
    reports `skipped/<name>`, which is true where it was the first to refuse the call.

    Args:
        metrics: Selects metrics that must be finite too, such as "loss/*" for the losses that are
            reported and not differentiated.
        name: The transform's key in `state.opt_state`, and its name in metrics.

    Returns:
        The transform.

    Raises:
        ValueError: From the step, if `metrics` selects nothing.

    >>> import fstep
    >>> transform = fstep.chain(skip_nonfinite(), fstep.sgd(1.0))
    >>> step = fstep.make_step({"w": torch.ones(())}, lambda m, x: m["w"] * x, transform)
    >>> state, metrics = step(step.init(), torch.tensor(torch.nan))
    >>> state.params["w"], metrics["skipped/skip_nonfinite"]
    (tensor(1.), tensor(True))
    """

    def update(flow: Flow, opt_state: None) -> tuple[Flow, None]:
        norm = grad_norm(flow, 2.0)
        is_sound = is_finite(flow.loss) & (norm.square() < math.inf)
        if metrics:
            scalars = {k: m for k, m in flow.metrics.items() if not isinstance(m, Output)}
            values = {k: m.value if isinstance(m, Scalar) else m for k, m in scalars.items()}
            for key in selected(metrics, values, f"{name}: metrics"):
                is_sound = is_sound & values[key].isfinite()
        if rows := _to_compare(flow):
            faults = foreach(_turned_nonfinite, rows).values()
            is_sound = is_sound & (global_norm(faults, math.inf, flow.loss.device) == 0)
        return refuse_unless(is_sound, flow, name), opt_state

    return Transform(name, lambda params, buffers: None, update)


@factory
def skip_above_norm(
    max_norm: Number, norm_type: float | str = 2.0, *, name: str = "skip_above_norm"
) -> Transform:
    """Refuse an update unless `norm(all gradients) <= max_norm`, which NaN is not.

    It belongs before a clip. It never gives up, so set the limit far above the usual norm.

    Args:
        max_norm: The largest gradient norm that is accepted.
        norm_type: The order of the norm, which may be `inf`.
        name: The transform's key in `state.opt_state`, and its name in metrics.

    Returns:
        The transform.

    Raises:
        ValueError: An argument is outside its range.

    >>> import fstep
    >>> transform = fstep.chain(skip_above_norm(10.0), fstep.sgd(1.0))
    >>> step = fstep.make_step({"w": torch.ones(())}, lambda m, x: m["w"] * x, transform)
    >>> [bool(step(step.init(), torch.tensor(x))[1]["skipped"]) for x in (10.0, -11.0)]
    [False, True]
    """
    order = float(norm_type)
    check_range(name, lambda value: value > 0, "above 0", max_norm=max_norm, norm_type=order)

    def update(flow: Flow, opt_state: Any) -> tuple[Flow, Any]:
        count, opt_state = tick(opt_state)
        norm = grad_norm(flow, order)
        is_sound = norm.isfinite() & (norm <= flow.resolve(max_norm, count))
        return refuse_unless(is_sound, flow, name), opt_state

    return Transform(name, schedule_count(max_norm), update, hypers=hypers_in([max_norm]))


@factory
def skip_spikes(
    sigmas: Number = 6.0,
    *,
    of: Literal["grad_norm", "loss"] = "grad_norm",
    decay: Number = 0.99,
    warmup_steps: int = 25,
    patience: int = 10,
    name: str = "skip_spikes",
) -> Transform:
    """Refuse an update whose gradient norm, or loss, is far above those accepted so far.

        spike = x > mean + sigmas * max(sqrt(variance), 0.01 * |mean|)

    The n-th accepted x then enters the statistics, with s = max(1 - decay, 1 / n):

        variance = (1 - s) * (variance + s * (x - mean)**2)
        mean = mean + s * (x - mean)

    A non-finite x is always refused, and a batch with a count of 0 is passed over.

    Args:
        sigmas: How many standard deviations above the mean a spike begins.
        of: The value that is watched: "grad_norm" or "loss".
        decay: The decay rate of the running mean and variance.
        warmup_steps: How many values it takes in before it calls one a spike.
        patience: Once any guards have refused so many calls since the last value that it took in, a
            spike is taken for a new level. It is accepted, and the statistics start again from it,
            warm-up included.
        name: The transform's key in `state.opt_state`, and its name in metrics.

    Returns:
        The transform.

    Raises:
        ValueError: An argument is outside its range.

    >>> import fstep
    >>> transform = fstep.chain(skip_spikes(warmup_steps=3, patience=2), fstep.sgd(0.1))
    >>> step = fstep.make_step({"w": torch.ones(())}, lambda m, x: m["w"] * x, transform)
    >>> state = step.init()
    >>> for x in [1.0, 1.2, 0.9, 50.0, 1.1, 9.0, 9.0, 9.0, 9.0]:
    ...     state, metrics = step(state, torch.tensor(x))
    ...     print("skip" if metrics["skipped"] else x, end=" ")  # doctest: +NORMALIZE_WHITESPACE
    1.0 1.2 0.9 skip 1.1 skip skip 9.0 9.0
    """
    check_range(name, lambda value: value > 0, "above 0", sigmas=sigmas)
    check_range(name, lambda value: 0 < value <= 1, "above 0 and at most 1", decay=decay)
    require_choice(f"{name}: of", of, ("grad_norm", "loss"))
    check_whole(name, 2, warmup_steps=warmup_steps)
    check_whole(name, 1, patience=patience)

    def init(params: Tensors, buffers: Tensors) -> dict[str, Tensor]:
        counts = {key: zero_count(params) for key in ("count", "samples", "refusals")}
        return counts | {k: scalar(0.0, device_of(params.values())) for k in ("mean", "variance")}

    def update(flow: Flow, opt_state: Any) -> tuple[Flow, Any]:
        device, count, mean = flow.loss.device, opt_state["count"], opt_state["mean"]
        x = flow.loss if of == "loss" else grad_norm(flow, 2.0)
        x, counts = cast(x.detach(), finest_float(device)), flow.count != 0
        # The floor is for a steady value, whose first small rise would be a spike.
        spread = torch.maximum(opt_state["variance"].sqrt(), 0.01 * mean.abs())
        is_high = x > mean + flow.resolve(sigmas, count) * spread
        is_spike = is_high & counts & (opt_state["samples"] >= warmup_steps)
        # `skip_streak` would not do: in a GAN, the other step's updates keep it at 0.
        refusals = scalar(flow.state.step, device) - flow.state.applied
        is_new_level = is_spike & (refusals - opt_state["refusals"] >= patience)

        samples = torch.where(is_new_level, 0, opt_state["samples"]) + counts
        least = scalar(1 - flow.resolve(decay, count), device)
        share = torch.where(counts, torch.maximum(least, 1 / cast(samples, x.dtype)), 0).detach()
        variance = (1 - share) * (opt_state["variance"] + share * (x - mean) ** 2)
        new = {"count": count + 1, "samples": samples, "refusals": refusals}
        new |= {"mean": mean + share * (x - mean), "variance": variance}
        is_sound = variance.isfinite() & (is_new_level | ~is_spike)
        return refuse_unless(is_sound, flow, name), new

    return StatefulGuard(name, init, update, hypers=hypers_in([sigmas, decay]))


def refuse_unless(is_sound: Tensor, flow: Flow, guard: str) -> Flow:
    """The refusal goes into the metrics: a count in the state would be rolled back with it."""
    refusal = {REFUSALS + guard: flow.accept & ~is_sound}
    return flow.replace(accept=flow.accept & is_sound, metrics=flow.metrics | refusal)


def _to_compare(flow: Flow) -> dict[str, Row]:
    """The new and the old value of each buffer, and each leaf of the carry, that may be bad."""
    tensors = [*flow.buffers.values(), *nest.tensors_of(flow.carry)]
    if not (values := [stored_values(x) for x in tensors if is_inexact(x)]):
        return {}
    if are_plain(values) and math.isfinite(global_norm(values, 2.0, flow.loss.device)):
        return {}
    before = dict(nest.named_leaves((flow.state.buffers, flow.state.carry)))
    rows: dict[str, Row] = {}
    for key, new in nest.named_leaves((flow.buffers, flow.carry)):
        if new is not None and is_inexact(new):
            new, old = stored_values(new), stored_values(before.get(key))
            rows[key] = (new,) if old is None or old.shape != new.shape else (new, old)
    return rows


def _turned_nonfinite(new: Tensor, *old: Tensor) -> Tensor:
    """1 for each entry that has, and 0 for the others."""
    has_turned = ~is_finite(new) & is_finite(old[0]) if old else ~is_finite(new)
    return has_turned.float()
