"""Batches as a function of the seed and the step, so that a run resumes with no replay."""

import itertools
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler, TensorDataset, default_collate

from fstep.loop.arguments import optional_number, whole_number
from fstep.loop.data.generators import seed_generators, seeded_generators, seeds_for


class StepSampler(Sampler[list[int]]):
    """The indices of each step's batch: a `batch_sampler` for torch's `DataLoader`.

    It goes through the steps from `start` to `stop`, epoch after epoch, and without `stop` it
    never ends. Each epoch holds every example once, in an order of its own.

    Args:
        dataset: A map-style dataset, or the number of its examples.
        drop_last: Leave out the short batch at the end of each epoch.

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

    def __getitem__(self, step: int) -> list[int]:
        epoch, batch = divmod(whole_number("step", step), self.steps_per_epoch)
        rows = range(self.examples)[batch * self.batch_size : (batch + 1) * self.batch_size]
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
        start = whole_number("start", self.start)
        return itertools.count(start) if self.stop is None else iter(range(start, self.stop))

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

    `options`, such as `num_workers` and `pin_memory`, go to the `DataLoader`.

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
        return self._batches[whole_number("step", step), self.batch_sampler[step]]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __bool__(self) -> bool:
        return True


@dataclass
class _Requests:
    """What the workers are asked for: a step, and the indices of its batch."""

    sampler: StepSampler

    def __iter__(self) -> Iterator[tuple[int, list[int]]]:
        return ((step, self.sampler[step]) for step in self.sampler.steps())


class _Batches:
    """A dataset of whole batches. It lends the attributes of the dataset that it wraps, since a
    `worker_init_fn` finds it as `get_worker_info().dataset`."""

    def __init__(self, dataset: Any, seed: int, collate: Callable[[list[Any]], Any]) -> None:
        vars(self)["_parts"] = dataset, seed, collate

    def __getitem__(self, request: tuple[int, list[int]]) -> Any:
        (dataset, seed, collate), (step, indices) = self._parts, request
        with seeded_generators("batch", seed, step):
            examples = _examples(dataset, indices, seed, step)
            seed_generators("collate", seed, step)
            return collate(examples)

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


def _as_it_is(batch: Any) -> Any:
    return batch
