"""A loader's batches once through, with no example twice."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from fstep.distributed.world import world
from fstep.loop.data.feed import are_loaders
from fstep.loop.data.stream import check_empty_shares, sampler_of, source_of


def one_pass(loader: Any, most: int | None, *, is_share: bool) -> Iterator[Any]:
    """A loader's batches once through. A dict of loaders gives each one's as `{task: batch}`."""
    if are_loaders(loader):
        for task, of_task in loader.items():
            yield from ({task: batch} for batch in one_pass(of_task, most, is_share=is_share))
        return
    if sampler := sampler_of(loader):
        check_empty_shares(loader)
        if not sampler.is_for_this_rank:
            return
        if sampler.stop is None:
            most = min(most or sampler.steps_per_epoch, sampler.steps_per_epoch)
    yield from itertools.islice(_without_padding(loader) if is_share else loader, most)


def refuse_share(loader: Any, factory: str) -> None:
    """Raise if a loader gives only this rank's share to a step that knows of no other ranks."""
    samplers = map(sampler_of, loader.values() if are_loaders(loader) else [loader])
    if any(sampler and sampler.is_shared for sampler in samplers):
        raise ValueError(
            f"The loader gives this rank only its share of the data, as one of {world().size}, and "
            f"the step has no mesh. Pass mesh=... to {factory}. For a rank that is to take all the "
            "data by itself, make the loader within fstep.alone()."
        )


def _without_padding(loader: Any) -> Any:
    """A `DistributedSampler` repeats examples, to give all ranks equally many."""
    source = source_of(loader)
    sampler = getattr(getattr(source, "batch_sampler", None), "sampler", None)
    if not (isinstance(source, DataLoader) and isinstance(sampler, DistributedSampler)):
        return loader
    real = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    if real >= len(sampler):
        return loader
    indices = iter(itertools.islice(sampler, real))
    sizes = [len(batch) for batch in source.batch_sampler or ()]
    batches = [batch for size in sizes if (batch := list(itertools.islice(indices, size)))]
    names = "num_workers", "collate_fn", "pin_memory", "worker_init_fn", "multiprocessing_context"
    options = {name: getattr(source, name) for name in names}
    trimmed = DataLoader(source.dataset, batch_sampler=batches, **options)
    return trimmed if source is loader else loader.over(trimmed)
