"""The donation barrier: the point in a graph before which nothing is written into the state.

Inductor orders operations by their data alone. So the barrier takes the gradients and the index
checks, and gives a True on which every write depends. Whatever fails before it costs nothing.
It is also where a check against eager code gets to see a graph's gradients.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from fstep.compiler.errors import CheckFailed, OtherPath
from fstep.core.internals import write_count
from fstep.core.operations import define


class _Progress(threading.local):
    """Whether the graph that this thread is running has checked its branches and passed its
    barrier, and who is to be shown its gradients there."""

    is_on_path = False
    has_passed = False
    observer: Callable[[Sequence[Tensor]], None] | None = None


progress = _Progress()


@contextmanager
def observed_by(observer: Callable[[Sequence[Tensor]], None]) -> Iterator[None]:
    """A context in which graphs show their gradients to `observer`, which must copy them."""
    progress.observer = observer
    try:
        yield
    finally:
        progress.observer = None


class LastGradients:
    """The gradients of the last backward pass in a trace, and the `count` of those passes."""

    def __init__(self) -> None:
        self.count, self.is_taken = 0, False
        self.names: list[str] = []
        self._noted: dict[str, tuple[Tensor, int]] = {}

    def note(self, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        self.count, self.is_taken = self.count + 1, False
        plain = {name: torch.func.debug_unwrap(grad) for name, grad in gradients.items()}
        self._noted = {name: (grad, write_count(grad)) for name, grad in plain.items()}
        return gradients

    def take(self) -> dict[str, Tensor]:
        """Hand them to the barrier of the loop that they are computed in."""
        kept = self.before(())
        self._noted, self.is_taken = {}, True
        return dict(zip(self.names, kept, strict=True))

    def before(self, others: Sequence[Tensor]) -> list[Tensor]:
        """Those that nothing has written into since, which `names` then lists, and the others."""
        if self.is_taken:
            return []
        kept = {k: grad for k, (grad, count) in self._noted.items() if write_count(grad) == count}
        self.names, taken = list(kept), set(map(id, kept.values()))
        return [*kept.values(), *(grad for grad in others if id(grad) not in taken)]


def mark(gradients: Sequence[Tensor], checks: Sequence[Tensor]) -> None:
    """Record in the running trace what the barrier waits for."""
    in_range = functools.reduce(torch.logical_and, checks) if checks else None
    barrier(list(gradients), in_range, torch.device("cpu"))


def pass_barrier(gradients: Sequence[Tensor], in_range: Tensor | None) -> None:
    if in_range is not None and not in_range.item():
        raise CheckFailed
    if progress.observer is not None and gradients:
        progress.observer(gradients)
    progress.has_passed = True


def _open(gradients: list[Tensor], in_range: Tensor | None, device: torch.device) -> Tensor:
    pass_barrier(gradients, in_range)
    return torch.ones((), dtype=torch.bool, device=device)


def _keep_to_path(first_wrong: Tensor) -> Tensor:
    if (position := int(first_wrong)) >= 0:
        raise OtherPath(position)
    progress.is_on_path = True
    return torch.ones((), dtype=torch.bool, device="cpu")


# It comes long before the barrier, so that a call which goes another way loses no backward pass.
keep_to_path = define(
    "keep_to_path(Tensor first_wrong) -> Tensor",
    _keep_to_path,
    lambda first_wrong: first_wrong.new_empty((), dtype=torch.bool),
)
barrier = define(
    "barrier(Tensor[] gradients, Tensor? in_range, Device device) -> Tensor",
    _open,
    lambda gradients, in_range, device: torch.empty((), dtype=torch.bool, device=device),
)
