"""A compiled scan: its function is compiled as for single calls, and then repeated."""

from dataclasses import replace
from typing import Any

import torch

from fstep.compiler.compiled import Compiled
from fstep.compiler.options import Options
from fstep.compiler.wrapper import Wrapper
from fstep.core import nest
from fstep.core.state import Store, TrainState, store_of
from fstep.step.loops import joined, state_and_outputs
from fstep.step.scan import Scan

_LAST_STATE = (
    "It was raised in a scan that donates its state. The exception's `.state` is the state after "
    "the last whole iteration."
)


class CompiledScan(Wrapper):
    """A scan whose iterations run outside Python where the back end can, or else one by one.

    Args:
        known: A compiled function whose graphs serve, if it turns out to be the loop's body.
    """

    def __init__(self, scan: Scan, options: Options, known: Wrapper | None = None) -> None:
        super().__init__(scan, options)
        self._scan, self._loop = scan, scan.loop
        if isinstance(known, Compiled) and known.donate and known.__wrapped__ is scan.loop.body:
            self._body = known
        else:
            self._body = Compiled(scan.loop.body, replace(options, donate=True))
        self._report, self._every = self._body.report(), None
        self._call = self._scanned

    @property
    def compilations(self) -> int:
        return self._body.compilations

    def _scanned(self, state: TrainState, batches: Any) -> tuple[TrainState, Any]:
        is_tracked = any(tensor.requires_grad for tensor in nest.tensors_of(batches))
        if is_tracked and self._scan.is_plain and torch.is_grad_enabled():
            return self._scan(state, batches)  # A graph keeps no history for autograd to follow.
        return self._scan.run(self._run, state, batches)

    def _run(self, state: TrainState, batches: Any) -> tuple[TrainState, Any]:
        loop, length = self._loop, self._loop.length_of(batches)
        state = state if self.donate else _copy_of(state)
        parts: list[Any] = []
        rows: list[Any] = []
        done = 0
        try:
            while done < length:
                batch = loop.batch_at(batches, done)
                # A graph's first calls are checked. One that cannot be repeated soon never will.
                is_worth_trying = len(rows) & (len(rows) - 1) == 0
                rest = None if loop.length else nest.map_tensors(_from(done), batches)
                ran = is_worth_trying and self._body.repeat(state, batch, rest, length - done)
                if ran:
                    state, outputs, count = ran
                    parts += [joined(torch.stack, rows), outputs] if rows else [outputs]
                    rows, done = [], done + count
                    if done == length:
                        break
                    batch = loop.batch_at(batches, done)  # It stopped here, since this raises.
                state, outputs = state_and_outputs(self._body(state, batch))
                rows.append(outputs)
                done += 1
        except BaseException as error:
            last = vars(error).pop("state", None if store_of(state).donated else state)
            if self.donate and last is not None:
                error.state = last  # type: ignore[attr-defined]
                error.add_note(_LAST_STATE)
            raise
        parts += [joined(torch.stack, rows)] if rows else []
        return state, parts[0] if len(parts) == 1 else joined(torch.cat, parts)


def _from(start: int) -> Any:
    return lambda tensor: tensor[start:] if start and tensor.ndim else tensor


def _copy_of(state: TrainState) -> TrainState:
    """A state that the loop may donate. It shares the frozen weights, which no call overwrites."""
    leaves, layout = store_of(state).flat()
    frozen = layout.spans["frozen"]
    copies = [x if i in frozen else x.detach().clone() for i, x in enumerate(leaves)]
    vars(copies[-1]).update(vars(leaves[-1]))  # The run's shapes travel with its `rng`.
    if any(copy.stride() != leaf.stride() for copy, leaf in zip(copies, leaves, strict=True)):
        return TrainState(Store({name: layout.field(name, copies) for name in layout.spans}))
    return TrainState(Store({}, (copies, layout), frozenset(range(len(copies))).difference(frozen)))
