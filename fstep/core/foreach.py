"""One elementwise function for many leaves, at the cost of a few."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from fstep.core.frozen import as_dict
from fstep.core.history import keeps_history
from fstep.core.internals import copy_each, is_dense, is_zero_tensor
from fstep.core.program import Program
from fstep.core.tracing import current_tracer

Key = TypeVar("Key")
Row = Sequence[Tensor]

BUCKET = 2**22  # Entries. For more, a kernel takes longer to run than to launch.
_FEWEST = 3
LARGE = 2**15  # Entries. On a CPU, such a leaf's memory costs more than its calls.
_CACHED = 4 * LARGE  # The entries of a list of small leaves, whose temporaries stay in the cache.

_dtype, _is_cpu = attrgetter("dtype"), attrgetter("is_cpu")


def foreach(function: Callable[..., Any], rows: Mapping[Key, Row]) -> dict[Key, Any]:
    """`{key: function(*row) for key, row in rows.items()}`, for an elementwise function.

    A row's tensors have the shape of its first one, or are 0-d and of the dtype that they will be
    computed in. The function returns a tensor or a tuple of tensors, whose dtypes must not depend
    on whether a leaf is 0-d. The compiler traces it once for all rows. Eager code on a CPU records
    it as a `Program`, and on an accelerator calls it on many rows joined end to end.

    >>> foreach(torch.add, {"a": (torch.ones(2), torch.ones(2)), "b": (torch.ones(1),) * 2})
    {'a': tensor([2., 2.]), 'b': tensor([2.])}
    """
    ordered = list(rows.values())
    if (tracer := current_tracer()) is not None:
        return dict(zip(rows, tracer.map(function, ordered), strict=True))
    done: dict[int, Any] = {}
    if len(ordered) >= _FEWEST and is_launched(ordered[0][0]):
        for bucket in _buckets(ordered):
            done |= zip(bucket, _call_joined(function, [ordered[i] for i in bucket]), strict=True)
    elif len(ordered) >= _FEWEST and (program := _recorded(function, ordered)) is not None:
        done = _run(program, ordered)
    return {k: done[i] if i in done else function(*ordered[i]) for i, k in enumerate(rows)}


def rows_of(first: Mapping[str, Tensor], *others: Mapping[str, Tensor]) -> dict[str, Row]:
    """For each key of `first`, its tensor there and in each of `others`."""
    columns = [[other[key] for key in first] for other in map(as_dict, others)]
    return dict(zip(first, zip(first.values(), *columns, strict=True), strict=True))


def copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A clone of each tensor."""
    sources = list(tensors.values())
    if not (sources and all(map(is_launched, sources))):
        return {name: tensor.clone() for name, tensor in tensors.items()}
    fresh = list(map(torch.empty_like, sources))
    copy_each(fresh, sources)
    return dict(zip(tensors, fresh, strict=True))


def is_launched(tensor: Tensor) -> bool:
    """Whether each operation on the tensor is a launch on an accelerator, and nothing else."""
    return (
        is_on_accelerator(tensor)
        and not torch.compiler.is_dynamo_compiling()
        and type(tensor) is Tensor
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_complex() or keeps_history())
    )


def is_on_accelerator(tensor: Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)


def are_plain(tensors: Collection[Tensor]) -> bool:
    """Whether they are ordinary CPU tensors, and nothing traces or transforms their operations."""
    return (
        not (torch.compiler.is_compiling() or keeps_history())
        and set(map(type, tensors)) == {Tensor}
        and all(map(_is_cpu, tensors))
    )


def _recorded(function: Callable[..., Any], rows: Sequence[Row]) -> Program | None:
    tensors = [tensor for row in rows for tensor in row]
    if are_plain(tensors) and len(set(map(len, rows))) == 1:
        dtype, *others = set(map(_dtype, tensors))
        if not others and dtype in (torch.float32, torch.float64):
            with suppress(TypeError, AttributeError):
                return Program(function, len(rows[0]), dtype)
    return None


def _run(program: Program, rows: Sequence[Row]) -> dict[int, Any]:
    """The program's result for each position, but for the rows that need the function itself."""
    results: dict[int, Any] = {}
    lists: list[list[int]] = []
    room = -1
    for position, row in enumerate(rows):
        if not row[0].ndim:  # It takes on the dtype of a constant.
            continue
        if (size := row[0].numel()) < LARGE or not program.has_temporaries:
            if size > room:
                lists.append([])
                room = _CACHED
            lists[-1].append(position)
            room -= size
        elif _may_share_memory(row):
            results[position] = program.in_place(row)
    for positions in lists:
        results |= zip(positions, program.on_lists([rows[i] for i in positions]), strict=True)
    return results


def _may_share_memory(row: Row) -> bool:
    """Whether any result of the row's tensors can take the place of any other."""
    if any(x.layout is not torch.strided or x.requires_grad or is_zero_tensor(x) for x in row):
        return False
    return all(x.shape in ((), row[0].shape) for x in row) and _has_one_dense_layout(row)


def _buckets(rows: Sequence[Row]) -> Iterator[list[int]]:
    """The positions of rows that can be joined, in groups of at most `BUCKET` entries."""
    alike: dict[Any, list[list[int]]] = defaultdict(lambda: [[]])
    filled: dict[Any, int] = defaultdict(int)
    for position, row in enumerate(rows):
        first, size = row[0], row[0].numel()
        if 0 < size < BUCKET and all(map(is_launched, row)) and _has_one_dense_layout(row):
            key = (first.device, *(x.dtype for x in row))
            if filled[key] + size > BUCKET:
                alike[key].append([])
                filled[key] = 0
            alike[key][-1].append(position)
            filled[key] += size
    yield from (b for buckets in alike.values() for b in buckets if len(b) >= _FEWEST)


def _has_one_dense_layout(row: Row) -> bool:
    return is_dense(row[0]) and all(not x.ndim or x.stride() == row[0].stride() for x in row)


def _call_joined(function: Callable[..., Any], rows: Sequence[Row]) -> list[Any]:
    sizes = [row[0].numel() for row in rows]
    columns = zip(*rows, strict=True)
    result = function(*(torch.cat(list(map(_flat, column, sizes))) for column in columns))
    wholes = [result] if isinstance(result, Tensor) else result
    # Each leaf gets memory of its own, or one that is kept would keep all of its bucket.
    leaves = [[torch.empty_like(row[0], dtype=whole.dtype) for row in rows] for whole in wholes]
    copy_each(
        [flat for column in leaves for flat in map(_flat, column, sizes)],
        [piece for whole in wholes for piece in whole.split(sizes)],
    )
    return leaves[0] if isinstance(result, Tensor) else list(zip(*leaves, strict=True))


def _flat(tensor: Tensor, size: int) -> Tensor:
    """The entries as they lie in memory, or a 0-d tensor's one entry `size` times."""
    return tensor.as_strided((size,), (int(tensor.ndim > 0 or size == 1),))
