"""The kernel for draws from torch's CPU generator."""

import ctypes
import functools
import json
import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fstep.compiler.backends.cpu import build
from fstep.compiler.backends.cpu.steps import Invoke, Kernel, Launch, Step
from fstep.compiler.rng import mersenne
from fstep.compiler.rng.mersenne import STATE_BYTES, Draw
from fstep.core.internals import outside_dispatch_modes

from .common import CallSite, is_contiguous, provide, result_at

_KINDS = "bernoulli", "uniform", "normal", "exponential", "choice", "integers", "permutation"


def sample(call: Invoke, place: CallSite) -> Sequence[Step] | None:
    origin, weights, size, text = call.args
    draws, is_key = mersenne.draws_in(text), len(origin) > 1
    whole = [value for value in (weights, *([] if is_key else origin)) if value is not None]
    if not all(value.has_metadata for value in [*origin, *whole]):
        return None
    if not all(map(is_contiguous, whole)) or not all(_is_torchs(*draw[:2]) for draw in draws):
        return None
    members = origin[0].shape if is_key else origin[0].shape[:-1]
    shape, dtype = mersenne.result_of(draws[-1], size)
    after, values = call.result.parts.get(0), result_at(call, 1, [*members, *shape])
    for value in origin:
        value.root.dtype = value.root.dtype or (torch.int64 if is_key else torch.uint8)
    if weights is not None:
        weights.root.dtype = getattr(torch, draws[-1].dtype)
    if after is not None:
        provide(after, torch.uint8)
    provide(values, dtype)
    words = _words(math.prod(members), origin, weights, size, draws, after, values)
    return [Launch(Kernel("sample"), words)]


def _words(
    members: int, origin: Any, weights: Any, size: Any, draws: list[Draw], after: Any, values: Any
) -> list[Any]:
    """The kernel's arguments, from tensors or from their placeholders."""
    key: list[Any] = [None, 0] * 3
    for place, number in enumerate(origin if len(origin) > 1 else ()):
        strides = number.stride() if isinstance(number, Tensor) else number.stride
        key[2 * place : 2 * place + 2] = number, sum(strides)
    before = origin[0] if len(origin) == 1 else None
    words = [members, *key, before, after, weights, values, size[-1] if size else 1, len(draws)]
    for kind, dtype, first, second, count in [*draws[:-1], (*draws[-1][:4], math.prod(size))]:
        words += [_KINDS.index(kind), dtype == "float64", float(first), float(second), count]
    return words


@functools.cache
def _is_torchs(kind: str, dtype: str) -> bool:
    """Whether the kernel draws what this torch does. Some builds leave a distribution to MKL."""
    path, name = build.builtin_symbol(Kernel("sample"), "float32")
    kernel = ctypes.CDLL(str(path))[name]
    draw = Draw(kind, dtype, *{"integers": (3, 70), "choice": (0, 1)}.get(kind, (0.3, 0.3 + 1.4)))
    draw = draw._replace(first=draw.second) if kind == "exponential" else draw

    def agrees(count: int) -> bool:
        key, draws = list(torch.tensor([5, 7, -4], device="cpu")), [draw._replace(size=3), draw]
        weights = torch.ones(count, dtype=getattr(torch, dtype), device="cpu")
        operands = key, weights if kind == "choice" else None, [count]
        state, expected = mersenne.sample(*operands, json.dumps(draws))
        if len(state) != STATE_BYTES:
            return False
        after, values = torch.zeros_like(state), torch.zeros_like(expected)
        kernel(b"".join(map(_packed, _words(1, *operands, draws, after, values))))
        is_at_same_word = torch.equal(after[:24], state[:24])
        return is_at_same_word and torch.allclose(values.double(), expected.double(), 0, 2e-6)

    with outside_dispatch_modes():
        return agrees(5) and agrees(45)


def _packed(word: Any) -> bytes:
    if isinstance(word, float):
        return struct.pack("d", word)
    return struct.pack("q", word.data_ptr() if isinstance(word, Tensor) else word or 0)
