"""One loader, epoch after epoch, and how each kind gets back to a position."""

import contextlib
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from fstep.core import TrainState, describe
from fstep.distributed.world import World
from fstep.loop.data.devices import to_device
from fstep.loop.data.generators import seeded_generators
from fstep.loop.data.prefetch import Prefetch, is_stateful, prefetch
from fstep.loop.data.step_loader import StepLoader, StepSampler
from fstep.loop.members import seed_of, step_of

_END = object()
_NOT_LOADERS = Tensor, np.ndarray, Mapping, str, StepSampler


class Stream:
    """One loader's batches, epoch after epoch. Its methods are those of `Feed`."""

    def __init__(self, loader: Any, state: TrainState, epochs: int | None, ranks: World) -> None:
        if not is_loader(loader):
            raise TypeError(
                f"The loader must be an iterable of batches, but is {describe(loader)}. A dataset "
                "goes into a fstep.StepLoader. To train on one batch, put it in a list."
            )
        check_empty_shares(loader)
        self._source = source = source_of(loader)
        self._sampler = sampler_of(loader)
        self._saves_itself = self._sampler is None and is_stateful(source)
        self._generators = _generators_of([source] if self._saves_itself else _parts_of(source))
        self._device = device = state.applied.device
        is_far = device.type == "cuda" and not isinstance(loader, Prefetch)
        self._loader: Any = prefetch(loader, device) if is_far else loader
        self._epochs = epochs
        self._length = self._sampler.steps_per_epoch if self._sampler else _length_of(source)
        self._seed, self._ranks = seed_of(state), ranks
        self._place_at(step_of(state))
        self._asks_others = False
        self._has_run_dry = self._has_workers = False
        self._saved: dict[str, Any] = {}  # What the loader has yet to be given.
        self._stream: Generator[Any, None, None] | None = None

    def end_with_others(self, step: int) -> None:
        """Make every rank's stream end at the same batch. Collective."""
        is_sure = self._sampler is not None or _has_fixed_length(self._source)
        local = self._length, is_sure, isinstance(self._source, Iterator)
        order = self._sampler and (self._sampler.steps_per_epoch, self._sampler.stop)
        orders, sizes = zip(*self._ranks.exchange((order, local), "a Feed's start"), strict=True)
        if len(set(orders)) > 1:
            raise ValueError(
                "The ranks' loaders would end at different steps. Their (steps_per_epoch, stop) "
                f"are {list(orders)}. Give every rank the same StepLoader, which takes its share."
            )
        lengths, are_sure, are_spent_once = zip(*sizes, strict=True)
        # A stream with no end can begin its next epoch by itself.
        can_end = self._epochs is not None or any(are_spent_once)
        if can_end and not (all(are_sure) and len(set(lengths)) == 1):
            self._asks_others, self._length = True, None if None in lengths else min(lengths)
            self._place_at(step)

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

    def __next__(self) -> Any:
        if self._stream is None:
            self._stream = self._by_step(self._sampler) if self._sampler else self._by_epoch()
        batch = next(self._stream)
        return batch if isinstance(self._loader, Prefetch) else to_device(batch, self._device)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()

    def state_dict(self) -> dict[str, Any]:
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

    def _place_at(self, step: int) -> None:
        self._epoch, self._index = divmod(step, self._length) if self._length else (0, 0)

    def _kind(self) -> str:
        if sampler := self._sampler:
            order = f"shuffled by seed {sampler.seed}" if sampler.shuffle else "in order"
            shape = f"{sampler.steps_per_epoch} batches of {sampler.batch_size}"
            return f"{sampler.examples} examples {order} in {shape}"
        where = f" on each of {self._ranks.size} ranks" if self._ranks.size > 1 else ""
        return f"a loader {'with' if self._saves_itself else 'without'} a state_dict{where}"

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
            while (batch := self._if_all_have(self._take(batches, self._index))) is not _END:
                self._index += 1
                yield batch
            self._saved = {}
            if self._index:
                self._epoch, self._index = self._epoch + 1, 0
            elif not was_restored:  # If it was, it has only finished the epoch before.
                self._run_dry()

    def _if_all_have(self, batch: Any) -> Any:
        if not self._asks_others:
            return batch
        have = self._ranks.exchange(batch is not _END, "taking a batch")
        if any(have) and not all(have):
            _warn(
                f"The loader of rank {have.index(False)} ends before that of rank "
                f"{have.index(True)}. An epoch ends with the shortest, so the other ranks' last "
                "batches are left out. fstep.StepLoader leaves out none."
            )
        return batch if all(have) else _END

    def _is_surely_at_the_end(self) -> bool:
        """Then a replay would load the whole epoch, only to learn that it is over."""
        is_plain = type(self._source) is DataLoader and _is_by_index(self._source)
        may_skip = is_plain and not (self._generators or self._asks_others)
        return may_skip and self._index == self._length != 0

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
        rank = [self._ranks.rank] if self._ranks.rank else []
        return seeded_generators(purpose, self._seed, self._epoch, index, *rank)

    def _run_dry(self) -> None:
        if not self._epoch:
            raise ValueError(
                "The loader gave no batch. An iterator or a generator is empty after its first "
                "pass, and drop_last=True drops a dataset smaller than one batch."
            )
        if self._ranks.size > 1 and not self._asks_others:
            raise ValueError(
                f"The loader of rank {self._ranks.rank} gave no batch in epoch {self._epoch}, and "
                "the other ranks would wait for it. Give it one that can be iterated again."
            )
        self._has_run_dry = True
        _warn(
            f"The run ends early: the loader gave no batch in epoch {self._epoch}. An iterator or "
            "a generator lasts for one epoch only."
        )


def is_loader(thing: Any) -> bool:
    return isinstance(thing, Iterable) and not isinstance(thing, _NOT_LOADERS)


def check_empty_shares(loader: Any) -> None:
    """Refuse now, and on all ranks, what would fail on some at the end of an epoch."""
    sampler, collate = sampler_of(loader), getattr(source_of(loader), "collate_fn", None)
    if sampler and sampler.has_empty_shares and collate is default_collate:
        raise ValueError(
            f"An epoch's last batch has fewer examples than the {len(sampler.ranks)} ranks, and "
            "torch's DataLoader cannot make an empty one. Use fstep.StepLoader, or drop_last=True."
        )


def sampler_of(loader: Any) -> StepSampler | None:
    sampler = getattr(source_of(loader), "batch_sampler", None)
    return sampler if isinstance(sampler, StepSampler) else None


def source_of(loader: Any) -> Any:
    return loader.source if isinstance(loader, Prefetch) else loader


def _parts_of(loader: Any) -> list[Any]:
    parts = [getattr(loader, name, None) for name in ("dataset", "sampler", "batch_sampler")]
    return [loader, *parts, getattr(parts[-1], "sampler", None)]


def _generators_of(parts: list[Any]) -> list[torch.Generator]:
    found = [getattr(part, "generator", None) for part in parts]
    return list(dict.fromkeys(each for each in found if isinstance(each, torch.Generator)))


def _is_by_index(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def _has_fixed_length(loader: Any) -> bool:
    if type(loader) is DataLoader and _is_by_index(loader):
        is_torchs = type(loader.sampler).__module__.startswith("torch.utils.data.")
        return is_torchs and type(loader.batch_sampler) in (BatchSampler, type(None))
    return isinstance(loader, Sequence)


def _length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
