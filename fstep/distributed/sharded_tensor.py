"""A sharded tensor as transforms see it: full-shaped, and good for any of torch's operations.

Elementwise operations run on this rank's rows. A reduction waits until its value is needed, and
all that are waiting then share one collective. Any other operation gets the whole tensor. Under
tensor parallelism, the part that a rank holds may be a sharded tensor itself.

`DTensor` would do a collective for each leaf's norm, has no rule for some operations, and on a CPU
draws the same random numbers for every shard.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fstep.core import nest
from fstep.core.contexts import set_variable
from fstep.core.internals import hollow_tensor, mutates, named_arguments
from fstep.core.tree import leaves
from fstep.distributed.buckets import stacks
from fstep.distributed.collectives import current_token
from fstep.distributed.sharding import DimSharding, Sharding

aten = torch.ops.aten

_BY_ROW = {
    *(aten._to_copy.default, aten.clone.default, aten.copy_.default),
    *(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default),
}
_READ_NO_VALUES = {
    *(aten.empty_like, aten.rand_like, aten.randn_like, aten.randint_like),
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full),
}
# Each reduction, and the one that combines the ranks' results along dimension 0.
_REDUCTIONS: dict[Any, Any] = {
    **dict.fromkeys([aten.sum.default, aten.sum.dim_IntList], aten.sum),
    **dict.fromkeys([aten.mean.default, aten.mean.dim], aten.mean),
    **dict.fromkeys([aten.max.default, aten.amax.default], aten.amax),
    **dict.fromkeys([aten.min.default, aten.amin.default], aten.amin),
    aten.any.default: aten.any,
    aten.all.default: aten.all,
    aten.linalg_vector_norm.default: aten.linalg_vector_norm,
}


@dataclass(eq=False)
class _Reduction:
    """A deferred reduction: this rank's `partial` result, and later all ranks' `value`."""

    partial: Tensor
    sharding: Sharding
    length: int
    combine: tuple[Any, float]
    value: Tensor | None = None


@dataclass(eq=False)
class _Content:
    """The data that aliases of a sharded tensor share. Once there is a `whole`, it alone counts."""

    sharding: Sharding | None = None
    part: Tensor | None = None
    whole: Tensor | None = None
    awaited: _Reduction | None = None
    reductions: dict[str, _Reduction] = field(default_factory=dict)


class ShardedTensor(Tensor):
    """A tensor with the whole leaf's shape, of which this rank holds only its rows."""

    content: _Content

    __torch_function__ = torch.nn.Parameter.__torch_function__

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0]
        if op in (aten.detach.default, aten.alias.default):
            return _wrap(first.shape, first, first.content)
        if op.overloadpacket in _READ_NO_VALUES:
            blank = torch.empty(first.shape, dtype=first.dtype, device=first.device)
            return op(blank, *args[1:], **kwargs)
        result = None
        if op in _REDUCTIONS:
            result = _reduced(op, args, kwargs)
        elif op in _BY_ROW or (
            torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
        ):
            result = _by_row(op, args, kwargs)
        if result is not None:
            return result
        whole_args, whole_kwargs = full_tensors((args, kwargs))
        result = op(*whole_args, **whole_kwargs)
        return first if mutates(op) and result is whole_args[0] else result

    def map_rows(self, function: Callable[..., Any], *others: Tensor) -> Any:
        """`function(self, *others)`, for one that treats each row by itself and keeps the rows."""
        tensors: list[Any] = [self, *others]
        sharding: Any = self.content.sharding
        are_alike = all(_is_sharded(x) and x.content.sharding == sharding for x in tensors)
        if not are_alike or sharding.dim:
            return function(*full_tensors(tensors))
        first, *rest = (x.content.part for x in tensors)
        if type(first) is ShardedTensor:
            parts = first.map_rows(function, *rest)
        else:
            parts = function(first, *full_tensors(rest))
        return nest.map_tensors(lambda part: from_part(sharding, part, self.shape[0]), parts)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return f"ShardedTensor({self.dtype}, shape={list(self.shape)})"


_waiting: ContextVar[list[_Reduction]] = ContextVar("waiting")


def deferred_reductions() -> AbstractContextManager[None]:
    """The context in which `ShardedTensor`s may be used. Every rank must do the same with them."""
    return set_variable(_waiting, [])


def from_part(sharding: Sharding, part: Tensor, length: int) -> Tensor:
    shape = [length if dim == sharding.dim else size for dim, size in enumerate(part.shape)]
    return _wrap(shape, part, _Content(sharding, part))


def from_whole(sharding: Sharding, whole: Tensor) -> Tensor:
    return _wrap(whole.shape, whole, _Content(sharding, whole=whole))


def local_rows(sharding: Sharding, tensor: Tensor) -> Tensor:
    """This rank's rows of any tensor, holding on to no other rows."""
    if _is_sharded(tensor) and tensor.content.sharding == sharding:  # type: ignore[attr-defined]
        return tensor.content.part  # type: ignore[attr-defined]
    return sharding.take(full_tensors(tensor)).clone()


