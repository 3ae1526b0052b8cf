import io
import math

import pytest
import torch
from torch.utils.data import DataLoader

import fstep
from tests.loop.common import (
    Augmented,
    Rows,
    bits,
    generator_states,
    loss_fn,
    make_model,
    make_step,
)

STEP = make_step()
BATCHES = list(fstep.StepLoader(Augmented(), 4, stop=3))


def fit(loader=BATCHES, **options):
    return fstep.fit(STEP, STEP.init(), loader, **options)


def never(state, metrics):
    pytest.fail("A step was taken.")


def scripted(*losses):
    """An evaluator for `evaluate_every=1`."""
    return lambda state: {"loss": losses[int(state.step) - 1]}


@pytest.mark.parametrize("compiles", [False, True])
def test_an_unfinished_window_is_reported_and_kept(compiles, tmp_path, without_inductor):
    transform = fstep.partition(all=("*", fstep.accumulate(3, fstep.sgd(1.0))))
    step = fstep.make_step({"w": torch.zeros(())}, lambda m, x: m["w"] * x, transform)
    step, data = fstep.compile(step) if compiles else step, list(torch.arange(6.0))
    options = {"checkpoints": fstep.Checkpointer(tmp_path)}
    message = r"step 5 .* last 2 .*opt_state\['all'\]\['accumulate'\]"
    with pytest.warns(UserWarning, match=message) as caught:
        assert fstep.fit(step, step.init(), data, steps=5, **options).params["w"] == -1
    assert [warning.filename for warning in caught] == [__file__]
    assert fstep.fit(step, step.init(), data, steps=6, **options).params["w"] == -1 - 4


def test_it_equals_a_plain_loop_and_logs_exact_means_with_step_and_epoch():
    state, losses, rows = STEP.init(), [], Rows()
    for batch in (BATCHES * 2)[:5]:
        state, metrics = STEP(state, batch)
        losses += [float(metrics["loss"])] * len(batch["x"])
    eval_step = fstep.make_eval_step(make_model(), loss_fn, weights="ema")

    def evaluate(state):
        return fstep.evaluate(eval_step, state, BATCHES)

    result = fit(steps=5, loggers=[rows], log_every=3, evaluate=evaluate, evaluate_every=3)
    assert bits(result) == bits(state)
    assert [(row["step"], row["epoch"]) for row in rows.rows] == [(3, 1)] * 2 + [(5, 1 + 2 / 3)] * 2
    assert rows.rows[0]["loss"] == pytest.approx(sum(losses[:10]) / 10)
    assert rows.rows[2]["loss"] == pytest.approx(sum(losses[10:]) / 8)
    assert rows.rows[3]["eval/loss"] == evaluate(state)["loss"]


class Unsized:
    def __iter__(self):
        return iter(BATCHES)


@pytest.mark.parametrize(
    "loader",
    [
        BATCHES,
        Unsized(),
        DataLoader(Augmented(), 4, shuffle=True),
        fstep.StepLoader(Augmented(), 4),
        fstep.prefetch(BATCHES),
    ],
    ids=lambda loader: type(loader).__name__,
)
def test_steps_or_epochs_end_it_whichever_comes_first(loader):
    before, rows = generator_states(), Rows()
    assert fit(loader, epochs=2, loggers=[rows]).step == 6
    assert [(row["step"], row["epoch"]) for row in rows.rows] == [(6, 2)]
    assert [fit(loader, steps=n, epochs=2).step for n in (0, 4, 9)] == [0, 4, 6]
    assert generator_states() == before


def test_the_stop_of_a_step_loader_ends_it_too():
    loader = fstep.StepLoader(Augmented(), 4, stop=4)
    assert fit(loader, steps=9).step == 4
    assert len(list(loader)) == 4


def test_each_epoch_of_a_plain_loader_has_its_own_order_and_draws():
    sampler = torch.utils.data.DistributedSampler(Augmented(), 1, 0)
    for options in ({"shuffle": True}, {"sampler": sampler}):
        first, second = fstep.Feed(DataLoader(Augmented(), 10, **options), STEP.init(), epochs=2)
        assert first["index"].tolist() != second["index"].tolist()
        assert not torch.equal(first["draws"], second["draws"])


def test_a_generator_lasts_one_epoch():
    assert fit(iter(BATCHES), epochs=1).step == 3
    with pytest.warns(RuntimeWarning, match="ends early"):
        assert fit(iter(BATCHES), steps=9).step == 3
    with pytest.raises(ValueError, match="no batch"):
        fit([], steps=9)


def test_arrays_reach_the_step_as_tensors():
    arrays = [fstep.tree.map(torch.Tensor.numpy, batch) for batch in BATCHES]
    assert bits(fit(arrays, steps=3)) == bits(fit(steps=3))


def test_the_best_and_the_last_are_kept(tmp_path):
    checkpoints = fstep.Checkpointer(tmp_path, keep=1, best="eval/loss")
    fit(steps=4, checkpoints=checkpoints, evaluate=scripted(3, 1, math.nan, 2), evaluate_every=1)
    assert (checkpoints.steps(), checkpoints.best_step()) == ([2, 4], 2)


