"""What the substitutes share."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fstep.compiler.backends.cpu import sizes
from fstep.compiler.backends.cpu.steps import Invoke, Kernel, Launch, Value, values_in

_SUFFIXES = {torch.float32: "float32", torch.float64: "float64"}


class CallSite(NamedTuple):
    """The position of a call in a recording, and the threads that it may use."""

    threads: int
    time: int
    lifetimes: Mapping[Value, range]

    def threads_for(self, work: int, least: int) -> int:
        """As many as have at least `least` of the work each."""
        return (
            sizes.maximum(1, sizes.minimum(self.threads, work // least)) if self.threads > 1 else 1
        )


def float_dtype(*operands: Any) -> torch.dtype | None:
    """The dtype of operands that must agree on one, if there are kernels for it."""
    values = list(values_in(operands))
    dtypes = {value.root.dtype for value in values} - {None}
    if len(dtypes) != 1 or not dtypes <= _SUFFIXES.keys():
        return None
    if not all(value.has_metadata and sizes.is_positive(value.size) for value in values):
        return None
    (dtype,) = dtypes
    for value in values:
        value.root.dtype = dtype
    return dtype


def launch(name: str, dtype: torch.dtype, *args: Any) -> Launch:
    return Launch(Kernel(f"{name}_{_SUFFIXES[dtype]}"), args)


def stack_of(value: Value | None) -> list[Any]:
    """The words of a `Stack`. A dimension of size 1 is broadcast."""
    if value is None:
        return [None, 0, 0, 0, 0]
    strides = [0 if n == 1 else step for n, step in zip(value.shape, value.stride, strict=True)]
    return [value, *[0] * (4 - len(strides)), *strides]


def has_rows(value: Value) -> bool:
    """Whether the entries along the last dimension are next to each other."""
    return value.shape[-1] == 1 or value.stride[-1] == 1


def is_dense(value: Value) -> bool:
    """Whether its entries fill a stretch of memory, in any order."""
    filled = 1
    pairs = zip(value.stride, value.shape, strict=True)
    for step, size in sorted(pairs, key=lambda pair: sizes.hint(pair[0])):
        if size != 1 and step != filled:
            return False
        filled *= size
    return True


def is_contiguous(value: Value) -> bool:
    return value.has_strides(_contiguous_strides(value.shape))


def _contiguous_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def result_at(call: Invoke, position: int, shape: Sequence[int]) -> Value:
    """One of a call's results. One that nothing uses has no form yet."""
    if position in call.result.parts:
        return call.result.parts[position]
    unused = Value(shape, _contiguous_strides(shape))
    unused.has_metadata = True
    return unused


def provide(result: Value, dtype: torch.dtype) -> None:
    """Let a kernel write what an operation would have allocated."""
    result.is_placed, result.dtype = True, dtype
