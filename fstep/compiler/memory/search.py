"""Choosing which activations to drop after the forward pass, and to compute again.

The search looks at the tensors that are held across the peak, and drops those that cost the least
arithmetic for each byte. A step stays if the peak does not rise. Once the graph fits, the steps
that it can do without are undone. All costs are counts, so the same graph gets the same plan.
"""

import bisect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from fstep.compiler.memory.dataflow import Buffer, Fusion, Operation, written_by
from fstep.compiler.memory.estimate import Estimate
from fstep.compiler.passes.alias_analysis import is_operation
from fstep.compiler.passes.nodes import PRODUCTS, decides_a_size, hint_of
from fstep.compiler.rng import opaque
from fstep.core.ordering import OPTIMIZATION_BARRIER

aten = torch.ops.aten

# Those of fstep's operations that are pure. Each draw is a function of its generator's state.
_PURE = {f"fstep::{x}" for x in ("sample", "philox", "recurrence", "grouped_mm")}
# Their results do not depend on the running statistics that they write.
BATCH_NORMS = {
    aten.native_batch_norm.default: aten.native_batch_norm.default,
    aten._native_batch_norm_legit.default: aten.native_batch_norm.default,
    aten.cudnn_batch_norm.default: aten.cudnn_batch_norm.default,
}
_EXACT = (aten.abs, aten.neg, aten.sub, aten.clone, aten._to_copy, aten.where, aten.masked_fill)
_OPERATIONS_A_BYTE = 4  # The arithmetic that takes as long as reading or writing one.

# For each buffer that is dropped, the time after which its readers get a recomputed copy.
Dropped = Mapping[Buffer, int]


class Drop(NamedTuple):
    """A step of the search: a buffer, and those on the way to it that nothing else keeps."""

    cost: float
    buffer: Buffer
    dropped: Dropped


