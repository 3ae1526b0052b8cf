"""One update from the gradients of several calls."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fstep.core import Flow, factory, nest
from fstep.core.checks import check_whole
from fstep.core.metrics import REFUSALS, Max, Mean, Min, Sum
from fstep.core.numerics import cast, device_of, global_norm, scalar, select, widen
from fstep.core.transform import Tensors, Transform, require_transform, walk
from fstep.transforms.combinators import chain
from fstep.transforms.common import zero_count
from fstep.transforms.guards import StatefulGuard, refuse_unless
from fstep.transforms.schedules.plateau import MetricAverager


@factory
def accumulate(n: int, inner: Transform, *, name: str = "accumulate") -> Transform:
    """Let `inner` take effect on every n-th accepted call, as if on one batch made of all n.

        g = sum(count_i * g_i) / sum(count_i)

    and likewise for the loss. `inner` is the clip, the optimizer and the averages. It keeps its
    entries of `opt_state`, and its schedules count its own updates. Its metrics become `Mean`s
    that count on those calls only. Buffers and the carry move on every call.

    A refused call adds nothing, and is not one of the n. A guard in `inner` judges the mean so
    far on every call, so that a bad batch is refused when it comes and never gets into the mean.

    To keep the host from waiting, `inner` is computed on every call. Where the n batches are at
    hand together, `make_step(microbatches=n)` is cheaper.

    Args:
        n: The number of accepted calls in one update.
        inner: The transforms that run once for each update.
        name: The transform's key in `state.opt_state`, and its name in metrics.

    Returns:
        The transform.

    Raises:
        ValueError: `n` is below 1, or `inner` has no optimizer or a part that must see every call.

    >>> import fstep
    >>> transform = accumulate(2, fstep.sgd(1.0))
    >>> step = fstep.make_step({"w": torch.zeros(())}, lambda m, x: m["w"] * x.mean(), transform)
    >>> first, _ = step(step.init(), torch.tensor([1.0, 1.0, 1.0]))
    >>> second, _ = step(first, torch.tensor([5.0]))
    >>> first.params["w"], second.params["w"]
    (tensor(0.), tensor(-2.))
    """
    check_whole(name, 1, n=n)
    require_transform(inner, f"{name}: inner")
    for part in walk(inner):
        if isinstance(part, StatefulGuard):
            raise ValueError(
                f"{name}: {part.name} would compare the mean of a few batches with means of {n}, "
                f"and take it for a spike. Put it first: chain({part.name}, {name}(...))."
            )
        if isinstance(part, MetricAverager):
            raise ValueError(
                f"{name}: {part.name} would see the metric of only one call in {n}. Put it "
                f"outside, where `every` counts calls: reduce_on_plateau({name}(...), ...)."
            )
    window, wrapped = Transform(name, _empty_window, _add_call), chain(inner)
    both = chain(window, inner)

    def update(flow: Flow, opt_state: Any) -> tuple[Flow, Any]:
        whole, sums = window.update(flow, opt_state[name])
        entries = {key: value for key, value in opt_state.items() if key != name}
        after, new = wrapped.update(whole, entries)
        if all(after.params[key] is p for key, p in flow.params.items()):
            raise ValueError(
                f"{name}: {inner!r} changes no parameter. The optimizer belongs inside, as in "
                f"accumulate({n}, chain(clip, optimizer)), or it would run on every call."
            )
        params = after.params
        if len(flow.grads) < len(flow.params):
            # Python cannot know whether an earlier call reached the others, so both cases are run.
            fewer = whole.replace(grads={key: whole.grads[key] for key in flow.grads})
            idle, kept = wrapped.update(fewer, entries)
            reached = {key: key in flow.grads or was for key, was in sums["reached"].items()}
            params, new = _by_parameter(reached, (params, new), (idle.params, kept))
        if after.accept is not flow.accept:  # A guard after a clip may not see all that is stored.
            largest = global_norm(whole.grads.values(), math.inf, flow.loss.device)
            after = refuse_unless(largest.isfinite(), after, name)

        is_due = sums["calls"] >= n
        flow = flow.replace(
            params=select(is_due, params, flow.params, "flow.params"),
            buffers=select(is_due, after.buffers, flow.buffers, "flow.buffers"),
            carry=select(is_due, after.carry, flow.carry, "flow.carry"),
            accept=after.accept,
            metrics={
                key: m if flow.metrics.get(key) is m or key.startswith(REFUSALS) else _if(is_due, m)
                for key, m in after.metrics.items()
            },
        )
        sums = nest.map_tensors(lambda leaf: torch.where(is_due, leaf.new_zeros(()), leaf), sums)
        return flow, {**select(is_due, new, entries, "state.opt_state"), name: sums}

    return Transform(None, both.init, update, "optimizer", parts=both.parts)


def unfinished_windows(entry: Any, name: str = "opt_state") -> dict[str, int]:
    """The calls that each `accumulate` holds, if any, by its place in `opt_state`. It waits."""
    if not isinstance(entry, Mapping):
        return {}
    if entry.keys() == _empty_window({}, {}).keys():
        return {name: calls} if (calls := int(entry["calls"])) else {}
    found: dict[str, int] = {}
    for key, child in entry.items():
        found |= unfinished_windows(child, f"{name}[{key!r}]")
    return found


def _empty_window(params: Tensors, buffers: Tensors) -> dict[str, Any]:
    device = device_of(params.values())
    return {
        "calls": zero_count(params),
        "weight": scalar(0.0, device),
        "loss": scalar(0.0, device),
        "grads": {key: torch.zeros_like(widen(p)) for key, p in params.items()},
        "reached": {key: scalar(False, device) for key in params},
    }


def _add_call(flow: Flow, opt_state: Any) -> tuple[Flow, Any]:
    """The flow of the window so far. It holds means, which overflow no sooner than their terms."""
    weight = opt_state["weight"] + flow.count
    share = flow.count / torch.where(weight == 0, 1, weight)

    def mean(old: Tensor, new: Tensor | None) -> Tensor:
        kept = old * (1 - share)
        return cast(kept if new is None else kept + cast(new, old.dtype) * share, old.dtype)

    loss = mean(opt_state["loss"], flow.loss)
    grads = {key: mean(old, flow.grads.get(key)) for key, old in opt_state["grads"].items()}
    reached = {key: was | (key in flow.grads) for key, was in opt_state["reached"].items()}
    new = {"calls": opt_state["calls"] + 1, "weight": weight, "loss": loss}
    whole = flow.replace(grads=grads, loss=cast(loss, flow.loss.dtype), count=weight)
    return whole, new | {"grads": grads, "reached": reached}


def _by_parameter(reached: Mapping[str, Tensor | bool], active: Any, idle: Any) -> Any:
    """`active`, but `idle` under the name of each parameter that was not reached."""
    items, others = nest.children(active), nest.children(idle)
    if items is None or others is None:
        return active
    # A group or a moment may be named like a parameter, but then its neighbours are not.
    is_by_parameter = all(key in reached for key in items)
    chosen = {
        key: select(reached[key], child, others[key], key)
        if is_by_parameter
        else _by_parameter(reached, child, others[key])
        for key, child in items.items()
    }
    return nest.rebuild(active, chosen)


def _if(counts: Tensor, metric: Any) -> Any:
    """A metric that adds nothing to a meter unless it `counts`."""
    if isinstance(metric, Tensor):
        metric = Mean(metric, 1)
    if isinstance(metric, Mean):
        return Mean(torch.where(counts, metric.total, 0), counts * metric.count)
    for kind, nothing in ((Sum, 0), (Min, math.inf), (Max, -math.inf)):
        if isinstance(metric, kind):
            return kind(torch.where(counts, metric.value, nothing))
    return metric
