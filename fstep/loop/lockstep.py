"""Making equally many calls on all ranks, whose loaders may differ in length."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from fstep.distributed.world import RankError, World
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

    def stop(self) -> None:
        """End the evaluation on all ranks, before their next call."""
        self._agree(has_batch=False, stops=True)

    @contextmanager
    def telling_errors(self) -> Iterator[None]:
        """A context for work between two calls, whose failure the other ranks must hear of."""
        try:
            yield
        except Exception as error:
            with suppress(RankError):
                self._agree(has_batch=False, stops=True, error=f"{type(error).__name__}: {error}")
            raise

    def told(self, batches: Iterable[Any]) -> Iterator[Any]:
        """The batches, loaded within `telling_errors`."""
        with self.telling_errors():
            yield from batches

    def _agree(self, *, has_batch: bool, stops: bool, error: str = "") -> bool:
        heard = self._ranks.exchange((has_batch, stops, bool(self._last), error), _OCCASION)
        have_batch, stop, have_any, errors = zip(*heard, strict=True)
        if failure := next(filter(None, errors), None):
            raise RankError(
                f"The evaluation failed on rank {errors.index(failure)}, with {failure}"
            )
        self._is_over = any(stop) or not any(have_batch)
        if not (self._is_over or all(have_any)):
            lender = have_batch.index(True)
            lent = to_device(self._last, "cpu") if self._ranks.rank == lender else None
            borrowed = self._ranks.exchange(lent, _OCCASION)[lender]
            self._last = self._last or to_device(borrowed, self._device)
        return not self._is_over
