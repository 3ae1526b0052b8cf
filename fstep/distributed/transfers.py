"""Collectives that start now and are waited for later, each on several tensors in one buffer.

gloo's own all-gather goes through a second buffer, and its reduce-scatter is an all-reduce with
twice the bytes. So on a CPU, those two are sends and receives.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fstep.core.internals import process_group
from fstep.distributed import watchdog
from fstep.distributed.buffers import empty_buffer
from fstep.distributed.collectives import CollectiveCounter, Group, is_simulated
from fstep.distributed.sharding import padded
from fstep.distributed.world import among_ranks

Result = TypeVar("Result")

# If a step fails midway, the back end still writes into these, and must not find them gone.
_in_flight: set["Transfer[Any]"] = set()


class Transfer(Generic[Result]):
    """A collective that is under way.

    Args:
        start: Given the process group, begins it and returns torch's `Work`s.
        result: Makes the result from its buffers, once it has ended.
    """

    def __init__(
        self, group: Group, start: Callable[[Any], list[Any]], result: Callable[[], Result]
    ) -> None:
        self._works, self._result = [], result
        if not is_simulated():
            CollectiveCounter.calls += 1
            with among_ranks("a step"):
                self._works = start(process_group(group.name))
            _in_flight.add(self)

    def wait(self) -> Result:
        """On an accelerator, only the stream waits."""
        with among_ranks("a step"):
            for work in self._works:
                work.wait()
        _in_flight.discard(self)
        return self._result()


def all_gather(
    parts: Sequence[Tensor], lengths: Sequence[int], group: Group
) -> Transfer[list[Tensor]]:
    """The whole of each tensor, in memory of its own, from this rank's rows of its `lengths`."""
    rows = [padded(part, -(-n // group.size)) for part, n in zip(parts, lengths, strict=True)]
    pieces = [part.contiguous().view(-1).view(torch.uint8) for part in rows]
    sizes, forms = list(map(len, pieces)), [(part.dtype, part.shape[1:]) for part in parts]
    buffer = empty_buffer(pieces[0], group.size, sum(sizes))
    mine = torch.cat(pieces, out=buffer[group.position])

    def start(ranks: Any) -> list[Any]:
        if buffer.is_cpu:
            return _swap(ranks, group, [mine] * group.size, list(buffer))
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        return [gather(buffer.view(-1), mine, group=ranks, async_op=True)]

    def result() -> list[Tensor]:
        if is_simulated():
            for row in buffer:
                row.copy_(mine)
        _watch(buffer)
        return [
            columns.contiguous().view(dtype).view(-1, *shape)[:n]
            for columns, (dtype, shape), n in zip(
                buffer.split(sizes, 1), forms, lengths, strict=True
            )
        ]

    return Transfer(group, start, result)


def reduce_scatter(rows: Tensor, group: Group) -> Transfer[Tensor]:
    """The sum over the ranks of the row at this rank's position."""
    mine, others = rows[group.position], group.size - 1
    got = [empty_buffer(mine, len(mine)) for _ in range(others if rows.is_cpu else 1)]

    def start(ranks: Any) -> list[Any]:
        if rows.is_cpu:
            places = [*got[: group.position], mine, *got[group.position :]]
            return _swap(ranks, group, list(rows), places)
        scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
        return [scatter(got[0], rows.view(-1), group=ranks, async_op=True)]

    def result() -> Tensor:
        if is_simulated():
            return got[0].copy_(mine) if got else mine
        _watch(rows)
        return functools.reduce(Tensor.add_, [*got, mine]) if rows.is_cpu else got[0]

    return Transfer(group, start, result)


def all_reduce(vector: Tensor, group: Group) -> Transfer[Tensor]:
    """The sum over the ranks, in place."""

    def start(ranks: Any) -> list[Any]:
        return [dist.all_reduce(vector, group=ranks, async_op=True)]

    return Transfer(group, start, lambda: _watch(vector))


def weighted_rows(
    tensors: Sequence[Tensor], shapes: Sequence[Sequence[int]], factor: Tensor, count: int
) -> Tensor:
    """The tensors times `factor`, in its dtype, with a row for each of `count` shards.

    A 0-d tensor stands for zeros. A factor of 0 gives zeros too, and lets no NaN through.
    """
    sizes = [shard_size(shape, count) for shape in shapes]
    # Those that are all-reduced together are parted at the end, and no second set should stay.
    is_parted = count == 1 and len(sizes) > 1
    rows = (Tensor.new_empty if is_parted else empty_buffer)(factor, count, sum(sizes))
    factor = factor.view(1, 1)
    for tensor, columns in zip(tensors, rows.split(sizes, 1), strict=True):
        if tensor.ndim:
            whole = padded(tensor, len(tensor) + -len(tensor) % count)
            torch.mul(whole.reshape(count, -1), factor, out=columns)
        else:
            columns.zero_()
    return rows if rows.is_cpu and factor else rows.masked_fill_(factor == 0, 0)


def shard_size(shape: Sequence[int], count: int) -> int:
    """The entries in each of `count` shards of a tensor, with its padding."""
    return -(-shape[0] // count) * math.prod(shape[1:])


def _swap(ranks: Any, group: Group, sent: Sequence[Tensor], got: Sequence[Tensor]) -> list[Any]:
    """Send `sent[i]` to each other position `i`, and receive `got[i]` from there."""
    others = [(group.position + step) % group.size for step in range(1, group.size)]
    works = [dist.irecv(got[other], group=ranks, group_src=other) for other in others]
    return works + [dist.isend(sent[other], group=ranks, group_dst=other) for other in others]


def _watch(result: Tensor) -> Tensor:
    if not is_simulated():
        watchdog.watch(result.device)
    return result
