"""The kernels for fstep's own operations: the barrier, norms and embeddings."""

from collections.abc import Sequence

import torch

from fstep.compiler.backends.cpu.steps import Invoke, Kernel, Launch, Step, Value

from .common import CallSite, float_dtype, is_contiguous, is_dense, launch, provide

_LEAST_TO_SUM, _LEAST_TO_ADD = 2**15, 2**16  # The entries that are worth a thread.


def barrier(call: Invoke, place: CallSite) -> Sequence[Step] | None:
    provide(call.result, torch.bool)
    return [Invoke("pass_barrier", call.args[:2]), Launch(Kernel("affirm"), [call.result])]


def norms(call: Invoke, place: CallSite) -> Sequence[Step] | None:
    tensors, out = call.args[0], call.result
    if (dtype := float_dtype(tensors, out)) is None or not all(map(is_dense, tensors)):
        return None
    provide(out, dtype)
    threads = [place.threads_for(x.size, _LEAST_TO_SUM) for x in tensors]
    rows = enumerate(zip(threads, tensors, strict=True))
    return [launch("norm", dtype, n, x.size, x, out.view((), (), i)) for i, (n, x) in rows]


def stack(call: Invoke, place: CallSite) -> Sequence[Step] | None:
    scalars, out = call.args[0], call.result
    dtypes = {scalar.root.dtype for scalar in scalars}
    if len(dtypes) != 1 or (dtype := dtypes.pop()) is None or not out.has_metadata:
        return None
    provide(out, dtype)
    return [Launch(Kernel("stack"), [len(scalars), dtype.itemsize, out, *scalars])]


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
    if table is not None and is_spent(table, place) and table.root is not rows.root:
        out.takes_over = table.root
    threads = place.threads_for(out.size, _LEAST_TO_ADD)
    sizes = (threads, *out.shape, indices.size, padding)
    return [launch("add_rows", dtype, *sizes, table, rows, indices, out)]


def is_spent(operand: Value, place: CallSite) -> bool:
    """Whether its memory is ours, and nothing needs it after this call."""
    root = operand.root
    is_whole = operand.offset == 0 and operand.extent == root.extent
    return root.is_placed and is_whole and place.lifetimes[root].stop == place.time + 1
