"""torch.distributed's collectives as operations that a graph keeps, and keeps in order.

Ranks compile different graphs when their batches differ, and Inductor may reorder, merge or drop
whatever no data depends on. So each collective takes a token from the one before it.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fstep.core.contexts import set_variable
from fstep.core.internals import assert_on_device, process_group
from fstep.core.operations import define
from fstep.distributed import watchdog
from fstep.distributed.world import RankError, among_ranks, world

# gloo's ring takes several round trips, and `all_to_all` takes one. Up to so many bytes a rank,
# the time goes into those. Between two ranks, both send the same bytes anyway.
_ONE_TRIP_BYTES = 2**18


class Group(NamedTuple):
    """A process group by its name, and this rank's `position` in it."""

    name: str
    size: int
    position: int

    @staticmethod
    def of(group: Any) -> "Group":
        return Group(group.group_name, group.size(), group.rank())


class EffectToken:
    """A token that orders collectives: each of its methods runs after the one called before. They
    take contiguous tensors, and change none.
    """

    def __init__(self, after: Tensor) -> None:
        self._start = self._token = after

    def sum(self, vector: Tensor, group: Group) -> Tensor:
        """All-reduce a vector, to the same bits on every rank."""
        return self._run("sum", vector, group)

    def scatter_sums(self, rows: Tensor, group: Group) -> Tensor:
        """Reduce-scatter: the sum of the row at this rank's position."""
        return self._run("scatter", rows, group)

    def gather(self, vector: Tensor, group: Group) -> Tensor:
        """All-gather a vector, as a row from each rank."""
        return self._run("gather", vector, group)

    def broadcast(self, vector: Tensor, group: Group, source: int) -> Tensor:
        return self._run("broadcast", vector, group, source)

    def require(self, condition: Tensor, message: str) -> None:
        """Raise `RankError` unless it holds. An accelerator fails by itself, with no wait."""
        self._token = _require(self._token, condition, message)

    def call(self, operation: Any, *args: Any) -> list[Tensor]:
        """The results of an operation from `define_ordered`."""
        self._token, *results = operation(self._token, *args)
        return results

    def end(self) -> Tensor | None:
        """The value that depends on all the collectives so far, or `None` if there were none."""
        return None if self._token is self._start else self._token

    def _run(self, kind: str, tensor: Tensor, group: Group, source: int = 0) -> Tensor:
        self._token, result = COLLECTIVE(self._token, tensor, kind, *group, source)
        return result


_current: ContextVar[EffectToken] = ContextVar("turn")


def ordered_collectives(token: EffectToken) -> AbstractContextManager[None]:
    """A context for a trace, in which all collectives follow each other. Eager code's do anyway."""
    return set_variable(_current, token)


def current_token(otherwise_after: Tensor) -> EffectToken:
    return _current.get(None) or EffectToken(otherwise_after)


_is_simulated: ContextVar[bool] = ContextVar("is_simulated", default=False)


def simulated_collectives() -> AbstractContextManager[None]:
    """A context in which one rank can run a step with no word to the others.

    Its results mean nothing, but they are the same each time: the others add zeros to a sum, and
    give this rank's own values to a gather.
    """
    return set_variable(_is_simulated, True)


def is_simulated() -> bool:
    return _is_simulated.get()


def each_ranks(number: int) -> list[int]:
    """Every rank's number. It goes from host to host, and so waits for no accelerator."""
    group = Group.of(world().group)
    with among_ranks("a step"):
        return _gather(torch.tensor([number], device="cpu"), group).flatten().tolist()


