import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch.utils.data import DataLoader, Subset, default_collate, get_worker_info

import fstep
from tests.loop.common import Augmented, bits, generator_states, seed_everything


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 40), st.integers(1, 50), st.integers(0, 2**70), st.integers(0, 30))
def test_each_epoch_holds_every_example_once_from_any_start(size, batch_size, seed, start):
    per_epoch = len(DataLoader(range(size), batch_size))
    whole = list(fstep.StepSampler(size, batch_size, seed=seed, stop=3 * per_epoch))
    for first in range(0, len(whole), per_epoch):
        assert sorted(itertools.chain(*whole[first : first + per_epoch])) == list(range(size))
    resumed = fstep.StepSampler(size, batch_size, seed=seed, start=start, stop=3 * per_epoch)
    assert (list(resumed), len(resumed)) == (whole[start:], len(whole[start:]))


@pytest.mark.parametrize("drop_last", [False, True])
def test_without_shuffling_it_gives_the_batches_of_torchs_loader(drop_last):
    expected = list(DataLoader(range(11), 4, drop_last=drop_last)) * 2
    sampler = fstep.StepSampler(range(11), 4, shuffle=False, drop_last=drop_last)
    batches = itertools.islice(DataLoader(range(11), batch_sampler=sampler), len(expected))
    assert bits(list(batches)) == bits(expected)


def test_the_order_differs_by_seed_and_epoch_and_never_by_version():
    orders = [
        fstep.StepSampler(20, 20, seed=seed)[epoch] for seed in range(4) for epoch in range(4)
    ]
    assert len({tuple(order) for order in orders}) == 16
    assert fstep.StepSampler(10, 4, seed=0)[4] == [6, 0, 2, 1]


def test_a_late_start_loads_nothing_before_it():
    class Counting(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    dataset = Counting(range(100))
    next(iter(fstep.StepLoader(dataset, 4, start=torch.tensor(10**12))))
    assert dataset.reads == 4


def mixing(examples):
    return default_collate(examples) | {"mix": torch.tensor([torch.rand(()), np.random.rand()])}


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_augmentation_is_the_same_with_any_workers_and_after_a_resume(workers):
    seed_everything(0)
    expected = list(fstep.StepLoader(Augmented(), 4, seed=3, stop=8, collate_fn=mixing))
    seed_everything(1)
    before = generator_states()
    loader = fstep.StepLoader(
        Augmented(), 4, seed=3, start=3, stop=8, collate_fn=mixing, num_workers=workers
    )
    assert bits(list(loader)) == bits(expected[3:])
    assert bits(loader[1]) == bits(expected[1])
    assert generator_states() == before


def test_no_draw_repeats_between_workers_examples_epochs_generators_or_seeds():
    batches = [
        batch
        for seed, workers in [(0, 2), (1, 0)]
        for batch in fstep.StepLoader(
            Augmented(), 4, seed=seed, stop=6, collate_fn=mixing, num_workers=workers
        )
    ]
    draws = torch.cat(
        [batch[key].flatten().float() for batch in batches for key in ("draws", "mix")]
    )
    assert len(draws.unique()) == len(draws) == 2 * (2 * 10 * 3 + 6 * 2)


@pytest.mark.parametrize("dataset", [Augmented(), Subset(Augmented(20), range(10))])
def test_an_examples_draws_depend_on_its_index_and_not_on_its_place(dataset):
    in_order = fstep.StepLoader(dataset, 10, shuffle=False)[5]
    shuffled = fstep.StepLoader(dataset, 10)[5]
    assert shuffled["index"].tolist() != in_order["index"].tolist()
    assert torch.equal(shuffled["draws"], in_order["draws"][shuffled["index"]])


def test_a_dataset_that_reads_in_bulk_still_does_and_is_seeded():
    class Table(Augmented):
        def __getitems__(self, indices):
            return torch.rand(len(indices))

    loader = fstep.StepLoader(Table(), 4, collate_fn=lambda rows: rows)
    assert torch.equal(loader[2], loader[2])
    assert not torch.equal(loader[0], loader[1])


def test_a_worker_init_fn_reaches_the_datasets_attributes():
    def init(worker):
        get_worker_info().dataset.noise *= 0

    dataset = Augmented()
    (batch,) = fstep.StepLoader(dataset, 4, stop=1, num_workers=1, worker_init_fn=init)
    assert torch.equal(batch["x"], dataset.x[batch["index"]])


def test_a_loader_pickles_as_spawned_workers_need():
    loader = fstep.StepLoader(Augmented(), 4, stop=4)
    assert bits(list(pickle.loads(pickle.dumps(loader)))) == bits(list(loader))


def test_an_error_in_the_dataset_leaves_the_generators_as_they_were():
    before = generator_states()
    with pytest.raises(ZeroDivisionError):
        fstep.StepLoader(Augmented(), 4, collate_fn=lambda examples: 1 / 0)[0]
    assert generator_states() == before


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ([], {}, "size of the dataset"),
        ([1], {"batch_size": 0}, "batch_size"),
        ([1], {"batch_size": 1.5}, "batch_size"),
        ([1], {"drop_last": True}, "leaves no batch"),
        ([1], {"start": -1}, "start"),
        ([1], {"seed": None}, "seed"),
        ([1], {"sampler": [0]}, "takes no sampler"),
        ([1], {"in_order": False}, "in_order"),
        (iter([1]), {}, "len.. and indices"),
        (DataLoader([1]), {}, "len.. and indices"),
        (torch.utils.data.ChainDataset([]), {}, "StatefulDataLoader"),
    ],
)
def test_bad_arguments_are_named(dataset, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fstep.StepLoader(dataset, **{"batch_size": 2, **options})


def test_an_endless_loader_has_no_length():
    with pytest.raises(TypeError, match="steps_per_epoch"):
        len(fstep.StepLoader([1, 2, 3], 2))
