"""A sweep in `fit`, against a run for each member."""

import io
import json
import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import fstep
from tests.loop.loggers.wandb_files import rows, run_files
from tests.support import assert_close, assert_same, batch_of, batches, classify, mlp, poisoned

RATES = 0.02, 5.0, -0.1  # The last only gets worse.


class Rows(fstep.Logger):
    def __init__(self):
        self.rows = []

    def write(self, row, step):
        self.rows.append((step, row))

    def curve(self, name):
        return {step: row[name] for step, row in self.rows if name in row}


class Experiment:
    def __init__(self, route=lambda step: step, rates=RATES):
        model, self.data = mlp(nn.Dropout(0.1)), batches(3)
        transform = fstep.chain(fstep.skip_nonfinite(), fstep.sgd(fstep.hyper("lr", 0.0)))
        self.step = fstep.make_step(model, classify, transform)
        self.eval_step = fstep.make_eval_step(model, classify)
        self.alone = [self.step.init(i).replace(hypers={"lr": lr}) for i, lr in enumerate(rates)]
        self.sweeps = route(fstep.sweep(self.step)), route(fstep.sweep(self.eval_step))

    def fit(self, member=None, steps=12, **options):
        step, eval_step = self.sweeps if member is None else (self.step, self.eval_step)
        state = fstep.stack(self.alone) if member is None else self.alone[member]
        stop = fstep.EarlyStopping("eval/loss", patience=2)
        options = {"log_every": 3, "evaluate_every": 2, "on_evaluation": stop} | options
        options["evaluate"] = lambda state: fstep.evaluate(eval_step, state, self.data)
        return fstep.fit(step, state, self.data, steps=steps, **options)


def test_each_member_has_the_curves_the_end_and_the_best_of_its_own_run(route, tmp_path):
    experiment, log = Experiment(route), Rows()
    saved = fstep.Checkpointer(tmp_path / "all", keep=1, best="eval/loss")
    states = experiment.fit(loggers=log, checkpoints=saved)
    best = saved.restore_best(like=states)
    assert (states.step[0], states.step[2]) == (12, 6)
    for index in range(3):
        own, kept = Rows(), fstep.Checkpointer(tmp_path / str(index), keep=1, best="eval/loss")
        state = experiment.fit(index, loggers=own, checkpoints=kept)
        assert_close(fstep.member(states, index), state)
        assert_close(fstep.member(best, index), kept.restore_best(like=state))
        assert saved.best_step(member=index) == kept.best_step()
        for name in ("loss", "examples", "eval/loss"):
            assert log.curve(f"{name}/member_{index}") == pytest.approx(own.curve(name))
    assert saved.steps() == sorted({12, *best.step.tolist()})
    losses = fstep.evaluate(experiment.sweeps[1], states, experiment.data)["loss"]
    assert log.curve("ranking")[12].order == losses.argsort().tolist()
    assert all(type(seconds) is float for seconds in log.curve("step_time").values())


def test_a_resumed_sweep_ends_on_the_same_bits(tmp_path):
    experiment, whole, parts = Experiment(), Rows(), Rows()
    expected = experiment.fit(loggers=whole)

    def crash(states, metrics):
        if states.step.max() == 8:
            raise KeyError

    options = {"save_every": 1, "loggers": parts, "checkpoints": fstep.Checkpointer(tmp_path)}
    with pytest.raises(KeyError), options["checkpoints"]:
        experiment.fit(on_step=crash, **options)
    assert_same(experiment.fit(**options), expected)
    for index in range(3):
        assert parts.curve(f"loss/member_{index}") == whole.curve(f"loss/member_{index}")


def test_a_member_that_diverges_stops_alone():
    experiment = Experiment(rates=(0.1, 0.2))
    weights = {name: p * math.nan for name, p in experiment.alone[1].params.items()}
    experiment.alone[1] = experiment.alone[1].replace(params=weights)
    with pytest.warns(RuntimeWarning, match="Member 1 of the sweep.*up to step 3"):
        states = experiment.fit(steps=7, max_skip_streak=3, on_evaluation=())
    assert states.step.tolist() == [7, 3]
    assert_close(fstep.member(states, 0), experiment.fit(0, steps=7, on_evaluation=()))
    stuck = pytest.raises(FloatingPointError, match=r"up to step 3,(.|\n)*batch\['x'\]")
    with stuck:
        states, data = fstep.stack(experiment.alone), [poisoned(batch_of())]
        fstep.fit(experiment.sweeps[0], states, data, steps=9, max_skip_streak=3)


