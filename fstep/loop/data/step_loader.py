"""Batches as a function of the seed and the step, so that a run resumes with no replay."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler, TensorDataset, default_collate

from fstep.core.checks import optional_number, whole_number
from fstep.distributed.world import World, initialized_world, world
from fstep.loop.data.empty import empty_batch
from fstep.loop.data.generators import seed_generators, seeded_generators, seeds_for
from fstep.loop.interrupts import is_signalled


class StepSampler(Sampler[list[int]]):
    """The indices of each step's batch: a `batch_sampler` for torch's `DataLoader`.

    It goes through the steps from `start` to `stop`, epoch after epoch, and without `stop` it
    never ends. Each epoch holds every example once, in an order of its own.

    Among several ranks, `batch_size` counts the examples of all, and each gets a stretch of the
    batch that one process would get. So a run can go on with another number of ranks.

    Args:
        dataset: A map-style dataset, or the number of its examples.
        batch_size: The number of examples in a batch, over all ranks.
        seed: The root of each epoch's order.
        shuffle: Whether each epoch has a random order.
        drop_last: Leave out the short batch at the end of each epoch.
        start: The step to begin at, such as `state.step`.
        stop: The step to end before, or `None` for no end.
        ranks: Those that share the batches, such as a task's. By default all do.

    Raises:
        TypeError: The dataset is a stream.
        ValueError: A number is out of range, or `drop_last` leaves no batch.

    >>> sampler = StepSampler(5, batch_size=2, shuffle=False, start=1, stop=5)
    >>> list(sampler), sampler.steps_per_epoch
    ([[2, 3], [4], [0, 1], [2, 3]], 3)
    """

    def __init__(
        self,
        dataset: Sized | int,
        batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        start: int = 0,
        stop: int | None = None,
        ranks: Iterable[int] | None = None,
    ) -> None:
        if isinstance(dataset, IterableDataset | DataLoader | Iterator):
            raise TypeError(
                f"Batches by step need a dataset with len() and indices, not a "
                f"{type(dataset).__name__}. For a stream, use torchdata's StatefulDataLoader."
            )
        size = len(dataset) if isinstance(dataset, Sized) else dataset
        self.examples = whole_number("The size of the dataset", size, 1)
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.seed = whole_number("seed", seed)
        self.shuffle = bool(shuffle)
        self.start, self.stop = whole_number("start", start), optional_number("stop", stop)
        full, rest = divmod(self.examples, self.batch_size)
        self.steps_per_epoch = full + (rest > 0 and not drop_last)
        if not self.steps_per_epoch:
            raise ValueError(
                f"drop_last=True leaves no batch of {batch_size} in {self.examples} examples."
            )
        self._order: tuple[int, Any] = (-1, None)
        self._world, self._ranks = initialized_world(), None if ranks is None else _checked(ranks)
        _ = self.ranks

    @property
    def ranks(self) -> range | tuple[int, ...]:
        """Those that share the batches. A process that is alone takes them whole."""
        size = self._here.size
        if self._ranks is None or size == 1:
            return range(size)
        if self._ranks[-1] >= size:
            raise ValueError(f"ranks names rank {self._ranks[-1]}, but there are only {size}.")
        return self._ranks

    @property
    def is_for_this_rank(self) -> bool:
        return self._here.rank in self.ranks

    @property
    def is_shared(self) -> bool:
        """Whether other ranks get some of the examples."""
        return len(self.ranks) > 1 or not self.is_for_this_rank

    @property
    def has_empty_shares(self) -> bool:
        smallest = len(self._rows(self.steps_per_epoch - 1))
        return smallest < len(self.ranks)

    def share(self, step: int) -> range:
        """Find this rank's share of a batch.

        Args:
            step: The batch's step.

        Returns:
            The rows of the whole batch that this rank gets.
        """
        if not self.is_for_this_rank:
            return range(0)
        ranks = self.ranks
        position = ranks.index(self._here.rank)
        each, rest = divmod(len(self._rows(step)), len(ranks))
        start = position * each + min(position, rest)
        return range(start, start + each + (position < rest))

    def __getitem__(self, step: int) -> list[int]:
        step = whole_number("step", step)
        share, epoch = self.share(step), step // self.steps_per_epoch
        rows = self._rows(step)[share.start : share.stop]
        return self._shuffled(epoch)[rows.start : rows.stop].tolist() if self.shuffle else [*rows]

    def __iter__(self) -> Iterator[list[int]]:
        return map(self.__getitem__, self.steps())

    def __len__(self) -> int:
        if self.stop is None:
            raise TypeError("These batches never end. See `steps_per_epoch`, or pass `stop`.")
        return max(0, self.stop - self.start)

    def __bool__(self) -> bool:
        return True

    def steps(self) -> Iterator[int]:
        """Go through the steps from `start` to `stop`.

        Returns:
            An iterator over them.
        """
        start = whole_number("start", self.start)
        return itertools.count(start) if self.stop is None else iter(range(start, self.stop))

    @property
    def _here(self) -> World:
        return self._world or world()

    def _rows(self, step: int) -> range:
        batch = step % self.steps_per_epoch
        return range(self.examples)[batch * self.batch_size : (batch + 1) * self.batch_size]

    def _shuffled(self, epoch: int) -> np.ndarray:
        known, order = self._order
        if known != epoch:
            # NumPy promises that no version changes the stream of RandomState.
            generator = np.random.RandomState(seeds_for("order", self.seed, epoch))
            order = generator.permutation(self.examples)
            self._order = epoch, order
        return order


class StepLoader:
    """A `DataLoader` over a `StepSampler`, whose random augmentation is a function of the step too.

    torch's, NumPy's and Python's global generators are seeded from (seed, step, index) for each
    example, and from (seed, step) for `collate_fn`. So the batches are the same with any number
    of workers, and after a resume. `loader[step]` makes one batch, in this process.

    A rank whose share of a batch is empty gets tensors with no rows, and empty lists.

    Args:
        dataset: A map-style dataset.
        batch_size: The number of examples in a batch, over all ranks.
        seed: The root of each epoch's order, and of the random augmentation.
        shuffle: Whether each epoch has a random order.
        drop_last: Whether to leave out the short batch at the end of each epoch.
        start: The step to begin at, such as `state.step`.
        stop: The step to end before, or `None` for no end.
        ranks: The ranks that share the batches, such as a task's. By default all do.
        collate_fn: Makes a batch from a list of examples. By default, torch's.
        **options: Other options of `DataLoader`, such as `num_workers` and `pin_memory`.

    Raises:
        TypeError: The dataset is a stream.
        ValueError: A number is out of range, or an option would change the order.

    >>> loader = StepLoader(range(5), batch_size=2, shuffle=False, start=1, stop=4)
    >>> list(loader), loader[0]
    ([tensor([2, 3]), tensor([4]), tensor([0, 1])], tensor([0, 1]))
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        start: int = 0,
        stop: int | None = None,
        ranks: Iterable[int] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        **options: Any,
    ) -> None:
        if not hasattr(dataset, "__getitem__"):
            raise TypeError(f"StepLoader needs a dataset with len() and indices, not {dataset!r}.")
        is_in_order = options.get("in_order", True)
        if {"sampler", "batch_sampler", "generator"} & set(options) or not is_in_order:
            raise ValueError(
                "A StepLoader orders its batches by `seed` and `shuffle` alone, so it takes no "
                "sampler, batch_sampler, generator or in_order=False."
            )
        self.dataset = dataset
        self.batch_sampler = sampler = StepSampler(
            dataset,
            batch_size,
            seed=seed,
            shuffle=shuffle,
            drop_last=drop_last,
            start=start,
            stop=stop,
            ranks=ranks,
        )
        self._batches = _Batches(dataset, sampler.seed, collate_fn or default_collate)
        self._loader: DataLoader[Any] = DataLoader(
            self._batches,  # type: ignore[arg-type]
            batch_size=None,
            sampler=_Requests(sampler),
            collate_fn=_as_it_is,
            generator=torch.Generator(),  # Or each `iter` would draw from the global one.
            **options,
        )
        self.num_workers = self._loader.num_workers

    @property
    def steps_per_epoch(self) -> int:
        return self.batch_sampler.steps_per_epoch

    def __getitem__(self, step: int) -> Any:
        return self._batches[_Requests(self.batch_sampler)[whole_number("step", step)]]

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self._loader)
        if self.num_workers and self.batch_sampler._here.size > 1:
            return self._outliving_workers(batches, self.batch_sampler.steps())
        return batches

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __bool__(self) -> bool:
        return True

    def _outliving_workers(self, batches: Iterator[Any], steps: Iterator[int]) -> Iterator[Any]:
        """A signal may kill them a step before the ranks have agreed to stop."""
        for step in steps:
            try:
                batch = self[step] if is_signalled() else next(batches)
            except Exception:
                if not is_signalled():
                    raise
                batch = self[step]
            yield batch