def define_ordered(
    name: str, parameters: str, real: Callable[..., list[Tensor]], fake: Callable[..., list[Tensor]]
) -> Any:
    """An operation for `EffectToken.call`. Its functions take the token first."""

    def with_token(function: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
        return lambda after, *args: [_token(after), *function(after, *args)]

    schema = f"{name}(Tensor after, {parameters}) -> Tensor[]"
    _COLLECTIVES.append(define(schema, with_token(real), with_token(fake)))
    return _COLLECTIVES[-1]


def has_collectives(graph: torch.fx.Graph) -> bool:
    return any(graph.find_nodes(op="call_function", target=each) for each in _COLLECTIVES)


def is_collective(node: torch.fx.Node) -> bool:
    return node.target in _COLLECTIVES


@contextmanager
def replaying_collectives(device: torch.device) -> Iterator[None]:
    """A context for the replay of a CUDA graph with collectives, which no Python code sees."""
    with among_ranks("a step"):
        yield
    watchdog.watch(device)


class CollectiveCounter:
    """The number of collectives that this process has begun."""

    calls = 0


def _sum(vector: Tensor, group: Group) -> Tensor:
    if _takes_one_trip(vector, group):
        # In the order of ranks, but for the first two, which commute. Fresh memory is slow.
        first, *rest = _from_others(vector, group)
        rest.insert(max(0, group.position - 1), vector)
        return functools.reduce(Tensor.add_, rest, first)
    dist.all_reduce(result := vector.clone(), group=process_group(group.name))
    return result


def _scatter(rows: Tensor, group: Group) -> Tensor:
    if rows.is_cpu:  # gloo's own is an all-reduce, with twice the bytes.
        dist.all_to_all_single(got := torch.empty_like(rows), rows, group=process_group(group.name))
        return functools.reduce(torch.add, got)
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    scatter(result := torch.empty_like(rows[0]), rows.flatten(), group=process_group(group.name))
    return result


def _gather(vector: Tensor, group: Group) -> Tensor:
    raw = vector.view(torch.uint8)  # Back ends lack some dtypes.
    if _takes_one_trip(raw, group):
        others = _from_others(raw, group)
        others.insert(group.position, raw)
        return torch.stack(others).view(vector.dtype)
    rows = vector.new_empty(group.size, len(vector))
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    gather(rows.view(torch.uint8).flatten(), raw, group=process_group(group.name))
    return rows


def _broadcast(vector: Tensor, group: Group, source: int) -> Tensor:
    result = vector.clone()
    dist.broadcast(result.view(torch.uint8), group=process_group(group.name), group_src=source)
    return result


def _takes_one_trip(vector: Tensor, group: Group) -> bool:
    return vector.is_cpu and (group.size == 2 or vector.nbytes * group.size <= _ONE_TRIP_BYTES)


def _from_others(vector: Tensor, group: Group) -> list[Tensor]:
    others = group.size - 1
    sizes = [len(vector) * (position != group.position) for position in range(group.size)]
    sent = vector if others == 1 else vector.repeat(others)
    got = torch.empty_like(sent)
    dist.all_to_all_single(got, sent, sizes, sizes, group=process_group(group.name))
    return [got] if others == 1 else list(got.split(len(vector)))


def _real(
    after: Tensor, tensor: Tensor, kind: str, name: str, size: int, position: int, source: int
) -> tuple[Tensor, Tensor]:
    if (size == 1 and tensor.is_cpu) or not tensor.numel() or _is_simulated.get():
        token, result = _fake(after, tensor, kind, name, size, position, source)
        return token, result.copy_(tensor[position] if kind == "scatter" else tensor)
    CollectiveCounter.calls += 1
    group, tensor = Group(name, size, position), tensor.contiguous()
    with among_ranks("a step"):
        if kind == "broadcast":
            result = _broadcast(tensor, group, source)
        else:
            result = {"sum": _sum, "scatter": _scatter, "gather": _gather}[kind](tensor, group)
    watchdog.watch(tensor.device)
    return _token(tensor), result


def _fake(
    after: Tensor, tensor: Tensor, kind: str, name: str, size: int, position: int, source: int
) -> tuple[Tensor, Tensor]:
    shape = (size, tensor.shape[-1]) if kind == "gather" else tensor.shape[-1:]
    return _token(tensor), tensor.new_empty(shape)


def _check(after: Tensor, condition: Tensor, message: str) -> Tensor:
    if _is_simulated.get():
        return _token(condition)
    if not condition.is_cpu:
        assert_on_device(condition, message)
    elif not condition:
        raise RankError(message)
    return _token(condition)


def _token(like: Tensor) -> Tensor:
    return like.new_zeros((), dtype=torch.int64)


COLLECTIVE = define(
    "collective(Tensor after, Tensor tensor, str kind, str group, int size, int position, "
    "int source) -> (Tensor, Tensor)",
    _real,
    _fake,
)
_COLLECTIVES = [COLLECTIVE]
_require = define(
    "require(Tensor after, Tensor condition, str message) -> Tensor",
    _check,
    lambda after, condition, message: _token(condition),
)
