"""Several steps of a loop in one call."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fstep.core import TrainState, nest
from fstep.core.state import store_of
from fstep.distributed.collectives import CollectiveCounter
from fstep.loop.out_of_memory import RetryOutOfMemory, is_out_of_memory
from fstep.step.scan import scan


class ScannedSteps:
    """A list of batches to train on, of which those in a row that are alike go through a scan."""

    def __init__(self, step: RetryOutOfMemory) -> None:
        self._step = step
        self._scans: dict[Any, Any] = {}  # The step changes if it needs more microbatches.
        self._batches: list[tuple[Any, Any]] = []

    def __len__(self) -> int:
        return len(self._batches)

    def add(self, batch: Any) -> bool:
        """Take a batch. Returns whether it can wait for more."""
        if (form := _form(batch)) is not None:
            batch = nest.map_tensors(torch.clone, batch)  # The loader may reuse its memory.
        self._batches.append((form, batch))
        return form is not None

    def run(self, state: TrainState) -> tuple[TrainState, list[Any], Any]:
        """Use up the batches. Returns the state, each step's metrics, and the last batch."""
        waiting, self._batches = self._batches, []
        metrics: list[Any] = []
        for form, group in itertools.groupby(waiting, lambda pair: pair[0]):
            batches = [batch for _, batch in group]
            if form is not None and (result := self._scanned(state, batches)):
                state = result[0]
                metrics += _each(result[1])
                continue
            for batch in batches:
                state, own = self._step(state, batch)
                metrics.append(own)
        return state, metrics, waiting[-1][1]

    def _scanned(self, state: TrainState, batches: Sequence[Any]) -> Any:
        """`None` if memory runs out, and single calls may yet fit."""
        if (step := self._step.step) not in self._scans:
            self._scans = {step: scan(step)}
        calls = CollectiveCounter.calls
        try:
            columns = zip(*map(nest.tensors_of, batches), strict=True)
            return self._scans[step](
                state, nest.with_tensors(batches[0], map(torch.stack, columns))
            )
        except Exception as error:
            is_untouched = not store_of(state).donated and CollectiveCounter.calls == calls
            if is_out_of_memory(error) and is_untouched:
                return None
            raise


def _form(batch: Any) -> list[Any] | None:
    """What batches must have in common to be stacked. `None` for one that a scan would change."""
    form: list[Any] = [type(batch)]
    for name, leaf in nest.named_leaves(batch):
        if type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_nested:
            if leaf.requires_grad or not leaf.is_contiguous():
                return None
            form.append((name, leaf.shape, leaf.dtype, leaf.device))
        elif isinstance(leaf, str | int | float | None):
            form.append((name, type(leaf), leaf))
        else:
            return None
    return form if nest.tensors_of(batch) else None


def _each(stacked: Any) -> Iterator[Any]:
    """Each step's metrics."""
    if type(stacked) is dict and all(type(metric) is Tensor for metric in stacked.values()):
        rows = zip(*map(torch.unbind, stacked.values()), strict=True)
        return (dict(zip(stacked, row, strict=True)) for row in rows)
    rows = zip(*map(torch.unbind, nest.tensors_of(stacked)), strict=True)
    return (nest.with_tensors(stacked, row) for row in rows)
