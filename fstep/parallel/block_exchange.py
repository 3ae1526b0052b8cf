"""Gathering each block's weights just before their use, and summing gradients as they appear.

All ranks start the same collectives in the same order, the schedule, whatever their models do. The
model only decides when: reading a weight, or giving a gradient, moves this rank along the schedule.
A block that it skips is gathered and dropped, and a gradient that it lacks is zeros.

A rank may need what the schedule has passed, as when a model is called twice. It then finishes the
schedule, and requests each further transfer. At the end of each pass all ranks hear the requests,
and serve them.
"""

import logging
import weakref
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fstep.core import FrozenDict, TrainState
from fstep.core.internals import is_dtensor
from fstep.core.numerics import cast, laid_out
from fstep.core.ordering import optimization_barrier
from fstep.core.state import overlay
from fstep.distributed import buffers, ledger
from fstep.distributed.collectives import Group, current_token
from fstep.distributed.lazy_weight import LazyStorage, lazy_weight, with_values
from fstep.distributed.ledger import Member, Route
from fstep.distributed.sharding import RowSharding, local_part
from fstep.parallel.blocks import Blocks, Bucket, find_blocks
from fstep.parallel.reduction import total_weight, weight_of_rank
from fstep.step.exchange import Exchange
from fstep.step.grad.losses import LossOutput
from fstep.step.model.binding import Binding

_SUMS_AT_ONCE = 3
_FEW_REQUESTS = 2  # A head that reads the embedding's weight makes one, which costs little.

_OUT_OF_ORDER = (
    'With shard="params", this model reads %s and other weights more than once, or in another '
    "order than it has registered them. The result is right, but those travel without overlap. A "
    "weight's gradient stays whole on a rank from its first part to its last."
)


class Event(NamedTuple):
    """An entry of a schedule: the start of a bucket's gather, or of its gradients' sum."""

    bucket: Bucket
    is_gather: bool


