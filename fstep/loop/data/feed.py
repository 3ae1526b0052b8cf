"""Any loader as one stream of batches, with a position that a checkpoint can hold."""

import contextlib
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from fstep.core.messages import describe
from fstep.core.state import TrainState
from fstep.loop.arguments import optional_number
from fstep.loop.data.by_step import StepLoader, StepSampler
from fstep.loop.data.devices import to_device
from fstep.loop.data.generators import seeded_generators
from fstep.loop.data.prefetch import Prefetch, is_stateful, prefetch

_END = object()
_NOT_LOADERS = Tensor, np.ndarray, Mapping, str, StepSampler


class Feed:
    """A loader's batches, epoch after epoch, on the state's device. It can resume.

    How it gets back to a saved position depends on the loader. One with a `StepSampler` is told
    the step, and one with a `state_dict` is given that. Any other is replayed from the start of
    its epoch, with a warning.

    While the loader runs, the global generators are seeded from `state.rng` and the position, and
    `set_epoch` is called where a sampler or a dataset has it.

    Args:
        state: Its step is the position until `load_state_dict` gives another.
        epochs: End after so many. By default it goes on while the loader has batches.
    """

    def __init__(self, loader: Any, state: TrainState, *, epochs: int | None = None) -> None:
        if not isinstance(loader, Iterable) or isinstance(loader, _NOT_LOADERS):
            raise TypeError(
                f"The loader must be an iterable of batches, but is {describe(loader)}. A dataset "
                "goes into a fstep.StepLoader. To train on one batch, put it in a list."
            )
        self._source = source = _source_of(loader)
        self._sampler = sampler_of(loader)
        self._saves_itself = self._sampler is None and is_stateful(source)
        self._generators = _generators_of([source] if self._saves_itself else _parts_of(source))
        self._device = device = state.applied.device
        is_far = device.type == "cuda" and not isinstance(loader, Prefetch)
        self._loader: Any = prefetch(loader, device) if is_far else loader
        self._epochs = optional_number("epochs", epochs)
        self._length = self._sampler.steps_per_epoch if self._sampler else _length_of(source)
        self._seed = int(state.rng)
        self._epoch, self._index = divmod(int(state.step), self._length) if self._length else (0, 0)
        self._has_run_dry = self._has_workers = False
        self._saved: dict[str, Any] = {}  # What the loader has yet to be given.
        self._stream: Generator[Any, None, None] | None = None

    @property
    def epoch(self) -> float:
        """The epochs so far, with a fraction if the loader has a length."""
        return self._epoch + (min(self._index / self._length, 1.0) if self._length else 0.0)

    @property
    def total(self) -> int | None:
        """The number of batches in the whole run, if it is known."""
        ends = [self._sampler.stop if self._sampler else None]
        ends += [self._epochs * self._length] if self._length and self._epochs is not None else []
        return min((end for end in ends if end is not None), default=None)

    @property
    def is_over(self) -> bool:
        if self._sampler:  # Only its length is sure to be true.
            return self.total is not None and self._batches_so_far(self._sampler) >= self.total
        return self._has_run_dry or (self._epochs is not None and self._epoch >= self._epochs)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self._stream is None:
            self._stream = self._by_step(self._sampler) if self._sampler else self._by_epoch()
        batch = next(self._stream)
        return batch if isinstance(self._loader, Prefetch) else to_device(batch, self._device)

    def close(self) -> None:
        """Let go of the loader's iterator, and with it of its workers."""
        if self._stream is not None:
            self._stream.close()

    def state_dict(self) -> dict[str, Any]:
        """The position just after the last batch that was taken."""
        saved: dict[str, Any] = {"epoch": self._epoch, "index": self._index}
        if self._saves_itself and "loader" not in self._saved:
            saved["loader"] = self._loader.state_dict()
        if self._generators:
            saved["generators"] = self._generator_states()
        return {**saved, **self._saved, "has_run_dry": self._has_run_dry, "kind": self._kind()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.close()
        self._stream, self._has_run_dry = None, saved["has_run_dry"]
        self._epoch, self._index = saved["epoch"], saved["index"]
        self._saved = {key: saved[key] for key in ("loader", "generators") if key in saved}
        if saved["kind"] != self._kind():
            self._saved, self._has_run_dry = {}, False
            _warn(
                f"The run was saved with {saved['kind']} and goes on with {self._kind()}, so "
                "examples of this epoch may be repeated or left out."
            )

    def _kind(self) -> str:
        if own := self._sampler:
            order = f"shuffled by seed {own.seed}" if own.shuffle else "in order"
            shape = f"{own.steps_per_epoch} batches of {own.batch_size}"
            return f"{own.examples} examples {order} in {shape}"
        return f"a loader {'with' if self._saves_itself else 'without'} a state_dict"

    def _batches_so_far(self, sampler: StepSampler) -> int:
        return self._epoch * sampler.steps_per_epoch + self._index

    def _by_step(self, sampler: StepSampler) -> Generator[Any, None, None]:
        given, sampler.start = sampler.start, self._batches_so_far(sampler)
        try:
            batches = self._begin()
            while not self.is_over and (batch := self._take(batches, self._index)) is not _END:
                count = self._batches_so_far(sampler) + 1
                self._epoch, self._index = divmod(count, sampler.steps_per_epoch)
                yield batch
        finally:
            sampler.start = given

    def _by_epoch(self) -> Generator[Any, None, None]:
        if self._is_surely_at_the_end():
            self._epoch, self._index = self._epoch + 1, 0
        while not self.is_over:
            was_restored = "loader" in self._saved
            batches = self._begin_epoch()
            while (batch := self._take(batches, self._index)) is not _END:
                self._index += 1
                yield batch
            self._saved = {}
            if self._index:
                self._epoch, self._index = self._epoch + 1, 0
            elif not was_restored:  # If it was, it has only finished the epoch before.
                self._run_dry()

    def _is_surely_at_the_end(self) -> bool:
        """Then a replay would load the whole epoch, only to learn that it is over."""
        is_plain = type(self._source) is DataLoader and _is_by_index(self._source)
        return is_plain and not self._generators and self._index == self._length != 0

    def _begin_epoch(self) -> Iterator[Any]:
        source = self._source
        for part in _parts_of(source):
            if hasattr(part, "set_epoch"):
                part.set_epoch(self._epoch)
        if self._saves_itself:
            if "loader" in self._saved:
                self._restore_loader()
            return self._begin()
        if _is_by_index(source) and source.persistent_workers and not self._has_workers:
            # Starting them takes a draw, which would give this process's first epoch another order.
            with self._seeded("workers", self._index):
                iter(source)
            self._has_workers = True
        if self._generators:  # A replay needs them as the epoch found them.
            self._set_generators(self._saved.setdefault("generators", self._generator_states()))
        if self._index and not isinstance(source, Sequence):
            _warn(
                f"The loader has no state_dict, so {self._index} batches of epoch {self._epoch} "
                "are loaded again and dropped. That is exact only if its batches depend on nothing "
                "but the epoch and the global generators. fstep.StepLoader needs no replay."
            )
        batches = self._begin()
        for index in range(self._index):
            self._take(batches, index)
        return batches

    def _restore_loader(self) -> None:
        saved, self._saved = self._saved, {}
        self._loader.load_state_dict(saved["loader"])
        if self._generators and "generators" in saved:
            # torchdata leaves it one draw off, which changes the next epoch's order. It loads
            # lazily, so make it do that first.
            self._loader.state_dict()
            self._set_generators(saved["generators"])

    def _generator_states(self) -> list[Tensor]:
        return [generator.get_state() for generator in self._generators]

    def _set_generators(self, states: list[Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=False):
            generator.set_state(state)

    def _begin(self) -> Iterator[Any]:
        # A DataLoader draws the seed of its workers here.
        with self._seeded("begin", self._index if self._sampler else 0):
            return iter(self._loader)

    def _take(self, batches: Iterator[Any], index: int) -> Any:
        with self._seeded("batch", index):
            return next(batches, _END)

    def _seeded(self, purpose: str, index: int) -> contextlib.AbstractContextManager[None]:
        if type(self._source) in (StepLoader, list, tuple):
            return contextlib.nullcontext()
        return seeded_generators(purpose, self._seed, self._epoch, index)

    def _run_dry(self) -> None:
        if not self._epoch:
            raise ValueError(
                "The loader gave no batch. An iterator or a generator is empty after its first "
                "pass, and drop_last=True drops a dataset smaller than one batch."
            )
        self._has_run_dry = True
        _warn(
            f"The run ends early: the loader gave no batch in epoch {self._epoch}. An iterator or "
            "a generator lasts for one epoch only."
        )


def sampler_of(loader: Any) -> StepSampler | None:
    sampler = getattr(_source_of(loader), "batch_sampler", None)
    return sampler if isinstance(sampler, StepSampler) else None


def _source_of(loader: Any) -> Any:
    return loader.source if isinstance(loader, Prefetch) else loader


def _parts_of(loader: Any) -> list[Any]:
    parts = [getattr(loader, name, None) for name in ("dataset", "sampler", "batch_sampler")]
    return [loader, *parts, getattr(parts[-1], "sampler", None)]


def _generators_of(parts: list[Any]) -> list[torch.Generator]:
    found = [getattr(part, "generator", None) for part in parts]
    return list(dict.fromkeys(each for each in found if isinstance(each, torch.Generator)))


def _is_by_index(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def _length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
