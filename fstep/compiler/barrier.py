"""The donation barrier: the point in a graph before which nothing is written into the state.

Inductor orders operations by their data alone. So the barrier takes the gradients and the index
checks, and gives a True on which every write depends. Whatever fails before it costs nothing.
"""

import functools
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from fstep.compiler.errors import CheckFailed
from fstep.core.operations import define


class _Progress(threading.local):
    """Whether the graph that this thread is running has passed its barrier."""

    has_passed = False


progress = _Progress()


def mark(gradients: Sequence[Tensor], checks: Sequence[Tensor]) -> None:
    """Record in the running trace what the barrier waits for."""
    in_range = functools.reduce(torch.logical_and, checks) if checks else None
    barrier(list(gradients), in_range, torch.device("cpu"))


def pass_barrier(in_range: Tensor | None) -> None:
    if in_range is not None and not in_range.item():
        raise CheckFailed
    progress.has_passed = True


def _open(gradients: list[Tensor], in_range: Tensor | None, device: torch.device) -> Tensor:
    pass_barrier(in_range)
    return torch.ones((), dtype=torch.bool, device=device)


barrier = define(
    "barrier(Tensor[] gradients, Tensor? in_range, Device device) -> Tensor",
    _open,
    lambda gradients, in_range, device: torch.empty((), dtype=torch.bool, device=device),
)
