"""What Inductor is taught: those of fstep's operations that it computes inline, and its choices."""

import bisect
from typing import Any

import torch
from torch._inductor import config, virtualized
from torch._inductor.choices import InductorChoices
from torch._inductor.ir import FlexibleLayout, Pointwise
from torch._inductor.lowering import register_lowering

from fstep.compiler.passes.scalars import stored
from fstep.compiler.rng import philox
from fstep.core.ordering import OPTIMIZATION_BARRIER

_LONGEST_UNSPLIT = 1024


class Choices(InductorChoices):
    """Inductor's choices for one graph.

    Attributes:
        barriers: For each optimization barrier, how many of Inductor's operations are before it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.barriers: list[int] = []

    def can_fuse(self, scheduler: Any, first: Any, second: Any, score: int) -> bool:  # type: ignore[override]
        if self.barriers and self._phase_of(first) != self._phase_of(second):
            return False
        return super().can_fuse(scheduler, first, second, score)

    def can_fuse_horizontal(self, scheduler: Any, first: Any, second: Any, score: int) -> bool:  # type: ignore[override]
        """In a graph that keeps its order, only a reduction may be computed ahead of a call, such
        as a product. A large result would be held all the while."""
        if not (config.reorder_for_peak_memory or second.is_reduction()):
            between = scheduler.nodes[first.max_order + 1 : second.min_order]
            if any(node.is_extern() for node in between):
                return False
        return super().can_fuse_horizontal(scheduler, first, second, score)

    def _phase_of(self, node: Any) -> int:
        number = node.get_first_name().rpartition("op")[2]
        return bisect.bisect_right(self.barriers, int(number))

    def reduction_split_factor(self, device: Any, length: int, *args: Any, **kwargs: Any) -> int:  # type: ignore[override]
        """Inductor sums a bias's gradient in two kernels, even over so few rows that one would be
        done before the second is launched."""
        if length <= _LONGEST_UNSPLIT:
            return 1
        return super().reduction_split_factor(device, length, *args, **kwargs)


@register_lowering(OPTIMIZATION_BARRIER, type_promotion_kind=None)
def _note_barrier() -> None:
    choices: Any = virtualized.V.choices
    choices.barriers.append(len(virtualized.V.graph.operations))


@register_lowering(stored, type_promotion_kind=None)
def _store(value: Any) -> Any:
    value.realize()
    return value


@register_lowering(philox.draw, type_promotion_kind=None)
def _draw(
    seed: Any, offset: Any, size: list[int], skip: int, threads: int, run: int, is_normal: bool
) -> Any:
    loaders = seed.make_loader(), offset.make_loader()
    strides = FlexibleLayout.contiguous_strides(size)

    def entry(index: Any) -> Any:
        flat = sum(i * stride for i, stride in zip(index, strides, strict=True))
        ops = virtualized.ops
        position = _Value(ops.to_dtype(ops.index_expr(flat, torch.int32), torch.int64))
        key, start = (_Value(load([])) for load in loaders)
        return philox.values(
            position, key, start, skip, threads, run=run, is_normal=is_normal
        ).value

    return Pointwise.create(
        device=seed.get_device(), dtype=torch.float32, inner_fn=entry, ranges=list(size)
    )


def _unary(name: str) -> Any:
    return lambda self: _Value(getattr(virtualized.ops, name)(self.value))


def _binary(name: str) -> Any:
    return lambda self, other: _Value(getattr(virtualized.ops, name)(self.value, _plain(other)))


def _plain(value: Any) -> Any:
    if isinstance(value, _Value):
        return value.value
    return virtualized.ops.constant(value, torch.int64 if isinstance(value, int) else torch.float32)


class _Value:
    """An entry in one of Inductor's loops, with the methods of a tensor that Philox needs."""

    def __init__(self, value: Any) -> None:
        self.value = value

    __add__, __mul__, __lt__ = _binary("add"), _binary("mul"), _binary("lt")
    __floordiv__, __mod__ = _binary("truncdiv"), _binary("mod")  # Positions are not negative.
    __and__, __xor__ = _binary("bitwise_and"), _binary("bitwise_xor")
    __rshift__ = _binary("bitwise_right_shift")
    log, sqrt, sin, cos = _unary("log"), _unary("sqrt"), _unary("sin"), _unary("cos")

    def float(self) -> "_Value":
        return _Value(virtualized.ops.to_dtype(self.value, torch.float32))

    def where(self, condition: "_Value", other: "_Value") -> "_Value":
        return _Value(virtualized.ops.where(condition.value, self.value, other.value))