def full_tensors(tree: Any) -> Any:
    """The tree with a plain tensor for each `ShardedTensor`, at one collective a sharding."""
    sharded_tensors = {id(x.content): x for x in _tensors(tree) if type(x) is ShardedTensor}
    lacking: dict[Sharding, list[ShardedTensor]] = {}
    for sharded in sharded_tensors.values():
        content = sharded.content
        if content.whole is None and content.awaited is not None:
            if content.awaited.value is None:
                _finish_reductions()
            content.whole = content.awaited.value.clone()  # type: ignore[union-attr]
        elif content.whole is None and content.sharding is not None:
            lacking.setdefault(content.sharding, []).append(sharded)
    for sharding, members in lacking.items():
        parts = full_tensors([sharded.content.part for sharded in members])
        lengths = [sharded.shape[sharding.dim] for sharded in members]
        wholes = sharding.gather(current_token(parts[0]), parts, lengths)
        for sharded, whole in zip(members, wholes, strict=True):
            sharded.content.whole = whole.clone(memory_format=torch.contiguous_format)
            sharded.content.part = None
    if not sharded_tensors:
        return tree
    return nest.map_tensors(lambda x: x.content.whole if type(x) is ShardedTensor else x, tree)


def _by_row(op: Any, args: Any, kwargs: Any) -> Tensor | None:
    tensors = _tensors((args, kwargs))
    sharded = [x for x in tensors if type(x) is ShardedTensor and x.content.sharding is not None]
    if not sharded or (mutates(op) and (kwargs.keys() & {"out"} or not _is_sharded(args[0]))):
        return None
    sharding: Any = sharded[0].content.sharding
    # Counted from the end, as broadcasting does.
    dim, ndim = sharding.dim - sharded[0].ndim, max(x.ndim for x in tensors)
    length = sharded[0].shape[dim]
    sizes = [x.shape[dim] if x.ndim >= -dim else None for x in tensors]
    if sharded[0].ndim < ndim or any(size not in (None, 1, length) for size in sizes):
        return None
    for x, size in zip(tensors, sizes, strict=True):
        if _is_sharded(x) and (x.ndim, size, x.content.sharding) != (ndim, length, sharding):
            return None

    def local(x: Any) -> Tensor:
        if _is_sharded(x):
            return x.content.part
        whole = full_tensors(x)
        if x.ndim < -dim or x.shape[dim] != length:
            return whole
        return sharding.take(whole if x.ndim == ndim else whole[(None,) * (ndim - x.ndim)])

    local_args, local_kwargs = nest.map_tensors(local, (args, kwargs))
    result = op(*local_args, **local_kwargs)
    if mutates(op):
        args[0].content.reductions.clear()
        return args[0]
    return from_part(sharding, result, length) if isinstance(result, Tensor) else None


def _reduced(op: Any, args: Any, kwargs: Any) -> Tensor | None:
    x, named = args[0], named_arguments(op, args, kwargs)
    order = named.get("ord", 2)
    # In half precision, a partial sum would lose what a whole one keeps.
    if not _is_sharded(x) or x.dtype in (torch.float16, torch.bfloat16) or order == 0:
        return None
    content, part, split = x.content, x.content.part, x.content.sharding.dim
    dims, length = {dim % x.ndim for dim in named.get("dim") or range(x.ndim)}, x.shape[split]
    if split not in dims:
        moved = 0 if named.get("keepdim") else sum(dim < split for dim in dims)
        sharding = replace(content.sharding, dim=split - moved) if moved else content.sharding
        return from_part(sharding, op(part, *args[1:], **kwargs), length)

    key = repr((op, args[1:], kwargs))  # A guard and a clip take the same norms.
    if key not in content.reductions:
        # A rank without rows is no source, so only the form of its result matters.
        rows = part if part.shape[split] else part.new_zeros([size or 1 for size in part.shape])
        partial, combine = op(rows, *args[1:], **kwargs), _REDUCTIONS[op]
        if combine is aten.mean:
            partial, combine = partial * (part.shape[split] / length), aten.sum
        reduction = _Reduction(partial, content.sharding, length, (combine, order))
        content.reductions[key] = reduction
        _waiting.get().append(reduction)
    reduction = content.reductions[key]
    return _wrap(reduction.partial.shape, reduction.partial, _Content(awaited=reduction))


def _finish_reductions() -> None:
    waiting = _waiting.get()
    by_group: dict[Any, dict[Any, list[_Reduction]]] = {}
    # A tensor dimension combines what the data dimensions have combined.
    for reduction in sorted(waiting, key=lambda each: isinstance(each.sharding, DimSharding)):
        sources = reduction.sharding.sources(reduction.length)
        kind = (sources, reduction.combine, reduction.partial.shape, reduction.partial.dtype)
        by_group.setdefault(reduction.sharding.group, {}).setdefault(kind, []).append(reduction)
    waiting.clear()
    for group, kinds in by_group.items():
        partials = [torch.stack([each.partial for each in alike]) for alike in kinds.values()]
        gathered = stacks(current_token(partials[0]), partials, group)
        for ((sources, (op, order), *_), alike), rows in zip(kinds.items(), gathered, strict=True):
            values = _along_ranks(op, order)(rows[sources.start : sources.stop])
            for reduction, value in zip(alike, values.unbind(), strict=True):
                reduction.value = value


def _along_ranks(op: Any, order: float) -> Callable[[Tensor], Tensor]:
    if op is aten.linalg_vector_norm:
        return lambda rows: op(rows, order, [0])
    return lambda rows: op(rows, 0 if op in (aten.any, aten.all) else [0])


def _is_sharded(x: Any) -> bool:
    """Whether this rank has only its own rows of it."""
    return type(x) is ShardedTensor and x.content.part is not None


def _tensors(nested: Any) -> list[Any]:
    return [leaf for leaf in leaves(nested) if isinstance(leaf, Tensor)]


def _wrap(shape: Sequence[int], like: Tensor, content: _Content) -> Tensor:
    sharded = hollow_tensor(ShardedTensor, shape, like)
    sharded.content = content
    return sharded
