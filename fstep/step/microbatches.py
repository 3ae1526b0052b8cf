"""The pass of one big batch, from the passes of its parts."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fstep.core import nest
from fstep.core.foreach import foreach, rows_of
from fstep.core.frozen import FrozenDict, freeze
from fstep.core.metrics import Output
from fstep.core.numerics import cast, wide_dtype, widen
from fstep.core.state import TrainState, evolve
from fstep.step.gradients import Objective, Pass
from fstep.step.losses import Report

Differentiate = Callable[..., Pass]


def accumulate(
    objective: Objective,
    differentiate: Differentiate,
    state: TrainState,
    parts: Sequence[Any],
    sizes: Sequence[int],
    *,
    in_order: bool,
) -> Pass:
    """`in_order` says that the parts are consecutive rows, so that a carry can be cut to match.

    A loss with one count takes one sweep, and its gradients are weighted afterwards. Terms with
    different counts need theirs before the backward pass, so a first sweep only collects them.
    """

    def sweep(counts: Mapping[str, Tensor] | None) -> tuple[Pass, list[Report]]:
        sums: dict[str, Tensor] = {}
        reports, carries, own_counts, current, start = [], [], [], state, 0
        for index, (part, size) in enumerate(zip(parts, sizes, strict=True)):
            carry = _cut(
                state.carry, current.carry, slice(start, start + size), sum(sizes), in_order
            )
            result = differentiate(
                evolve(current, carry=carry), part, examples=size, microbatch=index, counts=counts
            )
            sums |= _added(sums, result.grads, result.weight if counts is None else None)
            params, buffers = FrozenDict(result.params), FrozenDict(result.buffers)
            current = evolve(state, params=params, buffers=buffers, carry=result.carry)
            reports.append(result.report)
            carries.append(result.carry)
            own_counts += [] if result.count is None else [result.count]
            start += size
            del result  # Its gradients would outlive the next backward pass.
        report = merge_reports(reports)
        own_count = torch.stack(own_counts).sum() if own_counts else None
        if counts is None:
            count = report.loss_and_count()[1] if own_count is None else own_count
            count = torch.where(count == 0, 1, count)
            sums = _divided(sums, count)
        grads = {name: sums[name] for name in state.params if name in sums}
        carry = _join(state.carry, carries, sizes)
        return Pass(grads, report, current.params, current.buffers, carry, own_count), reports

    whole, reports = sweep(None)
    report = whole.report
    terms_vary = any(set(own.terms) != set(report.terms) for own in reports)
    if whole.count is None and (objective.needs_counts(report) or terms_vary):
        del whole
        whole, _ = sweep(objective.counts(report))
    return whole


def _added(
    sums: Mapping[str, Tensor], grads: Mapping[str, Tensor], weight: Tensor | None
) -> dict[str, Tensor]:
    def added(grad: Tensor, *total: Tensor) -> Tensor:
        grad = widen(grad) if weight is None else cast(widen(grad) * weight, wide_dtype(grad.dtype))
        return total[0] + grad if total else grad

    return foreach(added, {k: (g, sums[k]) if k in sums else (g,) for k, g in grads.items()})


def _divided(sums: Mapping[str, Tensor], count: Tensor) -> dict[str, Tensor]:
    return foreach(lambda total: cast(total / count, total.dtype), rows_of(sums))


def merge_reports(reports: Sequence[Report]) -> Report:
    """The report of all their batches as one."""

    def merged(name: str, values: list[tuple[Report, Any]]) -> Any:
        metrics = [report.weighted(value) for report, value in values]
        if len({type(metric) for metric in metrics}) > 1:
            raise TypeError(f"{name} is not the same kind of metric in every microbatch.")
        if isinstance(metrics[0], Output):
            return Output.join(metrics)
        metric = functools.reduce(lambda a, b: a.merge(b), metrics)
        return metric.value if all(isinstance(value, Tensor) for _, value in values) else metric

    def by_name(tables: list[Mapping[str, Any]]) -> dict[str, Any]:
        names = dict.fromkeys(name for table in tables for name in table)
        pairs = list(zip(reports, tables, strict=True))
        return {k: merged(k, [(report, t[k]) for report, t in pairs if k in t]) for k in names}

    examples = torch.stack([report.examples for report in reports]).sum()
    return Report(by_name([r.terms for r in reports]), by_name([r.aux for r in reports]), examples)


# A leaf of the carry with one row per example is cut and joined like the batch. Any other goes
# from one microbatch to the next, like a buffer.


def _example_dim(leaf: Any, examples: int) -> int | None:
    """Dimension 0, or 1 in the (layers, examples, features) of torch's recurrent layers."""
    shape = getattr(leaf, "shape", ())
    candidates = shape[:2] if len(shape) == 3 else shape[:1]
    return next((dim for dim, size in enumerate(candidates) if size == examples), None)


def _cut(carry: Any, latest: Any, rows: slice, total: int, in_order: bool) -> Any:
    handed_on = dict(nest.named_leaves(latest, "state.carry"))

    def part(name: str, leaf: Any) -> Any:
        if (dim := _example_dim(leaf, total)) is None:
            return leaf if leaf is None else handed_on.get(name, leaf)
        if not in_order:
            raise ValueError(
                f"{name} has a row for each example, and fstep cannot know which rows your "
                "`split` gave to a microbatch. Use the default split, or put it in the batch."
            )
        return leaf[rows] if dim == 0 else leaf[:, rows].contiguous()

    leaves = iter([part(*named) for named in nest.named_leaves(carry, "state.carry")])
    return nest.map_leaves(lambda _: next(leaves), carry)


def _join(before: Any, carries: list[Any], sizes: Sequence[int]) -> Any:
    old = dict(nest.named_leaves(before, "state.carry"))
    tables = [dict(nest.named_leaves(carry, "state.carry")) for carry in carries]

    def whole(name: str, last: Any) -> Any:
        if last is not None and old.get(name) is None:
            raise ValueError(
                f"{name} has no initial value, which microbatches need in order to tell whether "
                "it has a row for each example. Give one with make_step(carry=...)."
            )
        dim = _example_dim(old.get(name), sum(sizes))
        return last if dim is None else torch.cat([table[name] for table in tables], dim)

    leaves = iter([whole(*named) for named in tables[-1].items()])
    return freeze(nest.map_leaves(lambda _: next(leaves), carries[-1]))
