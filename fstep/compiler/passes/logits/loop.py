"""The operation that runs a small graph on one chunk of rows after another."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fstep.core.numerics import wide_dtype
from fstep.core.operations import define

# How the chunks' results are joined: one below the other, as a sum, or as a sum of products of two.
Join = Literal["rows", "sum", "product"]


class LoopResult(NamedTuple):
    """A result of a loop. With "rows", its `shape` is that of one row."""

    join: Join
    shape: tuple[int, ...]
    dtype: torch.dtype


class LoopBody(NamedTuple):
    """`function` takes a chunk of each operand that has rows, and then the shared ones."""

    function: Callable[..., Sequence[Any]]
    results: Sequence[LoopResult]
    rows: int


# By a name that says all about the body, so that it can be part of the disk cache's key.
BODIES: dict[str, LoopBody] = {}


def _real(rows: list[Tensor], shared: list[Tensor], name: str) -> list[Tensor]:
    body, first = BODIES[name], rows[0]
    totals = [
        first.new_empty((len(first), *shape), dtype=dtype)
        if join == "rows"
        else first.new_zeros(shape, dtype=wide_dtype(dtype))
        for join, shape, dtype in body.results
    ]
    for start in range(0, len(first), body.rows):
        _add_chunk(body, totals, slice(start, start + body.rows), rows, shared)
    return [total.to(result.dtype) for total, result in zip(totals, body.results, strict=True)]


def _add_chunk(
    body: LoopBody, totals: list[Tensor], chunk: slice, rows: list[Tensor], shared: list[Tensor]
) -> None:
    values = body.function(*(x[chunk] for x in rows), *shared)
    for total, value, result in zip(totals, values, body.results, strict=True):
        if result.join == "rows":
            total[chunk] = value
        elif result.join == "product" and total.dtype == result.dtype:
            total.addmm_(*value)
        else:
            total.add_(torch.mm(*value) if result.join == "product" else value)


def _fake(rows: list[Tensor], shared: list[Tensor], name: str) -> list[Tensor]:
    first = rows[0]
    return [
        first.new_empty((first.shape[0], *shape) if join == "rows" else shape, dtype=dtype)
        for join, shape, dtype in BODIES[name].results
    ]


by_chunks = define("by_chunks(Tensor[] rows, Tensor[] shared, str body) -> Tensor[]", _real, _fake)
