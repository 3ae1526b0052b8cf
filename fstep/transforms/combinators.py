"""Transforms made of other transforms."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fstep.core import Flow, FrozenDict, Selector, describe, factory, listing, selected
from fstep.core.metrics import REFUSALS
from fstep.core.numerics import scalar, select
from fstep.core.transform import (
    STAGES,
    Tensors,
    Transform,
    init_entries,
    names,
    require_transform,
    update_entries,
    walk,
)

Entries = Mapping[str, Any] | None


@factory
def chain(*transforms: Transform, name: str | None = None) -> Transform:
    """Run transforms in order. Each keeps its state under its own name.

    An order that cannot be meant is refused: a clip after the optimizer, an average before it.
    With `name`, the entries are kept together under `opt_state[name]`.

    Args:
        *transforms: The transforms, in the order in which they run.
        name: If given, the key under which their states are kept together.

    Returns:
        The transform.

    Raises:
        ValueError: The order is wrong, or two transforms have one name.
        TypeError: An argument is not a transform.

    >>> import fstep
    >>> transform = chain(fstep.clip_by_value(1.0), fstep.adam(), fstep.ema())
    >>> step = fstep.make_step({"w": torch.ones(())}, lambda m, x: m["w"], transform)
    >>> list(step.init().opt_state)
    ['adam', 'ema']
    """
    for position, transform in enumerate(transforms):
        require_transform(transform, f"chain: argument {position + 1}")
        for earlier in transforms[:position]:
            _check_order(earlier, transform)
    taken = [taken_name for transform in transforms for taken_name in names(transform)]
    for taken_name in taken:
        if taken.count(taken_name) > 1:
            raise ValueError(
                f"chain: the name {taken_name!r} is used twice, and states are kept by name. "
                "Give one of them its own with name=..."
            )
    return _sequence(transforms, name)


def _sequence(transforms: Sequence[Transform], name: str | None) -> Transform:
    def init(params: Tensors, buffers: Tensors) -> Entries:
        entries: dict[str, Any] = {}
        for transform in transforms:
            entries |= init_entries(transform, params, buffers)
        return entries or None

    def update(flow: Flow, opt_state: Entries) -> tuple[Flow, Entries]:
        entries = opt_state or {}
        for transform in transforms:
            flow, entries = update_entries(transform, flow, entries)
        return flow, None if opt_state is None else entries

    return Transform(name, init, update, parts=transforms)


@factory
def partition(*, name: str | None = None, **groups: tuple[Selector, Transform]) -> Transform:
    """Give each parameter to the first group that selects it. None may be left over.

    A group's transform sees only its own parameters and gradients. Its label names its state and
    its metrics: `opt_state["body"]["adamw"]`, `lr/body`.

    Args:
        name: If given, the key under which the groups' states are kept together.
        **groups: For each label, a selector and the transform of what it selects.

    Returns:
        The transform.

    Raises:
        ValueError: From `make_step`, if a group gets no parameter or a parameter no group.
        TypeError: There is no group, or one is not such a pair.

    >>> import fstep
    >>> transform = partition(body=("a", fstep.sgd(0.25)), head=("*", fstep.sgd(1.0)))
    >>> model = {"a": torch.zeros(()), "b": torch.zeros(())}
    >>> step = fstep.make_step(model, lambda m, x: m["a"] + m["b"], transform)
    >>> dict(step(step.init(), None)[0].params)
    {'a': tensor(-0.2500), 'b': tensor(-1.)}
    """
    for label, group in groups.items():
        if not isinstance(group, tuple | list) or len(group) != 2:
            raise TypeError(f"partition: {label}= takes (selector, transform): {describe(group)}.")
        require_transform(group[1], f"partition: the second item of {label}=")

    def members(label: str, params: Tensors) -> list[str]:
        left = list(params)
        claimed = {}
        for other, (selector, _) in groups.items():
            chosen = set(selected(selector, params, f"partition group {other!r}"))
            taken, left = [k for k in left if k in chosen], [k for k in left if k not in chosen]
            if not taken:
                raise ValueError(
                    f"partition: earlier groups take all that {other!r} selects. The first match "
                    "wins, so put the narrower selector first."
                )
            claimed[other] = taken
        if left:
            raise ValueError(
                f"partition: no group selects {listing(left)}. End with a group for '*', or leave "
                "them out of training with make_step(freeze=...)."
            )
        return claimed[label]

    if not groups:
        raise TypeError('partition needs a group, such as rest=("*", fstep.adamw(1e-3)).')
    parts = [_group(label, chain(inner), members) for label, (_, inner) in groups.items()]
    return _sequence(parts, name)


@factory
def when(
    predicate: Callable[[Flow], Tensor | bool], inner: Transform, *, name: str | None = None
) -> Transform:
    """Let `inner` take effect only on calls where `predicate(flow)`, a 0-d bool, holds.

    On other calls its state and its count stay as they are, and that is no refusal. To keep the
    host from waiting, `inner` is computed on every call, and reports its metrics on every call.
    A guard in it neither refuses nor reports a refusal on those other calls.

    Args:
        predicate: A function from a `Flow` to a 0-d bool tensor.
        inner: The transform to switch on and off.
        name: If given, the key under which the state of `inner` is kept.

    Returns:
        The transform.

    Raises:
        ValueError: From the step, if `inner` changes the structure of the flow.
        TypeError: The arguments are swapped, or the predicate gives no 0-d bool.

    >>> import fstep
    >>> transform = when(lambda flow: flow.state.applied >= 3, fstep.sgd(1.0))
    >>> step = fstep.make_step({"w": torch.zeros(())}, lambda m, x: m["w"], transform)
    >>> fstep.fit(step, step.init(), [None], epochs=5).params["w"]
    tensor(-2.)
    """
    if isinstance(predicate, Transform) or not callable(predicate):
        raise TypeError("when takes a function of the flow first, and then the transform.")
    require_transform(inner, "when: inner")
    wrapped = chain(inner)

    def update(flow: Flow, opt_state: Entries) -> tuple[Flow, Entries]:
        runs = predicate(flow)
        if isinstance(runs, Tensor) and runs.dtype == torch.bool and runs.ndim == 0:
            runs = scalar(runs, flow.loss.device)
        elif not isinstance(runs, bool):
            raise TypeError(
                f"when: the predicate must return a 0-d bool, such as `flow.state.step % 2 == 0`, "
                f"not {describe(runs)}."
            )
        after, new = wrapped.update(flow, opt_state)
        chosen = {
            field: select(runs, getattr(after, field), getattr(flow, field), f"flow.{field}")
            for field in ("params", "grads", "buffers", "carry", "loss", "count", "accept")
        }
        chosen["metrics"] = after.metrics | {
            key: refused & runs
            for key, refused in after.metrics.items()
            if key.startswith(REFUSALS) and key not in flow.metrics
        }
        return after.replace(**chosen), select(runs, new, opt_state, "state.opt_state")

    return Transform(name, wrapped.init, update, parts=[inner])


def _group(label: str, inner: Transform, members: Callable[[str, Tensors], list[str]]) -> Transform:
    """`inner`, shown only the parameters of one group."""

    def init(params: Tensors, buffers: Tensors) -> Entries:
        return inner.init(_only(members(label, params), params), buffers)

    def update(flow: Flow, opt_state: Entries) -> tuple[Flow, Entries]:
        keys = members(label, flow.params)
        narrow = flow.replace(params=_only(keys, flow.params), grads=_only(keys, flow.grads))
        after, opt_state = inner.update(narrow, opt_state)
        reported = {
            f"{key}/{label}": value
            for key, value in after.metrics.items()
            if flow.metrics.get(key) is not value
        }
        grads = {k: g for k, g in flow.grads.items() if k in after.grads or k not in narrow.grads}
        params, metrics = flow.params | after.params, flow.metrics | reported
        return after.replace(params=params, grads=grads | after.grads, metrics=metrics), opt_state

    return Transform(label, init, update, parts=inner.parts)


def _only(keys: list[str], tensors: Tensors) -> FrozenDict[Tensor]:
    kept = {key: tensors[key] for key in keys if key in tensors}
    return FrozenDict(kept, getattr(tensors, "aliases", None))


def _check_order(earlier: Transform, later: Transform) -> None:
    for first in walk(earlier):
        for second in walk(later):
            if first.stage and second.stage in STAGES[: STAGES.index(first.stage)]:
                raise ValueError(
                    f"chain: {second.name} comes after {first.name}, where it would be too late. "
                    "The order is: changes to the gradients, the optimizer, then averages and "
                    "whatever else reads the update."
                )
