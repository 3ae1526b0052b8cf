"""Convolutions with many channels. oneDNN rearranges their filters and allocates their results at
every call, which at a small batch takes a good part of the time."""

import math
from collections.abc import Sequence
from typing import Any

from fstep.compiler.backends.cpu.processor import processor
from fstep.compiler.backends.cpu.sizes import hint, maximum, minimum
from fstep.compiler.backends.cpu.steps import Invoke, Step, Value

from .common import CallSite, float_dtype, is_contiguous, launch, provide

FEWEST_CHANNELS = 64  # And twice as many to make up for gathering patches.
PATCHES_AT_ONCE, MOST_PATCHES = 2**20, 2**23  # Entries.
_LEAST_FOR_A_THREAD = 2**19
_OPTIONS = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")


def forward(call: Invoke, place: CallSite) -> Sequence[Step] | None:
    named = dict(zip(("x", "w", "bias", *_OPTIONS), call.args, strict=False)) | call.kwargs
    operands = [named["x"], named["w"], named.get("bias"), call.result, None, None]
    return _launch("convolution", named, operands, [call.result], place)


def backward(call: Invoke, place: CallSite) -> Sequence[Step] | None:
    named = dict(zip(("y", "x", "w", "_", *_OPTIONS), call.args, strict=False)) | call.kwargs
    x_grad, w_grad, bias_grad = map(call.result.parts.get, range(3))
    operands = [named["x"], named["w"], bias_grad, named["y"], x_grad, w_grad]
    return _launch("convolution_backward", named, operands, list(call.result.parts.values()), place)


def _launch(
    name: str, options: dict[str, Any], operands: list[Any], results: list[Value], place: CallSite
) -> Sequence[Step] | None:
    x, w, _, y, *_ = operands
    if (dtype := float_dtype(operands)) is None or not processor().is_amd:
        return None
    if len(x.shape) != 4 or options["transposed"] or options["groups"] != 1:
        return None
    if not all(_is_channels_last(value) for value in operands if value is not None):
        return None
    batch, (filters, channels, *taps) = x.shape[0], w.shape
    strides, padding, dilation = (list(options[key]) * 2 for key in _OPTIONS[:3])
    axes = zip(x.shape[2:], y.shape[2:], taps, strides, padding, dilation, strict=False)
    entries = math.prod([*y.shape[2:], *taps, channels])  # Of one image's patches.
    gathers = {*taps, *strides} != {1} or any(padding)
    if min(channels, filters) < FEWEST_CHANNELS * (1 + gathers) or hint(entries) > MOST_PATCHES:
        return None
    at_once, patches = batch, None
    if gathers:
        # Each part reads all of the filters, so a part should not be much smaller than they are.
        at_once = minimum(batch, maximum(1, max(PATCHES_AT_ONCE, 2 * w.size) // entries))
        patches = Value([at_once * entries], [1], dtype, is_placed=True)
    for result in results:
        provide(result, dtype)
    threads = place.threads_for(at_once * entries * filters, _LEAST_FOR_A_THREAD)
    sizes = [threads, batch, at_once, channels, filters, *(size for axis in axes for size in axis)]
    return [launch(name, dtype, *sizes, patches, *operands)]


def _is_channels_last(value: Value) -> bool:
    order = (0, 2, 3, 1) if len(value.shape) == 4 else range(len(value.shape))
    return is_contiguous(
        value.view([value.shape[i] for i in order], [value.stride[i] for i in order])
    )
