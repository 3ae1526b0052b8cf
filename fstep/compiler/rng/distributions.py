"""The common random operations, written over draws that need no call into torch's generator."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from fstep.compiler.ops import argument
from fstep.core.numerics import wide_dtype, widen

aten = torch.ops.aten


class Source(Protocol):
    """A generator in a trace. Its draws have the shape of `like`, and follow its memory's order."""

    def uniform(self, like: Tensor, run: int = 1) -> Tensor: ...

    def normal(self, like: Tensor) -> Tensor: ...


Rule = Callable[[Source], Any]

_SINGLE_OR_HALF = (torch.float32, torch.float16, torch.bfloat16)
# Each is an empty tensor that is then filled.
_FACTORIES = {
    aten.rand.default: (aten.empty.memory_format, aten.uniform_.default),
    aten.randn.default: (aten.empty.memory_format, aten.normal_.default),
    aten.rand_like.default: (aten.empty_like.default, aten.uniform_.default),
    aten.randn_like.default: (aten.empty_like.default, aten.normal_.default),
}


def on_cuda(op: Any, args: Any, kwargs: Any, members: tuple[int, ...] = ()) -> Rule | None:
    """What gives the result of torch's CUDA kernel for a call, or `None` if nothing here does.

    Args:
        members: Their number, if each tensor and each of the source's draws has a row for each.
    """
    if op is aten.bernoulli.p:  # The dropout of `torch.func`, where it is not fused.
        op, args = aten.bernoulli_.float, (args[0].new_empty(args[0].shape), *args[1:])
    if op in _FACTORIES:
        empty, op = _FACTORIES[op]
        like = args[0] if isinstance(args[0], Tensor) else [*members, *args[0]]
        args, kwargs = (empty(like, **kwargs),), {}
    if not args or not isinstance(x := args[0], Tensor):
        return None
    one = x[0] if members else x
    if type(one.numel()) is not int or not 0 < one.numel() < 2**28:
        return None  # torch cuts a larger tensor into several launches.

    def get(name: str) -> Any:
        return argument(op, args, kwargs, name)

    if get("generator") is not None or not all(isinstance(n, int | float) for n in args[1:]):
        return None
    if op is aten.native_dropout.default and get("train") is not False and 0 < get("p") < 1:
        return _dropout(x, one, 1 - get("p"))
    if not is_dense(one) or x.dtype == torch.float64 or x.is_complex():
        return None
    if op is aten.bernoulli_.float and 0 <= get("p") <= 1:
        return lambda source: x.copy_(source.uniform(one) < get("p"))
    if op is aten.normal_.default and x.dtype in _SINGLE_OR_HALF and get("std") >= 0:
        return lambda source: x.copy_(source.normal(one) * get("std") + get("mean"))
    if op is aten.uniform_.default and x.dtype in _SINGLE_OR_HALF and get("from") <= get("to"):
        return lambda source: x.copy_(
            _between(source.uniform(one), get("from"), get("to"), x.dtype)
        )
    return None


def is_dense(x: Tensor) -> bool:
    """torch 2.11's own test makes a class, which a sweep's trace would take for a side effect."""
    return x.is_contiguous() or torch.empty_like(x).stride() == x.stride()


def _dropout(x: Tensor, one: Tensor, kept: float) -> Rule | None:
    # A thread takes as many entries as one aligned load of 16 bytes has, if that leaves no rest.
    run = 16 // x.dtype.itemsize if is_dense(one) else 1
    while one.numel() % run or one.storage_offset() % run:
        run //= 2
    if not x.is_floating_point() or (run == 2 and one.numel() > 2**15):
        return None  # With two, a thread's later turns skip words.

    def rule(source: Source) -> tuple[Tensor, Tensor]:
        order = one if run > 1 else x.new_empty(one.shape)
        mask = source.uniform(order, run).to(wide_dtype(x.dtype)) < kept
        if run == 1:
            mask = torch.empty_like(x, dtype=torch.bool).copy_(mask)
        return (widen(x) * mask * (1 / kept)).to(x.dtype), mask

    return rule


def _between(uniform: Tensor, low: float, high: float, dtype: torch.dtype) -> Tensor:
    """The draws include 1 and not 0, and torch's interval is closed at the other end."""
    start, end = (torch.full((), n, dtype=dtype, device=uniform.device) for n in (low, high))
    value = (uniform * (end - start).float() + start.float()).to(dtype)
    return torch.where(value == end, start, value)
