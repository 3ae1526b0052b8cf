"""The gate of `compiler/gate.py`, without a tensor made at every call."""

from collections.abc import Sequence

import torch

from fstep.compiler.cpu.kernels.common import Place, provide
from fstep.compiler.cpu.steps import Invoke, Kernel, Launch, Step


def gate(call: Invoke, place: Place) -> Sequence[Step] | None:
    """It took the gradients only so as to come after them."""
    provide(call.result, torch.bool)
    return [Invoke("open_gate", [call.args[1]]), Launch(Kernel("affirm"), [call.result])]
