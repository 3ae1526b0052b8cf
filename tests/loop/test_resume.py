import signal
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

import fstep
from tests.loop.common import (
    Augmented,
    Rows,
    bits,
    generator_states,
    make_step,
    seed_everything,
    stateful_loader,
)

STEP = make_step()
PLAIN = [Augmented(noise=0)[n] for n in range(10)]


class Stream(IterableDataset):
    """Keeps its own position, and starts over once it has run out."""

    def __init__(self):
        self.position = 0

    def __iter__(self):
        while self.position < 3:
            self.position += 1
            yield {"x": torch.rand(2) + self.position}
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, saved):
        self.position = saved["position"]


def generator():
    return torch.Generator().manual_seed(0)


EXACT = {
    "step loader": lambda: fstep.StepLoader(Augmented(), 4),
    "step sampler": lambda: DataLoader(Augmented(), batch_sampler=fstep.StepSampler(10, 4)),
    "prefetched step loader": lambda: fstep.prefetch(fstep.StepLoader(Augmented(), 4)),
    "list": lambda: list(DataLoader(PLAIN, 4)),
    "own state": Stream,
    "torchdata": lambda: stateful_loader(Augmented(), 4, shuffle=True, generator=generator()),
    "torchdata with no generator": lambda: stateful_loader(Augmented(), 4, shuffle=True),
    "torchdata with a worker": lambda: stateful_loader(
        PLAIN, 4, shuffle=True, generator=generator(), num_workers=1
    ),
    "prefetched torchdata": lambda: fstep.prefetch(
        stateful_loader(PLAIN, 3, shuffle=True, generator=generator())
    ),
}
REPLAYED = {
    "shuffled": lambda: DataLoader(Augmented(), 4, shuffle=True),
    "with a worker": lambda: DataLoader(Augmented(), 4, shuffle=True, num_workers=1),
    "own generator": lambda: DataLoader(Augmented(), 4, shuffle=True, generator=generator()),
    "sampler's generator": lambda: DataLoader(
        Augmented(), 4, sampler=RandomSampler(PLAIN, generator=generator()), generator=generator()
    ),
    "persistent": lambda: DataLoader(
        PLAIN, 4, shuffle=True, num_workers=1, persistent_workers=True
    ),
}


@pytest.mark.parametrize("name", [*EXACT, *REPLAYED])
def test_a_feed_goes_on_exactly_from_every_position(name):
    make, state = (EXACT | REPLAYED)[name], STEP.init()
    seed_everything(0)
    feed, batches, positions = fstep.Feed(make(), state, epochs=3), [], []
    for batch in feed:
        batches.append(batch)
        positions.append(feed.state_dict())
    seed_everything(0)
    shorter = fstep.Feed(make(), state, epochs=1)
    cuts = [*enumerate(positions[:5], 1), (len(list(shorter)), shorter.state_dict())]
    with warnings.catch_warnings(record=True, action="always") as notes:
        for taken, position in cuts:
            seed_everything(taken)
            resumed = fstep.Feed(make(), state, epochs=3)
            resumed.load_state_dict(position)
            assert bits(list(resumed)) == bits(batches[taken:]), taken
    assert {"loaded again" in str(note.message) for note in notes} == (
        {True} if name in REPLAYED else set()
    )


def test_a_changed_order_is_reported():
    old, new = (fstep.Feed(fstep.StepLoader(PLAIN, size), STEP.init()) for size in (4, 5))
    with pytest.warns(RuntimeWarning, match="3 batches of 4 and goes on with .* 2 batches of 5"):
        new.load_state_dict(old.state_dict())


class Counter:
    def __init__(self):
        self.calls = 0

    def __call__(self, state, metrics):
        self.calls += 1

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, saved):
        self.calls = saved["calls"]


class NamedRows(Rows):
    name = None

    def state_dict(self):
        return {"name": self.name or "first"}

    def load_state_dict(self, saved):
        self.name = saved["name"]


