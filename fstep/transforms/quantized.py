"""A tensor in 8 bits an entry, with a scale for each block of a row."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fstep.core import Flow
from fstep.core.history import keeps_history
from fstep.core.internals import is_differentiated
from fstep.core.tracing import current_tracer

Rule = Callable[..., Sequence[Tensor]]

_BLOCK, _SHORTEST_BLOCK, _FEWEST_ENTRIES = 256, 16, 4096
_LEVELS = 127


class Quantized(NamedTuple):
    """The tensor `scales * sign(codes) * (codes / 127)**4`.

    The fourth power spans the eight orders of magnitude that squared gradients may.

    Attributes:
        codes: int8, in the tensor's shape.
        scales: The largest magnitude in each block, as (rows, blocks of a row).
    """

    codes: Tensor
    scales: Tensor


def is_worth_quantizing(x: Tensor) -> bool:
    """Vectors, small tensors and short rows would save next to nothing."""
    is_large = x.ndim > 1 and x.numel() >= max(_FEWEST_ENTRIES, _SHORTEST_BLOCK * x.shape[0])
    return is_large and x.is_floating_point()


def dither(flow: Flow) -> Tensor:
    """What this update adds before it rounds down: multiples of the golden ratio, modulo 1.

    Rounding to the nearest code would drop every change of a slow average. These numbers fill the
    interval evenly, so rounding is right on average, and no generator is involved.
    """
    return ((flow.state.applied * 40503 + 32768) % 65536).float() / 65536


def quantize(x: Tensor, offset: Tensor | float = 0.5) -> Quantized:
    def of_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
        length = math.prod(rows.shape[1:])
        size = _block_size(length)
        blocks = rows.reshape(rows.shape[0], length // size, size)
        scales = blocks.abs().amax(-1, keepdim=True)
        return _encoded(blocks, scales, offset).reshape(rows.shape), scales.squeeze(-1)

    return Quantized(*_by_rows(of_rows, x))


def dequantize(x: Quantized) -> Tensor:
    def of_rows(codes: Tensor, scales: Tensor) -> Tensor:
        size = math.prod(codes.shape[1:]) // scales.shape[1]
        return _decoded(codes.reshape(*scales.shape, size), scales[..., None]).reshape(codes.shape)

    return _by_rows(of_rows, *x)


def in_8_bits(rule: Rule, row: Sequence[Any], offset: Tensor, is_elementwise: bool) -> list[Any]:
    """`rule(*row)`, which gives new values for the first of `row`. Those that were `Quantized` are
    so again, and the rule sees them in full precision."""
    if is_elementwise and current_tracer() is not None:
        return _in_two_loops(rule, row, offset)
    new = rule(*(dequantize(x) if type(x) is Quantized else x for x in row))
    pairs = zip(row, new, strict=False)
    return [quantize(x, offset) if type(old) is Quantized else x for old, x in pairs]


def _in_two_loops(rule: Rule, row: Sequence[Any], offset: Tensor) -> list[Any]:
    """A graph would store the new moments between finding their scales and rounding them. So the
    rule is applied once for each, and all of it to vectors, which Inductor fuses for certain."""
    places = [i for i, x in enumerate(row) if type(x) is Quantized]
    others = [i for i, x in enumerate(row) if i not in places and x.ndim]

    def of_rows(*parts: Tensor) -> list[Any]:
        codes, scales = parts[: len(places)], parts[len(places) : 2 * len(places)]
        shape, form = codes[0].shape, scales[0].shape
        size = math.prod(shape[1:]) // form[1]
        plain = {i: x.reshape(-1) for i, x in zip(others, parts[2 * len(places) :], strict=True)}

        def spread(scale: Tensor) -> Tensor:
            return scale.reshape(-1, 1).expand(form.numel(), size).reshape(-1)

        def applied(scales: Sequence[Tensor]) -> list[Tensor]:
            given = dict(enumerate(row)) | plain
            for i, code, scale in zip(places, codes, scales, strict=True):
                given[i] = _decoded(code.reshape(-1), spread(scale))
            return list(rule(*given.values()))

        def shaped(vector: Tensor) -> Tensor:
            # After `reshape`, the write into the state would be a loop of another shape.
            return vector.as_strided(shape, [math.prod(shape[n + 1 :]) for n in range(len(shape))])

        first = applied(scales)
        largest = {i: first[i].reshape(*form, size).abs().amax(-1) for i in places}
        # With other operands, the second application is not merged with the first.
        pairs = zip(largest.values(), scales, strict=True)
        return [
            Quantized(shaped(_encoded(x, spread(largest[i]), offset)), largest[i])
            if i in largest
            else shaped(x)
            for i, x in enumerate(applied([new.where(new.isnan(), old) for new, old in pairs]))
        ]

    # A copy of a sharded tensor has only this rank's rows.
    plain = [row[i].clone() if hasattr(row[i], "map_rows") else row[i] for i in others]
    return _by_rows(
        of_rows, *(row[i].codes for i in places), *(row[i].scales for i in places), *plain
    )


def _encoded(x: Tensor, scales: Tensor, offset: Tensor | float) -> Tensor:
    """Only 0 becomes 0, since an optimizer may divide by a moment."""
    if keeps_history() and is_differentiated(x):
        raise RuntimeError(
            "Gradients cannot pass through quantize_state, whose moments are integers. Give the "
            "inner step its optimizer without it."
        )
    share = x.abs() / scales.clamp_min(torch.finfo(scales.dtype).tiny)
    level = (share.sqrt().sqrt() * _LEVELS + offset).floor().clamp(1, _LEVELS)
    return level.copysign(x).where(share > 0, 0).to(torch.int8)


def _decoded(codes: Tensor, scales: Tensor) -> Tensor:
    share = codes.to(scales.dtype) * (1 / _LEVELS)
    return share * share.abs() * share.square() * scales


def _block_size(length: int) -> int:
    """A divisor of a row's length, so that no block spans two rows or needs padding."""
    sizes = range(_BLOCK, _SHORTEST_BLOCK - 1, -1)
    return next((size for size in sizes if length % size == 0), length)


def _by_rows(function: Any, first: Any, *others: Tensor) -> Any:
    """A sharded tensor can do it on this rank's rows."""
    has_parts = hasattr(first, "map_rows")
    return first.map_rows(function, *others) if has_parts else function(first, *others)