@dataclass(frozen=True, eq=False)
class BlockPlan:
    """What all passes of a step have in common.

    Attributes:
        gathers: The sharding of the weights, if they are split themselves.
    """

    blocks: Blocks
    route: Route
    gathers: RowSharding | None

    def __post_init__(self) -> None:
        weakref.finalize(self, buffers.free)

    @staticmethod
    def of(
        binding: Binding,
        names: Collection[str],
        trained: Collection[str],
        among: RowSharding | Group,
        *,
        gathers: bool,
    ) -> "BlockPlan | None":
        """The plan for these weights, or `None` if they are too few to need one.

        Args:
            among: The sharding of their gradients, or the ranks that all get them whole.
        """
        if (blocks := find_blocks(binding, names)) is None:
            return None
        weights = binding.weights.params | binding.weights.frozen

        def member(name: str) -> Member:
            dtype = str(weights[name].dtype).removeprefix("torch.")
            return Member(tuple(weights[name].shape), dtype, name in trained)

        members = [list(map(member, bucket.names)) for bucket in blocks.buckets]
        if isinstance(among, Group):
            return BlockPlan(blocks, Route(None, among, members), None)
        route = Route(among.group, among.replicas, members)
        return BlockPlan(blocks, route, among if gathers else None)

    @property
    def gathered(self) -> Collection[str]:
        """The weights that are whole only while their block runs."""
        return self.blocks.bucket_of if self.gathers else ()

    def parts(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """This rank's rows of each weight to gather. One that a microbatch wrote comes whole."""
        if self.gathers is None:
            return {}
        parts = {}
        for bucket, members in zip(self.blocks.buckets, self.route.buckets, strict=True):
            for name, member in zip(bucket.names, members, strict=True):
                leaf = weights[name]
                part = local_part(leaf) if is_dtensor(leaf) else self.gathers.take(leaf)
                parts[name] = cast(part, getattr(torch, member.dtype))  # An average may be wider.
        return parts


class BlockExchange(Exchange):
    """The exchange of one pass through a model that is divided into blocks.

    Args:
        ranks: Those whose gradients it averages. With `None` it sums them, each times its count.
    """

    def __init__(self, plan: BlockPlan, state: TrainState, ranks: Group | None) -> None:
        self._ranks = ranks
        blocks, route, leaves = plan.blocks, plan.route, state.frozen | state.params
        parts, token, device = (
            plan.parts(leaves),
            current_token(state.applied),
            state.applied.device,
        )
        self._blocks, self._route, self._token, self._parts = blocks, route, token, parts
        self._trained = {
            bucket: [k for k, each in zip(bucket.names, members, strict=True) if each.is_trained]
            for bucket, members in zip(blocks.buckets, route.buckets, strict=True)
        }
        self.takes = [name for names in self._trained.values() for name in names]
        self._storages = {name: LazyStorage(partial(self._read, name)) for name in parts}
        self.weights = {k: lazy_weight(self._storages[k], leaves[k], parts[k].dtype) for k in parts}
        # Requests are made on the host. A ledger that lies there keeps a CUDA graph from hiding it.
        place = torch.device("cpu") if parts else device
        (self._ledger,) = token.call(ledger.new_ledger, route.as_text(), place)
        self._factor = self._zero = torch.zeros((), device=device)

        self._schedule = deque(Event(bucket, True) for bucket in blocks.buckets if parts)
        self._gathering: deque[Bucket] = deque()
        self._wholes: dict[str, Tensor] = {}
        self._block: int | None = None
        self._kept = {*blocks.tied, blocks.buckets[-1].block}  # The backward pass begins there.
        self._read_names: set[str] = set()
        self._requests = 0

        self._grads: dict[str, Tensor] = {}
        self._awaited: set[str] = set()
        self._reducing, self._sends_early = 0, False

    def lend(self, state: TrainState) -> TrainState:
        params, frozen = (
            FrozenDict({name: self.weights.get(name, p) for name, p in field.items()})
            for field in (state.params, state.frozen)
        )
        return overlay(state, params=params, frozen=frozen)

    def end_forward(self, output: LossOutput) -> LossOutput:
        output = LossOutput(output.terms, with_values(output.aux), output.examples)
        if self._parts:
            self._request(ledger.DONE)
        return output

    def weigh(
        self, output: LossOutput, is_share: bool, unscale: Callable[[Tensor], Tensor]
    ) -> None:
        factor = weight_of_rank(output, is_share=is_share).double()
        if self._ranks is not None and not is_share:
            factor = factor / total_weight(factor, self._ranks)
        self._factor = unscale(factor)

    def begin_backward(self, reached: Collection[str] | None) -> None:
        self._schedule, self._kept = self._backward_schedule(), set(self._blocks.tied)
        # With no requests, a second part of a gradient could not be sent. So all wait for the end.
        self._sends_early = reached is not None or bool(self._parts)
        self._awaited = set(self.takes) & set(self._read_names if reached is None else reached)
        while self._schedule and self._schedule[0].is_gather and not self._is_far_ahead(None):
            self._advance()

    def give(self, name: str, grad: Tensor) -> None:
        self._grads[name] = self._grads[name] + grad if name in self._grads else grad
        self._awaited.discard(name)
        self._wholes.pop(name, None)
        if not self._sends_early:
            return
        while self._grads and (due := self._next_sum()) is not None and self._is_complete(due):
            self._advance()
        bucket = self._blocks.bucket_of[name]
        if not self._schedule and name in self._grads and self._is_complete(bucket):
            self._request(-1 - bucket.index, bucket)

    def end_backward(self) -> dict[str, Tensor]:
        self._block, self._kept = None, set()
        self._wholes.clear()
        self._finish_schedule()
        while self._grads:
            bucket = self._blocks.bucket_of[next(iter(self._grads))]
            self._request(-1 - bucket.index, bucket)
        if self._parts:
            self._request(ledger.DONE)
        sums = self._call(ledger.sums, self._route.as_text())
        return dict(zip(self.takes, sums, strict=True))

    def close(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        others = {name: x for name, x in tensors.items() if x is not self.weights.get(name)}
        written = {k: x.kept for k, x in self._storages.items() if x.kept is not None}
        self.weights, self._storages, self._wholes, self._parts = {}, {}, {}, {}
        return written | with_values(others)

    # The schedule.

    def _backward_schedule(self) -> deque[Event]:
        """The sums of a block come after all of its gathers, since activation checkpointing reads
        its weights from the first on, and after those that are due ahead of time."""
        backward = self._blocks.buckets[::-1]
        gathers = deque(b for b in backward if self._parts and b.block not in self._kept)
        schedule: deque[Event] = deque()
        ahead: list[Bucket] = []
        for bucket in filter(self._trained.get, backward):
            ahead = [each for each in ahead if each.block < bucket.block]
            while gathers and sum(each.size for each in ahead) < self._blocks.ahead:
                schedule.append(Event(first := gathers.popleft(), True))
                ahead += [first] if first.block < bucket.block else []
            schedule.append(Event(bucket, False))
        return schedule + deque(Event(bucket, True) for bucket in gathers)

    def _advance(self) -> None:
        bucket, is_gather = self._schedule.popleft()
        optimization_barrier()
        if is_gather:
            self._call(ledger.start_gather, *self._rows_of(bucket))
            self._gathering.append(bucket)
            return
        # A reduce-scatter holds whole gradients until it ends, so two large ones do not overlap.
        # An all-reduce need not be waited for, so replicated ranks never hold each other up here.
        if self._route.shards is not None:
            self._wait_for_sums(but=0 if bucket.size >= self._blocks.ahead else _SUMS_AT_ONCE - 1)
        self._call(ledger.start_reduce, self._taken(bucket), self._factor)
        self._reducing += 1

    def _finish_schedule(self) -> None:
        while self._schedule or self._gathering:
            self._receive() if self._gathering else self._advance()
        self._wait_for_sums()

    def _request(self, wish: int, bucket: Bucket | None = None) -> None:
        self._finish_schedule()
        parts = [self._parts[name] for name in self._blocks.bucket_of]
        grads = self._taken(bucket) if bucket and wish < 0 else []
        self._call(ledger.request, parts, grads, self._factor, wish)
        self._requests += bucket is not None
        if bucket and self._requests > _FEW_REQUESTS and not self._blocks.has_warned:
            self._blocks.has_warned = True
            logging.getLogger("fstep").warning(_OUT_OF_ORDER, bucket.names[0])

    def _call(self, operation: Any, *args: Any) -> list[Tensor]:
        return self._token.call(operation, self._ledger, *args)

    # Weights.

    def _read(self, name: str) -> Tensor:
        if not self._parts:
            raise ValueError(
                f'{name} is read after the step that it was lent to. With shard="params" it has no '
                "values then, so keep its `.clone()`."
            )
        bucket = self._blocks.bucket_of[name]
        self._read_names.add(name)
        if bucket.block != self._block:
            left, self._block = self._block, bucket.block
            if left not in self._kept:
                blocks = self._blocks.bucket_of
                self._wholes = {k: x for k, x in self._wholes.items() if blocks[k].block != left}
        if name not in self._wholes:
            self._gather(bucket)
        self._wholes[name] = whole = laid_out(self._wholes[name], self.weights[name])
        return whole

    def _gather(self, bucket: Bucket) -> None:
        if bucket not in self._gathering and Event(bucket, True) not in self._schedule:
            self._request(1 + bucket.index, bucket)
            self._gathering.append(bucket)
        while bucket not in self._gathering:
            is_skipped = self._gathering and self._gathering[0].block != bucket.block
            self._receive() if is_skipped else self._advance()
        while self._schedule and self._schedule[0].is_gather and not self._is_far_ahead(bucket):
            self._advance()
        optimization_barrier()
        while bucket in self._gathering:
            self._receive()

    def _is_far_ahead(self, of: Bucket | None) -> bool:
        first = 0 if of is None else self._gathering.index(of) + 1
        return sum(bucket.size for bucket in list(self._gathering)[first:]) >= self._blocks.ahead

    def _receive(self) -> None:
        bucket = self._gathering.popleft()
        wholes = self._call(ledger.wait_gather, *self._rows_of(bucket))
        if bucket.block == self._block or bucket.block in self._kept:
            self._wholes |= zip(bucket.names, wholes, strict=True)

    def _rows_of(self, bucket: Bucket) -> tuple[list[Tensor], list[int]]:
        lengths = [member.shape[0] for member in self._route.buckets[bucket.index]]
        return [self._parts[name] for name in bucket.names], lengths

    # Gradients.

    def _next_sum(self) -> Bucket | None:
        return next((bucket for bucket, is_gather in self._schedule if not is_gather), None)

    def _is_complete(self, bucket: Bucket) -> bool:
        return self._awaited.isdisjoint(bucket.names)

    def _taken(self, bucket: Bucket) -> list[Tensor]:
        return [self._grads.pop(name, self._zero) for name in self._trained[bucket]]

    def _wait_for_sums(self, but: int = 0) -> None:
        while self._reducing > but:
            self._call(ledger.wait_reduce)
            self._reducing -= 1