def test_an_evaluator_may_return_more_than_numbers(tmp_path):
    scores = {
        "by": {"class": torch.tensor(0.5)},
        "text": "a",
        "picture": fstep.Image(torch.ones(2, 2)),
    }
    checkpoints, rows = fstep.Checkpointer(tmp_path), Rows()
    fit(steps=1, checkpoints=checkpoints, loggers=[rows], evaluate=lambda state: scores)
    assert checkpoints.metrics() == {"eval/by/class": 0.5}
    assert {"eval/by/class", "eval/text", "eval/picture"} < set(rows.rows[-1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"evaluate": lambda state: 0.5}, "must return a dict"),
        (
            {"evaluate": scripted(1, 2), "on_evaluation": fstep.EarlyStopping("loss", patience=1)},
            "watches 'loss'.*'eval/loss'",
        ),
    ],
)
def test_a_mistake_in_the_evaluation_costs_no_training(options, message, tmp_path):
    checkpoints = fstep.Checkpointer(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        fit(steps=2, checkpoints=checkpoints, **options)
    fit(steps=2, checkpoints=checkpoints, evaluate=scripted(1, 2), on_step=never)
    assert checkpoints.metrics(2) == {"eval/loss": 2}


@pytest.mark.parametrize(
    ("options", "losses", "end"),
    [
        ({}, (3, 2, 2.5, 1, 1, 1, 0), 6),
        ({}, (math.nan, 5, math.nan, math.inf, 0), 4),
        ({"mode": "max"}, (1, 2, 1, 1, 9), 4),
        ({"min_delta": 0.5}, (3, 2.8, 2.4, 2.2, 2.0, 0), 5),
    ],
)
def test_early_stopping(options, losses, end):
    stopping = fstep.EarlyStopping("eval/loss", patience=2, **options)
    state = fit(steps=9, evaluate=scripted(*losses), evaluate_every=1, on_evaluation=stopping)
    assert state.step == end


@pytest.mark.parametrize(
    ("answer", "end"), [(True, 1), (torch.tensor(True), 1), (False, 3), (7, 3), (torch.ones(2), 3)]
)
def test_only_a_boolean_stops_the_run(answer, end):
    assert fit(steps=3, on_step=lambda state, metrics: answer).step == end


def test_a_callback_can_change_the_state():
    step = fstep.make_step(make_model(), loss_fn, fstep.sgd(fstep.hyper("lr", 1.0)))
    rates = []
    fstep.fit(
        step,
        step.init(),
        BATCHES,
        steps=3,
        on_step=[lambda state, metrics: rates.append(float(metrics["lr"]))],
        evaluate=lambda state: {},
        evaluate_every=1,
        on_evaluation=[lambda state, scores: state.replace(hypers={"lr": state.hypers["lr"] / 2})],
    )
    assert rates == [1, 0.5, 0.25]


def test_the_console_shows_the_total_and_the_times():
    stream = io.StringIO()
    fit(epochs=2, log_every=3, loggers=fstep.ConsoleLogger(stream=stream))
    line = stream.getvalue().splitlines()[0]
    assert all(part in line for part in ("step 3/6", "epoch 1", "data ", "examples/s"))


def test_the_device_is_read_only_to_log_and_to_check_the_skip_limit():
    state, reads, at = STEP.init(), set(), [0]
    on_device = {"loss": torch.tensor(1.0), "skipped": torch.tensor(False)}
    readers = {"item", "tolist", "numpy", "cpu", "__int__", "__float__", "__bool__", "__index__"}

    class OnDevice(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func.__name__ in readers:
                reads.add(at[0])
            return super().__torch_function__(func, types, args, kwargs)

    def step(state, batch):
        at[0] += 1
        state = state.replace(step=at[0], skip_streak=torch.tensor(0).as_subclass(OnDevice))
        return state, {name: value.as_subclass(OnDevice) for name, value in on_device.items()}

    fstep.fit(step, state, BATCHES, steps=40, loggers=[Rows()], log_every=20, max_skip_streak=25)
    assert reads == {1, 20, 26, 40}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": None}, "how long"),
        ({"steps": 1e3}, "steps must be a whole number"),
        ({"epochs": -1}, "epochs"),
        ({"log_every": 0}, "log_every"),
        ({"checkpoints": "runs/a"}, "Checkpointer"),
        ({"loggers": [print]}, "logger"),
        ({"evaluate_every": 5}, "need evaluate="),
        ({"evaluate": fstep.make_eval_step(make_model(), loss_fn)}, "state alone"),
        ({"evaluate": BATCHES}, "state alone"),
        ({"on_step": [3]}, "callback"),
        ({"loader": BATCHES[0]}, "put it in a list"),
        ({"loader": Augmented()}, "StepLoader"),
    ],
)
def test_bad_arguments_are_refused_before_the_first_step(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**{"steps": 3, "on_step": never, **options})


@pytest.mark.parametrize("end", [{"epochs": 1}, {"steps": 3}])
def test_a_second_call_with_nothing_left_to_do_says_so(end):
    state = fit(**end)
    with pytest.warns(UserWarning, match="nothing to train.* step 3"):
        assert fstep.fit(STEP, state, BATCHES, on_step=never, **end) is state


def test_a_mean_of_nothing_is_not_the_best_score(tmp_path):
    checkpoints = fstep.Checkpointer(tmp_path, best="eval/loss")
    evaluate = scripted(fstep.Mean(2.0, 1), fstep.Mean(0.0, 0))
    fit(steps=2, checkpoints=checkpoints, evaluate=evaluate, evaluate_every=1)
    assert checkpoints.best_step() == 1


def test_a_run_that_could_not_be_saved_stops_after_one_step(tmp_path, monkeypatch):
    class Unsavable(list):
        def __call__(self, state, metrics):
            self.append(int(state.step))

        def state_dict(self):
            return {"stream": io.StringIO()}

        load_state_dict = None

    calls, checkpoints = Unsavable(), fstep.Checkpointer(tmp_path)
    with pytest.raises(TypeError, match=r"'Unsavable'\]\['stream'\] is"):
        fit(steps=9, checkpoints=checkpoints, on_step=[calls])
    assert calls == [1]
    monkeypatch.setattr("os.access", lambda path, mode: False)  # Root may write anywhere.
    with pytest.raises(PermissionError, match="not writable"):
        fit(steps=9, checkpoints=checkpoints)
