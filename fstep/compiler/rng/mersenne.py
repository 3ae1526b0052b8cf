"""Dropout masks from torch's CPU generator, as one operation that the replay has a kernel for.

That generator is a Mersenne Twister, which cannot jump to an entry's position. A counter-based
one would give other masks than eager code does. So the mask is drawn in one native loop, and the
arithmetic on it fuses with its neighbours.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from fstep.compiler.ops import argument
from fstep.core.operations import define

aten = torch.ops.aten

_STATE_BYTES = 5056  # As `cpu/kernels/draws.h` reads them.


def traced(op: Any, args: Any, kwargs: Any, state: Tensor) -> tuple[Tensor, Any] | None:
    """Record a call, and return the next state and the result. `None` if it draws no such mask."""
    if op not in (aten.native_dropout.default, aten.bernoulli_.float) or not is_as_expected():
        return None
    x, p = args[0], argument(op, args, kwargs, "p")
    if argument(op, args, kwargs, "generator") is not None or not isinstance(p, int | float):
        return None
    if not (0 < p < 1 and x.is_contiguous()) or argument(op, args, kwargs, "train") is False:
        return None
    if op is aten.bernoulli_.float:
        state, mask = bernoulli(state, list(x.shape), p)
        return state, x.copy_(mask)
    state, mask = bernoulli(state, list(x.shape), 1 - p)
    return state, (x * mask * (1 / (1 - p)), mask)


@functools.cache
def is_as_expected() -> bool:
    """Whether an entry is 1 if 53 bits of two words, as a fraction, are below the probability.

    Some builds of torch leave this draw to MKL, which has a generator of its own.
    """
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        state = torch.Generator().manual_seed(1).get_state()
        mask = _real(state, [64], 0.5)[1].numpy()
    words = np.random.RandomState(1).randint(2**32, size=128, dtype=np.uint32)
    return len(state) == _STATE_BYTES and np.array_equal(mask, words[::2] % 2**21 < 2**20)


def _real(state: Tensor, size: list[int], p: float) -> tuple[Tensor, Tensor]:
    generator = torch.Generator()
    generator.set_state(state)
    mask = torch.empty(size, dtype=torch.bool, device="cpu").bernoulli_(p, generator=generator)
    return generator.get_state(), mask


bernoulli = define(
    "bernoulli(Tensor state, SymInt[] size, float p) -> (Tensor, Tensor)",
    _real,
    lambda state, size, p: (torch.empty_like(state), state.new_empty(size, dtype=torch.bool)),
)