def run(folder, loader, stop_at=None, **options):
    """The scores improve until step 4, and so the run stops early at step 8."""

    def interrupt(state, metrics):
        if state.step == stop_at:
            signal.raise_signal(signal.SIGTERM)

    rows, counter, state = NamedRows(), Counter(), None
    checkpoints = fstep.Checkpointer(folder, keep=1, best="eval/loss")
    options = {
        "steps": 20,
        "evaluate": lambda state: {"loss": abs(int(state.step) - 4) + torch.rand(())},
        "evaluate_every": 2,
        "on_evaluation": fstep.EarlyStopping("eval/loss", patience=2),
        "on_step": [interrupt, counter],
        **options,
    }
    try:
        state = fstep.fit(
            STEP, STEP.init(), loader, checkpoints=checkpoints, loggers=[rows], **options
        )
    except SystemExit:
        assert checkpoints.steps()[-1] == stop_at
    return state, rows, counter, checkpoints


@pytest.mark.parametrize("name", ["step loader", "torchdata"])
def test_everything_survives_restarts(name, tmp_path):
    expected, expected_rows, _, _ = run(tmp_path / "calm", EXACT[name]())
    log = []
    for stop_at in (1, 3, 6, 7, None):
        seed_everything(len(log))
        state, rows, counter, checkpoints = run(tmp_path / "stopped", EXACT[name](), stop_at)
        log += rows.rows
    assert bits(state) == bits(expected)
    assert log == expected_rows.rows
    assert (state.step, counter.calls, rows.name) == (8, 8, "first")
    assert (checkpoints.steps(), checkpoints.best_step()) == ([4, 8], 4)


class Untouchable:
    def __iter__(self):
        pytest.fail("The loader was used.")


@pytest.mark.parametrize(
    "ending",
    [
        {"steps": 3},
        {"epochs": 1},
        {
            "epochs": 1,
            "save_every": 3,
            "evaluate": None,
            "evaluate_every": None,
            "on_evaluation": (),
        },
        {"on_step": lambda state, metrics: True},
        {},
    ],
    ids=["steps", "epochs", "epochs after a save", "callback", "early stopping"],
)
def test_a_finished_run_does_nothing_more(ending, tmp_path):
    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    finished, *_ = run(tmp_path, EXACT["list"](), **ending)
    before = files()
    state, rows, _, _ = run(tmp_path, Untouchable(), **ending)
    assert (bits(state), rows.rows, files()) == (bits(finished), [], before)


def test_a_run_can_be_extended_from_memory_or_from_a_hand_made_checkpoint(tmp_path):
    loader, checkpoints = fstep.StepLoader(Augmented(), 4), fstep.Checkpointer(tmp_path)
    expected = bits(fstep.fit(STEP, STEP.init(), loader, epochs=2))
    part = fstep.fit(STEP, STEP.init(), loader, steps=4)
    assert bits(fstep.fit(STEP, part, loader, epochs=2)) == expected
    checkpoints.save(part, extra=["not fit's"])
    assert bits(fstep.fit(STEP, STEP.init(), loader, epochs=2, checkpoints=checkpoints)) == expected


def test_a_function_of_two_steps_resumes_with_the_next_batch(tmp_path):
    def run(steps, **options):
        def twice(state, batch):
            return STEP(STEP(state, batch)[0], batch)

        return fstep.fit(twice, STEP.init(), EXACT["step loader"](), steps=steps, **options)

    checkpoints = fstep.Checkpointer(tmp_path, keep=None)
    run(4, checkpoints=checkpoints)
    assert bits(run(10, checkpoints=checkpoints, save_every=5)) == bits(run(10))
    assert checkpoints.steps() == [4, 6, 10]


def test_a_save_in_the_background_draws_from_no_global_generator(tmp_path):
    """If it did, it would change the augmentation of the batch that is being loaded."""
    state, checkpoints = STEP.init(), fstep.Checkpointer(tmp_path)
    before = generator_states()
    checkpoints.save(state)
    checkpoints.wait()
    assert generator_states() == before
