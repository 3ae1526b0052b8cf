"""The point in a graph before which nothing is written into a donated state.

Inductor orders operations by their data alone. So the gate takes the gradients and the index
checks, and gives a True on which every write depends. Whatever fails before it costs nothing.
"""

import functools
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from fstep.compiler.errors import OutOfRange
from fstep.core.operations import define


class _Progress(threading.local):
    has_opened = False


progress = _Progress()


def mark(gradients: Sequence[Tensor], checks: Sequence[Tensor]) -> None:
    """Record in the running trace what the gate waits for."""
    in_range = functools.reduce(torch.logical_and, checks) if checks else None
    gate(list(gradients), in_range, torch.device("cpu"))


def open_gate(in_range: Tensor | None) -> None:
    if in_range is not None and not in_range.item():
        raise OutOfRange
    progress.has_opened = True


def _open(gradients: list[Tensor], in_range: Tensor | None, device: torch.device) -> Tensor:
    open_gate(in_range)
    return torch.ones((), dtype=torch.bool, device=device)


gate = define(
    "gate(Tensor[] gradients, Tensor? in_range, Device device) -> Tensor",
    _open,
    lambda gradients, in_range, device: torch.empty((), dtype=torch.bool, device=device),
)
