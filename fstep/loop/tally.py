"""The running total of one metric, kept on its device."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fstep.core.numerics import cast, finest_float

Number = Tensor | float
Entry = tuple[Number, Number, Number]  # value, weight, skipped

# A torch op costs as much as all else that a meter does in a step, so entries wait in a list and
# this many are folded at once.
BATCH = 64


class Tally:
    """`kind` is "sum", "min", "max", "mean" (of totals) or "scalar" (a mean of means).

    Only a full batch is ever folded into the total. So its bits depend on the entries alone, and
    not on when it was read, saved or restored.
    """

    def __init__(
        self, kind: str, folded: Sequence[Number] = (), waiting: Sequence[Sequence[Number]] = ()
    ) -> None:
        self.kind = kind
        self._folded = tuple(folded)
        self._waiting: list[Any] = list(waiting)

    def add(self, entry: Entry) -> None:
        self._waiting.append(entry)
        if len(self._waiting) >= BATCH:
            self._folded, self._waiting = self._fold(), []

    def read(self) -> tuple[float, float]:
        """The total and its weight. This waits for the device."""
        total, weight = self._fold() if self._waiting else self._folded
        return _plain(total), _plain(weight)

    def state_dict(self) -> dict[str, Any]:
        columns = [_stack(column).tolist() for column in zip(*self._waiting, strict=True)]
        return {
            "folded": [_plain(number) for number in self._folded],
            "waiting": [list(entry) for entry in zip(*columns, strict=True)],
        }

    def _fold(self) -> tuple[Tensor, Tensor]:
        values, weights, skipped = _together(map(_stack, zip(*self._waiting, strict=True)))
        weights = torch.where(skipped != 0, 0, weights)
        if self.kind == "scalar":
            values = values * weights
        if self.kind in ("min", "max"):
            values = cast(values, finest_float(values.device))
        reduce, neutral = _REDUCTIONS[self.kind]
        # Selection, unlike a product with 0, lets no NaN through.
        total, weight = reduce(torch.where(weights == 0, neutral, values)), weights.sum()
        if not self._folded:
            return total, weight
        return reduce(_stack([self._folded[0], total])), _stack([self._folded[1], weight]).sum()


_REDUCTIONS: dict[str, tuple[Any, float]] = {
    "sum": (torch.sum, 0),
    "mean": (torch.sum, 0),
    "scalar": (torch.sum, 0),
    "min": (torch.min, math.inf),
    "max": (torch.max, -math.inf),
}


def _stack(numbers: Sequence[Number]) -> Tensor:
    """A vector of integers, or of the finest floats there are, on the device if any number is."""
    kinds = {(n.device, n.dtype) if isinstance(n, Tensor) else None for n in numbers}
    if kinds == {None}:
        return _exact(torch.from_numpy(np.array(numbers)))
    if len(kinds) == 1:
        return _exact(torch.stack(numbers))  # type: ignore[arg-type]
    return torch.cat(_together(_stack([number]) for number in numbers))


def _together(tensors: Any) -> list[Tensor]:
    """The tensors on one device. Only those on the CPU move, so nothing waits."""
    tensors = list(tensors)
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    if device is None:
        return tensors
    return [_exact(tensor, device).to(device, non_blocking=True) for tensor in tensors]


def _exact(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    is_float = tensor.is_floating_point()
    return cast(tensor, finest_float(device or tensor.device) if is_float else torch.int64)


def _plain(number: Number) -> float:
    return number.item() if isinstance(number, Tensor) else number
