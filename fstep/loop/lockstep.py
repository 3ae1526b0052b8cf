"""Making equally many calls on all ranks, whose loaders may differ in length."""

from collections.abc import Iterator
from typing import Any

import torch

from fstep.distributed.world import World
from fstep.loop.data.devices import to_device

_OCCASION = "a batch of `evaluate`"


class Lockstep:
    """The agreement of ranks, before each call, on whether any of them still has a batch."""

    def __init__(self, ranks: World, device: torch.device) -> None:
        self._ranks, self._device = ranks, device
        self._last: list[Any] = []
        self._is_over = False

    def announce(self, batch: Any, *, stops: bool) -> bool:
        """Say that this rank has a batch. Returns whether to go on: no rank `stops`."""
        self._last = [batch]
        return self._agree(has_batch=True, stops=stops)

    def spare_batches(self) -> Iterator[Any]:
        """A batch for each call that other ranks still make. Its result is to be dropped."""
        while not self._is_over and self._agree(has_batch=False, stops=False):
            yield self._last[0]

    def _agree(self, *, has_batch: bool, stops: bool) -> bool:
        heard = self._ranks.exchange((has_batch, stops, bool(self._last)), _OCCASION)
        have_batch, stop, have_any = zip(*heard, strict=True)
        self._is_over = any(stop) or not any(have_batch)
        if not (self._is_over or all(have_any)):
            lender = have_batch.index(True)
            lent = to_device(self._last, "cpu") if self._ranks.rank == lender else None
            borrowed = self._ranks.exchange(lent, _OCCASION)[lender]
            self._last = self._last or to_device(borrowed, self._device)
        return not self._is_over
