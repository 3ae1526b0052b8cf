"""The operations of `passes/embeddings.py`, with no table allocated or copied that need not be."""

from collections.abc import Sequence

import torch

from fstep.compiler.backends.cpu.kernels.common import (
    CallSite,
    float_dtype,
    is_contiguous,
    launch,
    provide,
)
from fstep.compiler.backends.cpu.steps import Invoke, Step, Value

_LEAST_FOR_A_THREAD = 2**16


def embedding_backward(call: Invoke, place: CallSite) -> Sequence[Step] | None:
    rows, indices, _, padding, scales = call.args
    return None if scales else _add(None, rows, indices, padding, call.result, place)


def add_rows(call: Invoke, place: CallSite) -> Sequence[Step] | None:
    table, rows, indices, padding = call.args
    return _add(table, rows, indices, padding, call.result, place)


def _add(
    table: Value | None, rows: Value, indices: Value, padding: int, out: Value, place: CallSite
) -> Sequence[Step] | None:
    dtype = float_dtype(table, rows, out)
    if dtype is None or indices.root.dtype != torch.int64:
        return None
    if not all(is_contiguous(value) for value in (table, rows, indices, out) if value is not None):
        return None
    provide(out, dtype)
    if table is not None and _is_spent(table, place) and table.root is not rows.root:
        out.takes_over = table.root
    threads = place.threads_for(out.size, _LEAST_FOR_A_THREAD)
    sizes = (threads, *out.shape, indices.size, padding)
    return [launch("add_rows", dtype, *sizes, table, rows, indices, out)]


def _is_spent(table: Value, place: CallSite) -> bool:
    root = table.root
    is_whole = table.offset == 0 and table.extent == root.extent
    return root.is_placed and is_whole and place.lifetimes[root].stop == place.time + 1