@dataclass
class _Requests:
    """What the workers are asked for: a step, the first row of this rank's share, its indices."""

    sampler: StepSampler

    def __getitem__(self, step: int) -> tuple[int, int, list[int]]:
        return step, self.sampler.share(step).start, self.sampler[step]

    def __iter__(self) -> Iterator[tuple[int, int, list[int]]]:
        return map(self.__getitem__, self.sampler.steps())


class _Batches:
    """A dataset of whole batches. It lends the attributes of the dataset that it wraps, since a
    `worker_init_fn` finds it as `get_worker_info().dataset`."""

    def __init__(self, dataset: Any, seed: int, collate: Callable[[list[Any]], Any]) -> None:
        vars(self)["_parts"] = dataset, seed, collate

    def __getitem__(self, request: tuple[int, int, list[int]]) -> Any:
        (dataset, seed, collate), (step, row, indices) = self._parts, request
        key = (seed, step, row) if row else (seed, step)  # Shares must not repeat their draws.

        def collated(examples: list[Any]) -> Any:
            seed_generators("collate", *key)
            return collate(examples)

        with seeded_generators("batch", *key):
            if indices:
                return collated(_examples(dataset, indices, seed, step))
            return empty_batch(lambda n: collated(_examples(dataset, [0] * n, seed, step)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._parts[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._parts[0], name, value)


def _examples(dataset: Any, indices: list[int], seed: int, step: int) -> list[Any]:
    if _reads_in_bulk(dataset):
        return dataset.__getitems__(indices)
    if type(dataset) in (TensorDataset, torch.Tensor, np.ndarray, list):
        return [dataset[index] for index in indices]  # Seeding would take longer than this.
    examples = []
    for index in indices:
        seed_generators("example", seed, step, index)
        examples.append(dataset[index])
    return examples


def _reads_in_bulk(dataset: Any) -> bool:
    """A `Subset` has `__getitems__` whether or not there is anything to gain."""
    if type(dataset) is torch.utils.data.Subset:
        return _reads_in_bulk(dataset.dataset)
    return callable(getattr(dataset, "__getitems__", None))


def _checked(ranks: Iterable[int]) -> tuple[int, ...]:
    given = [whole_number("A rank", rank) for rank in ranks] if isinstance(ranks, Iterable) else []
    if not given or len(set(given)) < len(given):
        raise ValueError(f"ranks must list one or more different ranks, not {ranks!r}.")
    return tuple(sorted(given))


def _as_it_is(batch: Any) -> Any:
    return batch
