"""A tensor in 8 bits an entry, with a scale for each block of a row."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fstep.core import Flow
from fstep.core.history import keeps_history
from fstep.core.internals import is_differentiated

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


def scales_of(x: Tensor) -> Tensor:
    def of_rows(rows: Tensor) -> Tensor:
        length = math.prod(rows.shape[1:])
        size = _block_size(length)
        return rows.reshape(rows.shape[0], length // size, size).abs().amax(-1)

    return _by_rows(of_rows, x)


def quantize(x: Tensor, offset: Tensor | float = 0.5, scales: Tensor | None = None) -> Quantized:
    """Only 0 becomes 0, since an optimizer may divide by a moment."""
    if keeps_history() and is_differentiated(x):
        raise RuntimeError(
            "Gradients cannot pass through quantize_state, whose moments are integers. Give the "
            "inner step its optimizer without it."
        )

    def of_rows(rows: Tensor, scales: Tensor) -> Tensor:
        blocks = _in_blocks(rows, scales)
        share = blocks.abs() / scales[..., None].clamp_min(torch.finfo(scales.dtype).tiny)
        level = (share.sqrt().sqrt() * _LEVELS + offset).floor().clamp(1, _LEVELS)
        return level.copysign(blocks).where(share > 0, 0).to(torch.int8).reshape(rows.shape)

    scales = scales_of(x) if scales is None else scales
    return Quantized(_by_rows(of_rows, x, scales), scales)


def dequantize(x: Quantized) -> Tensor:
    def of_rows(codes: Tensor, scales: Tensor) -> Tensor:
        share = _in_blocks(codes, scales).to(scales.dtype) * (1 / _LEVELS)
        return (share * share.abs() * share.square() * scales[..., None]).reshape(codes.shape)

    return _by_rows(of_rows, *x)


def blockwise(x: Tensor, scales: Tensor) -> Tensor:
    """`x`, in a form that Inductor computes in the same loop over blocks as it does the codes."""

    def of_rows(rows: Tensor, scales: Tensor) -> Tensor:
        return _in_blocks(rows, scales).where(~(scales[..., None] < 0), 0).reshape(rows.shape)

    return _by_rows(of_rows, x, scales)


def _in_blocks(rows: Tensor, scales: Tensor) -> Tensor:
    return rows.reshape(*scales.shape, math.prod(rows.shape[1:]) // scales.shape[1])


def _block_size(length: int) -> int:
    """A divisor of a row's length, so that no block spans two rows or needs padding."""
    sizes = range(_BLOCK, _SHORTEST_BLOCK - 1, -1)
    return next((size for size in sizes if length % size == 0), length)


def _by_rows(function: Any, first: Any, *others: Tensor) -> Any:
    """A sharded tensor can do it on this rank's rows."""
    has_parts = hasattr(first, "map_rows")
    return first.map_rows(function, *others) if has_parts else function(first, *others)
