"""Calling the two parts of a split graph, the device's as a replay."""

import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fstep.compiler import gate
from fstep.compiler.cuda.runtime import Run, Runtime
from fstep.compiler.cuda.split import Split
from fstep.compiler.ops import Kernels
from fstep.core.messages import FallbackWarning
from fstep.step.randomness import generators_at

MOST_CAPTURES = 8


class Graphed:
    """A capture is tied to addresses. The state's leaves stay where donation keeps them, and all
    else is staged: copied into a buffer of the graph's own, and back if the graph writes it.

    If a leaf moves, as all do on a restore, the graph is captured again. If it keeps moving, as
    a hyper does that the loop sets, it is staged from then on.
    """

    def __init__(self, parts: Split, remote: Kernels, lasting: frozenset[int]) -> None:
        self._parts, self._remote = parts, remote
        self._runtime = Runtime(parts.device)
        self._lasting = set(lasting)
        self._staged: dict[int, Tensor] = {}
        self._addresses: dict[int, int] = {}
        self._moves: Counter[int] = Counter()
        self._replay: Run | None = None
        self._is_warm = False
        self.captures = 0

    def __call__(self, values: list[Any]) -> list[Tensor]:
        parts = self._parts
        values += parts.host.forward(*values)
        self._note_moves(values)
        feeds = [self._fed(position, values[position]) for position in parts.feeds]
        run = self._route(feeds)
        states = [values[position] for position in parts.generators]
        devices = self._runtime.generator_devices
        with generators_at(states, devices) if states else nullcontext():
            gate.progress.has_opened = run is self._replay  # It cannot say how far it came.
            results = run()
        gate.progress.has_opened = True
        values += [result.clone() for result in results]  # The next replay overwrites them.
        for position in parts.written.intersection(self._staged):
            values[position].copy_(self._staged[position])
        news = {old: values[new].clone() for old, new in parts.host_writes.items()}
        for old, new in news.items():
            values[old].copy_(new)
        return [values[position] for position in parts.outputs]

    def _note_moves(self, values: Sequence[Tensor]) -> None:
        moved = [i for i, address in self._addresses.items() if values[i].data_ptr() != address]
        if moved:
            self._moves.update(moved)
            self._lasting -= {position for position in moved if self._moves[position] > 1}
            self._replay, self._addresses = None, {}

    def _fed(self, position: int, value: Tensor) -> Tensor:
        if position in self._lasting and value.device == self._runtime.device:
            if self._replay is None:
                self._addresses[position] = value.data_ptr()
            return value
        if position not in self._staged:
            with torch.inference_mode(False):
                self._staged[position] = torch.empty_like(value, device=self._runtime.device)
        return self._staged[position].copy_(value, non_blocking=True)

    def _route(self, feeds: list[Tensor]) -> Run:
        if not self._is_warm:
            self._is_warm = True
            return lambda: self._runtime.warm_up(self._remote, feeds)
        if self._replay is None and self.captures < MOST_CAPTURES:
            self.captures += 1
            try:
                self._replay = self._runtime.capture(self._remote, list(feeds))
            except RuntimeError as error:
                self.captures = MOST_CAPTURES
                warn_uncaptured(str(error).strip().partition("\n")[0])
            finally:
                gate.progress.has_opened = False  # Capturing has written nothing.
        return self._replay or (lambda: self._remote(feeds))


def warn_uncaptured(reason: str) -> None:
    message = f"This step cannot be one CUDA graph: {reason}. It runs compiled, without one."
    warnings.warn(message, FallbackWarning, stacklevel=1)
