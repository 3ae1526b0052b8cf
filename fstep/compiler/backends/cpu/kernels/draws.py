"""The masks of `draws/mersenne.py`, with no call into Python."""

import math
from collections.abc import Sequence

import torch

from fstep.compiler.backends.cpu.kernels.common import CallSite, provide, result_at
from fstep.compiler.backends.cpu.steps import Invoke, Kernel, Launch, Step


def bernoulli(call: Invoke, place: CallSite) -> Sequence[Step] | None:
    before, size, p = call.args
    after, mask = result_at(call, 0, before.shape), result_at(call, 1, size)
    before.root.dtype = torch.uint8
    provide(after, torch.uint8)
    provide(mask, torch.bool)
    return [Launch(Kernel("bernoulli"), [mask.size, math.ceil(p * 2**53), before, after, mask])]
