"""Attention over short sequences. ATen's kernel is made for long ones: at a few hundred keys, its
time goes into calls of a library for tiny products."""

import math
from collections.abc import Sequence
from typing import Any

from fstep.compiler.backends.cpu.sizes import hint
from fstep.compiler.backends.cpu.steps import Invoke, Step, Value

from .common import CallSite, float_dtype, has_rows, launch, provide, result_at, stack_of

MOST_KEYS = 512
_LEAST_FOR_A_THREAD = 2**18


def forward(call: Invoke, place: CallSite) -> Sequence[Step] | None:
    q, k, v, *options = call.args
    out, log_sums = result_at(call, 0, q.shape), result_at(call, 1, q.shape[:-1])
    operands = [q, k, v, call.kwargs.get("attn_mask"), out, log_sums, *[None] * 4]
    return _launch("attention", call, place, options, operands, [out, log_sums])


def backward(call: Invoke, place: CallSite) -> Sequence[Step] | None:
    out_grad, q, k, v, out, log_sums, *options = call.args
    grads = [result_at(call, position, x.shape) for position, x in enumerate([q, k, v])]
    operands = [q, k, v, call.kwargs.get("attn_mask"), out, log_sums, out_grad, *grads]
    return _launch("attention_backward", call, place, options, operands, grads)


def _launch(
    name: str,
    call: Invoke,
    place: CallSite,
    options: Any,
    operands: list[Any],
    results: list[Value],
) -> Sequence[Step] | None:
    settings = dict(zip(["dropout_p", "is_causal"], options, strict=False)) | call.kwargs
    q, k, v, mask, _, log_sums = operands[:6]
    if (dtype := float_dtype(operands)) is None or settings.get("dropout_p"):
        return None
    batch, heads, queries, size = q.shape
    keys = k.shape[2]
    if not (k.shape == v.shape == (batch, heads, keys, size) and hint(keys) <= MOST_KEYS):
        return None
    if not all(has_rows(x) for x in operands if x is not None and x is not log_sums):
        return None
    threads = place.threads_for(q.size * keys, _LEAST_FOR_A_THREAD)
    if hint(batch * heads) < hint(threads) or (mask is not None and mask.shape[-1] != keys):
        return None
    for result in results:
        provide(result, dtype)
    operands[5] = log_sums.view((*log_sums.shape, 1), (*log_sums.stride, 1))
    scale = 1 / math.sqrt(size) if settings.get("scale") is None else float(settings["scale"])
    sizes = (threads, batch, heads, queries, keys, size, settings.get("is_causal", False))
    return [launch(name, dtype, *sizes, scale, *(word for x in operands for word in stack_of(x)))]
