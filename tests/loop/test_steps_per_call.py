"""`fit(steps_per_call=...)` against `fit` without it."""

import signal

import pytest
import torch
from torch import nn

import fstep
from fstep.loop import scanned
from tests.loop.test_sweeps import Experiment, Rows
from tests.support import assert_same, batch_of, batches, classify, mlp, poisoned


@pytest.fixture
def lengths(monkeypatch):
    """The number of steps in each scan."""
    found = []

    def scan(step):
        run = fstep.scan(step)
        return lambda state, data: (found.append(len(data["y"])), run(state, data))[1]

    monkeypatch.setattr(scanned, "scan", scan)
    return found


def make_step():
    transform = fstep.chain(fstep.skip_nonfinite(), fstep.adamw(0.01))
    return fstep.make_step(mlp(nn.Dropout()), classify, transform)


def without_times(log):
    return [(n, {k: v for k, v in row.items() if "_time" not in k}) for n, row in log.rows]


def test_everything_happens_at_the_same_steps(route, tmp_path, lengths):
    step, results = make_step(), []
    data = [*batches(3), poisoned(batch_of()), batch_of(9), *batches(2), batch_of(2)]
    for most in (1, 4):
        log, saved = Rows(), fstep.Checkpointer(tmp_path / str(most), keep=None)
        options = {"log_every": 7, "evaluate_every": 10, "save_every": 11, "epochs": 3}
        options["evaluate"] = lambda state: {"sum": float(state.params["0.bias"].sum())}
        state = fstep.fit(
            route(step),
            step.init(),
            data,
            loggers=log,
            checkpoints=saved,
            steps_per_call=most,
            **options,
        )
        results.append((state, without_times(log), saved.steps()))
    assert_same(results[1][0], results[0][0])
    assert results[1][1:] == results[0][1:]
    assert (sum(lengths), max(lengths)) == (24, 3)


def test_a_signal_ends_the_run_at_the_same_step(tmp_path, lengths):
    def loader():
        for index, batch in enumerate(batches(20)):
            if index == 5:
                signal.raise_signal(signal.SIGTERM)
            yield batch

    step = make_step()
    for most in (1, 16):
        saved = fstep.Checkpointer(tmp_path / str(most))
        with pytest.raises(SystemExit):
            fstep.fit(step, step.init(), loader(), steps=20, checkpoints=saved, steps_per_call=most)
        assert saved.steps() == [6]
    assert lengths == [1, 5]


def test_a_stuck_run_ends_at_the_same_step():
    step, data = make_step(), [*batches(3), *[poisoned(batch_of())] * 20]
    with pytest.raises(FloatingPointError, match="up to step 8,"):
        fstep.fit(step, step.init(), data, epochs=1, max_skip_streak=5, steps_per_call=16)


def test_reused_memory_and_batches_that_cannot_be_stacked():
    def loader(buffer):
        for index, batch in enumerate(data):
            buffer["x"].copy_(batch["x"])
            yield buffer | ({"names": {index}} if index % 4 == 3 else {})

    step, data, buffer = make_step(), batches(9), batch_of()
    ends = [fstep.fit(step, step.init(), loader(buffer), steps=9, steps_per_call=n) for n in (1, 8)]
    assert_same(*ends)


def test_a_sweep_stops_the_same_members(lengths):
    experiment = Experiment()
    assert_same(experiment.fit(steps_per_call=8), experiment.fit())
    assert max(lengths) == 2


def test_inductor_gives_the_bits_of_single_calls():
    step, data = make_step(), batches(5)
    compiled = fstep.compile(step, donate=True)
    ends = [fstep.fit(compiled, step.init(), data, epochs=2, steps_per_call=n) for n in (1, 4)]
    assert_same(*ends)


@pytest.mark.parametrize(
    "options", [{"steps_per_call": 0}, {"steps_per_call": 2, "on_step": print}]
)
def test_mistakes_are_named(options):
    step = make_step()
    with pytest.raises(ValueError, match="steps_per_call"):
        fstep.fit(step, step.init(), [torch.ones(1)], steps=1, **options)