def test_a_meter_keeps_each_member_apart_also_across_a_restart():
    def metrics():
        x = torch.rand(5, 3, dtype=torch.float64)
        kinds = {"mean": fstep.Mean(x[1], x[2]), "min": fstep.Min(x[3]), "sum": fstep.Sum(x[3])}
        return {"loss": x[0], "examples": torch.randint(1, 9, (3,)), "skipped": x[4] < 0.3, **kinds}

    steps, meter = [metrics() for _ in range(150)], fstep.Meter()
    for number, step in enumerate(steps):
        meter.add(step, time=0.5)
        if number == 140:
            saved, meter = json.loads(json.dumps(meter.state_dict())), fstep.Meter()
            meter.load_state_dict(saved)
    values = meter.read()
    assert values.pop("time") == 0.5
    for index in range(3):
        own = fstep.Meter()
        for step in steps:
            own.add(fstep.member(step, index))
        assert {k: float(v[index]) for k, v in values.items()} == pytest.approx(own.read())


def test_evaluate_gathers_each_members_outputs_from_one_graph(without_inductor):
    experiment = Experiment()
    model, states = experiment.step.binding.model, experiment.fit(steps=1)
    predict = fstep.make_eval_step(model, lambda m, b: (None, {"y": fstep.Output(m(b["x"]))}))
    sweep, data = fstep.compile(fstep.sweep(predict)), experiment.data
    gathered = fstep.evaluate(sweep, states, data, gather=True)["y"].tree
    alone = fstep.evaluate(predict, fstep.member(states, 1), data, gather=True)["y"].tree
    torch.testing.assert_close(gathered[1], alone)
    assert sweep.compilations == 1


def test_every_logger_has_a_curve_for_each_member(tmp_path, no_key_and_no_network):
    text = io.StringIO()
    loggers = [
        fstep.ConsoleLogger(stream=text),
        fstep.JsonLinesLogger(tmp_path / "log"),
        fstep.TensorBoardLogger(tmp_path / "events"),
        fstep.WandbLogger(project="tests", mode="offline"),
    ]
    Experiment().fit(loggers=loggers, steps=8)
    lines = list(map(json.loads, (tmp_path / "log").read_text().splitlines()))
    [file] = run_files(tmp_path)
    for index, steps in ((0, [2, 4, 6, 8]), (2, [2, 4, 6])):
        name = f"eval/loss/member_{index}"
        curve = {row["step"]: row[name] for row in lines if name in row}
        assert list(curve) == steps
        assert {row["step"]: row[name] for row in rows(file) if name in row} == curve
        events = EventAccumulator(str(tmp_path / "events" / f"member_{index}")).Reload()
        assert {e.step: e.value for e in events.Scalars("eval/loss")} == pytest.approx(curve)
    assert f" {curve[6]:.4g}]" in text.getvalue()
    assert " -]" in text.getvalue()
    assert lines[-1]["ranking"] in text.getvalue()


def test_a_ranking_puts_what_is_not_finite_last():
    states, scores = fstep.stack(Experiment().alone), {"f1": torch.tensor([math.nan, 0.25, 0.5])}
    ranking = fstep.rank_members(states, scores, by="f1", mode="max")
    assert ranking.order == [2, 1, 0]
    assert ranking.splitlines()[1].split() == ["1", "2", "0.5", "2", "-0.1"]
    with pytest.raises(ValueError, match="no score 'loss'"):
        fstep.rank_members(states, scores)


def test_mistakes_are_named(tmp_path):
    experiment = Experiment()
    with pytest.raises(ValueError, match="bad_steps keeps the steps of one run"):
        experiment.fit(bad_steps=fstep.BadSteps(tmp_path))
    with pytest.raises(ValueError, match=r"stacked.*fstep\.sweep"):
        fstep.fit(experiment.step, fstep.stack(experiment.alone), experiment.data, steps=1)
    experiment.alone[0] = experiment.alone[0].replace(step=4)
    with pytest.raises(ValueError, match="different steps"):
        experiment.fit()
