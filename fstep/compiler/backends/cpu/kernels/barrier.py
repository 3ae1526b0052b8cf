"""The barrier of `compiler/barrier.py`, without a tensor made at every call."""

from collections.abc import Sequence

import torch

from fstep.compiler.backends.cpu.kernels.common import CallSite, provide
from fstep.compiler.backends.cpu.steps import Invoke, Kernel, Launch, Step


def barrier(call: Invoke, place: CallSite) -> Sequence[Step] | None:
    """It took the gradients only so as to come after them."""
    provide(call.result, torch.bool)
    return [Invoke("pass_barrier", [call.args[1]]), Launch(Kernel("affirm"), [call.result])]
