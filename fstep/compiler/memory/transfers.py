"""The bytes that a graph's collectives send, and those that they hold out of the graph's sight."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import fx

from fstep.compiler.passes.nodes import hint_of
from fstep.distributed import ledger
from fstep.distributed.collectives import COLLECTIVE
from fstep.distributed.ledger import Route
from fstep.distributed.transfers import shard_size


class InFlight(NamedTuple):
    """A rank's bytes while a node runs.

    Attributes:
        buffers: Those of the transfers under way, which are freed or become results as they end.
        sums: The gradients that have arrived, and that a later node returns.
        sent: What the node sends to other ranks.
    """

    buffers: int
    sums: int
    sent: int


def in_flight(nodes: Iterable[fx.Node]) -> Iterator[InFlight]:
    """The figures for each node. Requests are left out, since they depend on the other ranks."""
    gathers, reductions, sums = deque[int](), deque[tuple[int, int]](), 0
    shards = replicas = 1
    due: list[int] = []
    for node in nodes:
        args: Any = node.args
        sent = 0
        if node.target is ledger.new_ledger:
            route = Route.from_text(args[1])
            shards, replicas = (group.size if group else 1 for group in route[:2])
            buckets = filter(None, map(route.trained, range(len(route.buckets))))
            due = [
                sum(shard_size(x.shape, shards) * x.gradient_dtype.itemsize for x in bucket)
                for bucket in buckets
            ]
        elif node.target is ledger.start_gather:
            parts = zip((part.meta["val"] for part in args[2]), args[3], strict=True)
            own = sum(shard_size((n, *x.shape[1:]), shards) * x.itemsize for x, n in parts)
            gathers.append(own * shards)
            sent = own * (shards - 1)
        elif node.target is ledger.wait_gather and gathers:
            gathers.popleft()
        elif node.target is ledger.start_reduce:
            own = due.pop()
            # gloo receives from each rank apart. An all-reduce is in place, and counts as a sum.
            received = shards - 1 if args[3].meta["val"].is_cpu else min(shards - 1, 1)
            reductions.append((own * (shards + received), own) if shards > 1 else (0, 0))
            sums += own * (shards == 1)
            sent = own * (shards - 1) + _sent_by_all_reduce(own, replicas)
        elif node.target is ledger.wait_reduce:
            sums += reductions.popleft()[1]
        elif node.target is ledger.sums:
            sums = 0
        elif node.target is COLLECTIVE:
            sent = _sent_by(args[2], args[1].meta["val"], args[4])
        yield InFlight(sum(gathers) + sum(size for size, _ in reductions), sums, sent)


def _sent_by(kind: str, tensor: Any, ranks: int) -> int:
    size = math.prod(map(hint_of, tensor.shape)) * tensor.itemsize
    if kind == "sum":
        return _sent_by_all_reduce(size, ranks)
    return size * (ranks - 1) // (1 if kind == "gather" else ranks)


def _sent_by_all_reduce(size: int, ranks: int) -> int:
    return 2 * size * (ranks - 1) // ranks
