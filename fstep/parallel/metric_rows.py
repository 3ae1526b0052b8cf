"""A rank's metrics as a row of numbers, and the metrics of all ranks from their rows."""

import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fstep.core import Max, Mean, Min, Output, Sum, TrainState, listing, tree
from fstep.distributed.collectives import current_token
from fstep.distributed.world import World
from fstep.step.grad.losses import LossOutput, merge_outputs

MARK, WITNESS, EXAMPLES, WEIGHT = range(4)  # The columns before those of the metrics.

# Rows are padded to a multiple of this, since gloo ends a process that gets too long a message.
_ROW_UNIT = 32


class MetricSpec(NamedTuple):
    """A metric without its values. `kind` is `Tensor` for a bare scalar."""

    name: str
    is_term: bool
    kind: type
    dtypes: tuple[torch.dtype, ...]


OutputSpec = tuple[MetricSpec, ...]


class MetricRows:
    """The layout in which the ranks exchange their metrics, a row each.

    Args:
        world: Given where ranks report different metrics. They then tell each other once.
    """

    def __init__(self, size: int, world: World | None) -> None:
        self._size, self._world = size, world
        self._specs: list[OutputSpec] = []

    def row(self, output: LossOutput, weight: Tensor, state: TrainState) -> Tensor:
        """This rank's row. It is in float64, which holds every metric and count exactly."""
        spec = _spec_of(output)
        specs = self._of_each_rank(spec)
        witness = sum((x.sum() for x in tree.leaves(state.hypers)), state.applied.double())
        numbers = [witness, output.examples, weight]
        for entry in sorted(spec):
            metric = output.weighted((output.terms if entry.is_term else output.aux)[entry.name])
            if isinstance(metric, Mean):
                numbers += [torch.where(metric.count == 0, 0, metric.total), metric.count]
            else:
                numbers.append(metric.value)
        values = torch.stack([number.double() for number in numbers])
        width = max(WEIGHT + 1 + sum(len(entry.dtypes) for entry in each) for each in specs)
        padding = values.new_zeros(width + -width % _ROW_UNIT - 1 - len(values))
        return torch.cat([values.new_full((1,), _mark(specs)), values, padding])

    def merged(self, local: LossOutput, rows: Tensor) -> LossOutput:
        """The metrics of all the ranks' batches, with the `Output`s of this rank's."""
        is_in_step = (rows[:, : WITNESS + 1] == rows[0, : WITNESS + 1]).all()
        current_token(rows).require(is_in_step, _OUT_OF_STEP)
        specs = self._of_each_rank(_spec_of(local))
        ranks = {spec: [rank for rank, f in enumerate(specs) if f == spec] for spec in specs}
        outputs_by_rank = [_output_of(spec, rows_at(rows, each)) for spec, each in ranks.items()]
        output = outputs_by_rank[0] if len(outputs_by_rank) == 1 else merge_outputs(outputs_by_rank)
        outputs = {name: m for name, m in local.aux.items() if isinstance(m, Output)}
        return LossOutput(output.terms, {**output.aux, **outputs}, output.examples)

    def _of_each_rank(self, local: OutputSpec) -> list[OutputSpec]:
        if self._world is None:
            return [local] * self._size
        if not self._specs:
            with ThreadPoolExecutor(1) as thread:  # It is not traced, where this one may be.
                self._specs = thread.submit(self._world.exchange, local, "a first step").result()
        if changed := _outline(local) ^ _outline(self._specs[self._world.rank]):
            raise ValueError(
                "Under a mesh, tasks must report the same metrics at every call, but "
                f"{listing(sorted({name for name, *_ in changed}))} changed. Give each of a rank's "
                "tasks a batch every time, if only one with no rows."
            )
        return self._specs


def rows_at(rows: Tensor, ranks: Sequence[int]) -> Tensor:
    return rows if len(ranks) == len(rows) else torch.stack([rows[rank] for rank in ranks])


_OUT_OF_STEP = (
    "The ranks report different metrics, or their states have different steps or hypers. Change a "
    "state in the same way on every rank, and return the same names and kinds of metric from the "
    "loss. For one that a batch lacks, return fstep.Mean(total=0.0, count=0)."
)


def _spec_of(output: LossOutput) -> OutputSpec:
    def entries(metrics: Mapping[str, Any], is_term: bool) -> list[MetricSpec]:
        return [
            MetricSpec(name, is_term, Tensor if isinstance(m, Tensor) else type(m), _dtypes(m))
            for name, m in metrics.items()
            if not isinstance(m, Output)
        ]

    return (*entries(output.terms, True), *entries(output.aux, False))


def _dtypes(metric: Any) -> tuple[torch.dtype, ...]:
    if isinstance(metric, Tensor):  # It travels as a mean.
        return torch.promote_types(metric.dtype, torch.float32), torch.int64
    if isinstance(metric, Mean):
        return torch.promote_types(metric.total.dtype, torch.float32), metric.count.dtype
    return (metric.value.dtype,)


def _outline(spec: OutputSpec) -> set[tuple[Any, ...]]:
    """What ranks must agree on. One may have a Python float where another has a tensor."""
    return {
        (name, is_term, kind.__name__, *(dtype.is_floating_point for dtype in dtypes))
        for name, is_term, kind, dtypes in spec
    }


def _mark(specs: Sequence[OutputSpec]) -> int:
    return zlib.crc32(repr([sorted(_outline(spec)) for spec in dict.fromkeys(specs)]).encode())


def _output_of(spec: OutputSpec, rows: Tensor) -> LossOutput:
    sums, column = rows.sum(0), WEIGHT + 1
    metrics: dict[str, Any] = {}
    for name, _, kind, dtypes in sorted(spec):
        if kind is Tensor:
            metrics[name] = Mean(sums[column], sums[column + 1]).value.to(dtypes[0])
        elif kind is Min or kind is Max:
            extreme = rows[:, column].amin() if kind is Min else rows[:, column].amax()
            metrics[name] = kind(extreme.to(dtypes[0]))
        else:
            numbers = (sums[column + i].to(dtype, copy=True) for i, dtype in enumerate(dtypes))
            metrics[name] = Sum(*numbers) if kind is Sum else Mean(*numbers)
        column += len(dtypes)
    terms = {entry.name: metrics[entry.name] for entry in spec if entry.is_term}
    aux = {entry.name: metrics[entry.name] for entry in spec if not entry.is_term}
    return LossOutput(terms, aux, sums[EXAMPLES].long())
