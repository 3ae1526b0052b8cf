"""The transfers of one pass through a model, as operations that a graph keeps in order.

Starting a transfer and waiting for it are separate operations, and the model computes between
them. What is in flight lies in a `Ledger`. An operation can take only tensors, so the ledger is
kept on the storage of one. No operation reads an argument after it has returned.
"""

import ast
import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fstep.distributed import buffers, transfers
from fstep.distributed.collectives import Group, define_ordered, each_ranks, is_simulated
from fstep.distributed.transfers import Transfer

DONE = 0  # A request. `1 + i` asks for the weights of bucket i, and `-1 - i` to sum its gradients.


class Member(NamedTuple):
    """A weight in a bucket."""

    shape: tuple[int, ...]
    dtype: str
    is_trained: bool

    @property
    def gradient_dtype(self) -> torch.dtype:
        return torch.promote_types(getattr(torch, self.dtype), torch.float32)


class Route(NamedTuple):
    """What travels in a pass, and among which ranks.

    Attributes:
        shards: The ranks that divide the rows of each gradient, if any do.
        replicas: The ranks that get the same rows, if any do.
    """

    shards: Group | None
    replicas: Group | None
    buckets: Sequence[Sequence[Member]]

    def trained(self, bucket: int) -> list[Member]:
        return [member for member in self.buckets[bucket] if member.is_trained]

    def own_shape(self, member: Member) -> tuple[int, ...]:
        """The shape of this rank's part of a gradient."""
        length, *rest = member.shape
        if self.shards is None:
            return member.shape
        most = -(-length // self.shards.size)
        return (min(max(length - most * self.shards.position, 0), most), *rest)

    def as_text(self) -> str:
        groups = [group and tuple(group) for group in (self.shards, self.replicas)]
        return repr((*groups, [list(map(tuple, bucket)) for bucket in self.buckets]))

    @staticmethod
    @functools.lru_cache(maxsize=16)
    def from_text(text: str) -> "Route":
        shards, replicas, buckets = ast.literal_eval(text)
        members = [[Member(*member) for member in bucket] for bucket in buckets]
        return Route(shards and Group(*shards), replicas and Group(*replicas), members)


class Ledger:
    """The transfers that a pass has started, and the sums of gradients that have arrived.

    Transfers of one kind are waited for in the order of their starts. Every rank starts the sums
    of the buckets from the last to the first.
    """

    def __init__(self, route: Route) -> None:
        buffers.age()
        self._route = route
        self._due = [index for index in range(len(route.buckets)) if route.trained(index)]
        self._shards = route.shards.size if route.shards else 1
        self._gathers: deque[Transfer[list[Tensor]]] = deque()
        self._reductions: deque[tuple[int, Transfer[Tensor]]] = deque()
        self._among_replicas: tuple[int, Transfer[Tensor]] | None = None
        self._sums: dict[int, list[Tensor]] = {}

    def start_gather(self, parts: Sequence[Tensor], lengths: Sequence[int]) -> None:
        self._gathers.append(self._gather(parts, lengths))

    def wait_gather(self, parts: Sequence[Tensor], lengths: Sequence[int]) -> list[Tensor]:
        return self._gathers.popleft().wait()

    def start_reduce(self, grads: Sequence[Tensor], factor: Tensor) -> None:
        self._reduce(self._due.pop(), grads, factor)

    def wait_reduce(self) -> None:
        """On a mesh with both dimensions, the shard's sum goes on among the replicas."""
        index, transfer = self._reductions.popleft()
        total = transfer.wait()
        self._finish_among_replicas()
        if self._route.shards and self._route.replicas:
            self._among_replicas = index, transfers.all_reduce(total, self._route.replicas)
        else:
            self._add(index, total)

    def request(
        self, parts: Sequence[Tensor], grads: Sequence[Tensor], factor: Tensor, wish: int
    ) -> None:
        """Tell the other ranks of a transfer that the schedule lacks, and make those that any of
        them has asked for. With `DONE`, go on doing so until they are all done.

        Args:
            parts: This rank's rows of all weights.
        """
        while wishes := set([wish] if is_simulated() else each_ranks(wish)) - {DONE}:
            for each in sorted(wishes):
                index = abs(each) - 1
                if each < 0:
                    zeros = [factor.new_zeros(())] * len(self._route.trained(index))
                    self._reduce(index, grads if each == wish else zeros, factor)
                    self.wait_reduce()
                    continue
                lengths = [member.shape[0] for member in self._route.buckets[index]]
                first = sum(map(len, self._route.buckets[:index]))
                transfer = self._gather(parts[first : first + len(lengths)], lengths)
                self._gathers.append(transfer) if each == wish else transfer.wait()
            if wish != DONE:
                return

    def sums(self, route: str) -> list[Tensor]:
        """This rank's rows of each gradient's sum, each in memory of its own."""
        self._finish_among_replicas()
        return [total for index in sorted(self._sums) for total in self._sums.pop(index)]

    def _gather(self, parts: Sequence[Tensor], lengths: Sequence[int]) -> Transfer[list[Tensor]]:
        assert self._route.shards is not None
        return transfers.all_gather(parts, lengths, self._route.shards)

    def _reduce(self, index: int, grads: Sequence[Tensor], factor: Tensor) -> None:
        members, (shards, replicas, _) = self._route.trained(index), self._route
        dtype = functools.reduce(torch.promote_types, (each.gradient_dtype for each in members))
        shapes = [member.shape for member in members]
        rows = transfers.weighted_rows(grads, shapes, factor.to(dtype), self._shards)
        if shards is not None:
            self._reductions.append((index, transfers.reduce_scatter(rows, shards)))
        elif replicas is not None:
            self._reductions.append((index, transfers.all_reduce(rows[0], replicas)))

    def _finish_among_replicas(self) -> None:
        if self._among_replicas is not None:
            (index, transfer), self._among_replicas = self._among_replicas, None
            self._add(index, transfer.wait())

    def _add(self, index: int, total: Tensor) -> None:
        members, totals = self._route.trained(index), []
        sizes = [transfers.shard_size(member.shape, self._shards) for member in members]
        for member, flat in zip(members, total.split(sizes), strict=True):
            rows = flat.view(-1, *member.shape[1:])[: self._route.own_shape(member)[0]]
            totals.append(rows.to(member.gradient_dtype, copy=len(members) > 1))
        for new, earlier in zip(totals, self._sums.get(index, ()), strict=False):
            new.add_(earlier)
        self._sums[index] = totals


def _new_ledger(after: Tensor, route: str, device: torch.device) -> list[Tensor]:
    (handle,) = _new_handle(after, route, device)
    vars(handle.untyped_storage())["ledger"] = Ledger(Route.from_text(route))
    return [handle]


def _new_handle(after: Tensor, route: str, device: torch.device) -> list[Tensor]:
    return [after.new_zeros((), device=device)]


def _of_ledger(
    name: str, parameters: str, fake: Callable[..., list[Tensor]] = lambda *_: []
) -> Any:
    """The operation that calls this method of a ledger. `fake` is given the token too."""

    def real(after: Tensor, handle: Tensor, *args: Any) -> list[Tensor]:
        return getattr(vars(handle.untyped_storage())["ledger"], name)(*args) or []

    listed = ", ".join(filter(None, ["Tensor ledger", parameters]))
    return define_ordered(name, listed, real, lambda after, _, *args: fake(after, *args))


def _fake_wholes(after: Tensor, parts: Sequence[Tensor], lengths: Sequence[int]) -> list[Tensor]:
    return [part.new_empty(n, *part.shape[1:]) for part, n in zip(parts, lengths, strict=True)]


def _fake_sums(after: Tensor, text: str) -> list[Tensor]:
    route = Route.from_text(text)
    members = [member for bucket in route.buckets for member in bucket if member.is_trained]
    return [after.new_empty(route.own_shape(each), dtype=each.gradient_dtype) for each in members]


new_ledger = define_ordered("new_ledger", "str route, Device device", _new_ledger, _new_handle)
start_gather = _of_ledger("start_gather", "Tensor[] parts, int[] lengths")
wait_gather = _of_ledger("wait_gather", "Tensor[] parts, int[] lengths", _fake_wholes)
start_reduce = _of_ledger("start_reduce", "Tensor[] grads, Tensor factor")
wait_reduce = _of_ledger("wait_reduce", "")
request = _of_ledger("request", "Tensor[] parts, Tensor[] grads, Tensor factor, int wish")
sums = _of_ledger("sums", "str route", _fake_sums)
