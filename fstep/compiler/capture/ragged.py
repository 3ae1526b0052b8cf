"""Symbolic sizes for a list of items that each have their own.

torch makes another graph for a size of 0 or 1, since that is empty or broadcasts, and a list would
need one for each pattern of them. Its size-oblivious mode takes the general case instead. This
module covers the places where that mode would still look at a size, or would wrongly not look.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.fx.experimental._config as shapes_config
from torch import SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import expect_true

from fstep.core import patches

aten = torch.ops.aten


@contextmanager
def ragged_sizes() -> Iterator[None]:
    """The context in which a graph with such sizes is traced and compiled."""
    oblivious = shapes_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    with oblivious, patches.extremes_symbolic(_largest, _smallest):
        yield


def _largest(sizes: Sequence[Any]) -> SymInt:
    """The symbol for the largest of a list's sizes, if there is one. A formula is slow to carry."""
    symbolic = [size.node for size in sizes if isinstance(size, SymInt)]
    for members, largest in getattr(symbolic[0].shape_env, "maxima", ()):
        if len(symbolic) == len(sizes) and {x.expr for x in symbolic} == _exprs(members):
            return largest
    return functools.reduce(torch.sym_max, sizes)


def _smallest(sizes: Sequence[Any]) -> SymInt:
    return functools.reduce(torch.sym_min, sizes)


def _exprs(symbols: Sequence[SymInt]) -> set[Any]:
    return {symbol.node.expr for symbol in symbols}


def guard_squeezed_sizes(op: Any, args: Any) -> None:
    """Make a graph depend on whether a size that is squeezed is 1. torch would assume it is not."""
    if op.overloadpacket in (aten.squeeze, aten.squeeze_) and len(args) > 1 and args[0].ndim:
        for dim in args[1] if isinstance(args[1], list | tuple) else [args[1]]:
            if args[0].shape[dim] == 1:
                expect_true(args[0].shape[dim] == 1)


def oblivious_version(function: Any, args: Any) -> Callable[..., Any]:
    """What to call for a torch function. `x[index] = value` asks if the value's first size is 1."""
    if function is not Tensor.__setitem__ or not shapes_config.backed_size_oblivious:
        return function
    target, index, value = args
    items = index if isinstance(index, tuple) else (index,)
    is_plain = all(type(x) in (int, slice) or _is_index_tensor(x) for x in items)
    if not (is_plain and isinstance(value, Tensor) and value.device == target.device):
        return function
    return _assign if value.ndim and isinstance(value.shape[0], SymInt) else function


def _is_index_tensor(item: Any) -> bool:
    return isinstance(item, Tensor) and item.ndim > 0 and item.dtype == torch.int64


def _assign(target: Tensor, index: Any, value: Tensor) -> None:
    items = index if isinstance(index, tuple) else (index,)
    view = target[tuple(slice(None) if isinstance(x, Tensor) else x for x in items)]
    indices = [x if isinstance(x, Tensor) else None for x in items if type(x) is not int]
    if any(x is not None for x in indices):
        aten.index_put_.default(view, indices, value)
    else:
        view.copy_(value)