class Search:
    """The greedy search over one graph's operations."""

    def __init__(self, operations: Sequence[Operation], *, has_arena: bool) -> None:
        self._operations, self._has_arena = operations, has_arena
        self._makers: dict[Buffer, Operation] = {}  # Of those that can be made again.
        kept = _must_be_kept(operations)
        for operation in filter(None, map(_repeatable, _forward(operations))):
            if all(x.is_final or x in self._makers for x in operation.sources.values()):
                self._makers |= {x: operation for x in operation.makes if x not in kept}
        self._costs = {operation: _cost(operation) for operation in self._makers.values()}
        self._last_read = {x: op.time for op in operations for x in op.sources.values()}
        self._turn = next((op.time for op in operations if op.node.meta.get("is_backward")), -1)
        self._barrier = fx.Graph().call_function(OPTIMIZATION_BARRIER)

    def schedule_within(self, room: int) -> list[Operation]:
        """The operations with the least recomputation that fits, or else with the lowest peak."""
        rounds: list[list[Drop]] = []
        tried: set[Buffer] = set()
        schedule = self._schedule(rounds)
        estimate = Estimate(schedule, has_arena=self._has_arena)
        while (peak := estimate.peak()) > room:
            steps, dropped = estimate.busiest_steps(), _merged(rounds)
            choices = (self._cheapest(schedule[step:], dropped, tried) for step in steps)
            if not (drops := next(filter(None, choices), [])):
                break
            while True:  # Repeated layers cost the same, and mostly go together.
                longer = self._schedule([*rounds, drops])
                after = Estimate(longer, has_arena=self._has_arena)
                if after.peak() <= peak or len(drops) == 1:
                    break
                drops = drops[: len(drops) // 2]
            tried.update(drop.buffer for drop in drops)
            if after.peak() <= peak:
                rounds, schedule, estimate = [*rounds, drops], longer, after
        return self._schedule(self._pruned(rounds, max(peak, room)))

    def _pruned(self, rounds: list[list[Drop]], room: int) -> list[list[Drop]]:
        """As few of each round's steps as keep the peak within `room`, the costliest first."""
        for number, drops in reversed(list(enumerate(rounds))):

            def fits(count: int, number: int = number) -> bool:
                fewer = [*rounds[:number], rounds[number][:count], *rounds[number + 1 :]]
                return Estimate(self._schedule(fewer), has_arena=self._has_arena).peak() <= room

            del drops[bisect.bisect_left(range(len(drops)), True, key=fits) :]
        return rounds

    def _cheapest(
        self, rest: Sequence[Operation], dropped: Dropped, tried: set[Buffer]
    ) -> list[Drop]:
        """The best drops across the first of these operations, the earliest buffer first."""
        time = rest[0].time
        needed = {x: op.time for op in reversed(rest) for x in op.sources.values()}
        drops = [
            self._drop(buffer, time, dropped)
            for buffer, maker in self._makers.items()
            if maker.time < time < needed.get(buffer, 0) and buffer.is_final and buffer.hint
            if buffer not in tried and buffer not in dropped
        ]
        least = min((drop.cost for drop in drops), default=0)
        return [drop for drop in drops if drop.cost == least]

    def _drop(self, buffer: Buffer, time: int, dropped: Dropped) -> Drop:
        def is_lost(source: Buffer) -> bool:
            """One that is much smaller is kept in the buffer's place, as a mask's seed is."""
            is_kept = self._last_read[source] > time or 2 * source.hint <= buffer.hint
            return source in self._makers and (source in dropped or not is_kept)

        work = self._work_for([buffer], is_lost)
        sources = [x for op in work for x in op.sources.values() if self._last_read[x] <= time]
        cost = sum(self._costs[op] for op in work) / buffer.hint
        return Drop(cost, buffer, dict.fromkeys([buffer, *filter(is_lost, sources)], time))

    def _work_for(
        self, buffers: Sequence[Buffer], is_lost: Callable[[Buffer], bool]
    ) -> list[Operation]:
        """The operations that make these again, in their order. What is overwritten is lost."""
        work = {self._makers[buffer] for buffer in buffers}
        waiting = list(work)
        while waiting:
            for source in waiting.pop().sources.values():
                if (not source.is_final or is_lost(source)) and self._makers[source] not in work:
                    work.add(self._makers[source])
                    waiting.append(self._makers[source])
        return sorted(work, key=lambda operation: operation.time)

    def _schedule(self, rounds: Sequence[Sequence[Drop]]) -> list[Operation]:
        """The operations, with each dropped buffer made again before its next reader."""
        dropped, copies = _merged(rounds), dict[Buffer, Buffer]()
        schedule: list[Operation] = []
        time = pinned = 0

        def is_lost(buffer: Buffer) -> bool:
            return dropped.get(buffer, time) < time and buffer not in copies

        for operation in self._operations:
            time = operation.time
            lost = list(filter(is_lost, operation.sources.values()))
            work = self._work_for(lost, is_lost) if lost else []
            # Loops need no barrier of their own, since they are inlined into their reader.
            if time == self._turn or any(x.fusion is Fusion.CALL or x.time >= pinned for x in work):
                schedule.append(Operation(self._barrier, Fusion.BARRIER, time))
                pinned = time
            own: dict[Buffer, Buffer] = {}
            for again in work:
                sources = {k: own.get(x) or copies.get(x, x) for k, x in again.sources.items()}
                own |= {buffer: replace(buffer) for buffer in again.makes}
                makes = [own[buffer] for buffer in again.makes]
                schedule.append(Operation(again.node, again.fusion, time, sources, makes))
            copies |= {old: new for old, new in own.items() if old.is_final and is_lost(old)}
            if not copies.keys().isdisjoint(operation.sources.values()):
                sources = {k: copies.get(x, x) for k, x in operation.sources.items()}
                operation = replace(operation, sources=sources)
            schedule.append(operation)
        return schedule


def _merged(rounds: Sequence[Sequence[Drop]]) -> Dropped:
    drops = [drop for drops in rounds for drop in drops]
    return {buffer: time for drop in reversed(drops) for buffer, time in drop.dropped.items()}


def _forward(operations: Sequence[Operation]) -> Iterator[Operation]:
    is_backward = False
    for operation in operations:
        is_backward = operation.node.meta.get("is_backward", is_backward)  # A pass may not say.
        if not (is_backward or operation.node.meta.get("is_update")):
            yield operation


def _must_be_kept(operations: Sequence[Operation]) -> set[Buffer]:
    """Those for which a copy would not do. Fused in another way, it may round differently."""
    kept = set(operations[-1].sources.values())  # By the return, the weights are overwritten.
    compared: set[Buffer] = set()
    for operation in reversed(operations):
        family, sources = getattr(operation.node.target, "overloadpacket", None), operation.sources
        floats = [x for x in sources.values() if x.value.is_floating_point()]
        # The gradient of a maximum goes to the entries that equal it.
        is_exact = family in _EXACT and not compared.isdisjoint(operation.makes)
        if is_exact or family in (aten.eq, aten.ne):
            compared.update(floats)
        if floats and operation.node.target is not opaque.draw:  # A tie may go the other way.
            kept.update(x for x in operation.makes if x.value.dtype in (torch.int32, torch.int64))
    return kept | compared


def _repeatable(operation: Operation) -> Operation | None:
    """The operation as it can run a second time, to the same result and with no other effect."""
    node, op = operation.node, operation.node.target
    if not is_operation(node) or node.meta.get("unbacked_bindings") or decides_a_size(node):
        return None
    assert isinstance(op, torch._ops.OpOverload)
    # A user's own operation is traced as a draw too, and may do anything.
    is_pure = str(node.args[-1]).startswith("aten.") if op is opaque.draw else op.name() in _PURE
    if not (op.namespace == "aten" or is_pure) or torch.Tag.inplace_view in op.tags:
        return None
    if (written := written_by(node)) and op in BATCH_NORMS:
        sources = {k: x for k, x in operation.sources.items() if k not in written}
        makes = [buffer for buffer in operation.makes if buffer.base is node]
        return replace(operation, sources=sources, makes=makes)
    is_plain = not written or (written == [node.args[0]] and len(operation.makes) == 1)
    return operation if is_plain and not any(x.is_given for x in operation.makes) else None


def _cost(operation: Operation) -> int:
    """Its arithmetic, and its traffic as arithmetic."""
    op: Any = operation.node.target
    shapes = [list(map(hint_of, x.meta["val"].shape)) for x in operation.sources]
    entries = hint_of(operation.makes[0].value.numel())
    if op in PRODUCTS:
        terms = shapes[-1][-2]
    elif op is aten.convolution.default:
        terms = math.prod(shapes[1][1:])
    else:
        terms = 2 * shapes[0][-2] if "attention" in op.name() else 0
    operands = (hint_of(x.meta["val"].numel()) * x.meta["val"].itemsize for x in operation.sources)
    traffic = sum(operands) + sum(buffer.hint for buffer in operation.makes)
    is_fused = operation.fusion is Fusion.LOOP  # Then most of its operands are in registers.
    return 2 * entries * terms + traffic * (1 if is_fused else _OPERATIONS_A_BYTE)
