import json
import math

import numpy as np
import pytest
import torch

import fstep
from tests.support import assert_refused, train


def step_of(*guards):
    """Its gradient is the batch, and so is its loss."""
    model = {"w": torch.ones((), dtype=torch.float64)}
    return fstep.make_step(model, lambda m, x: m["w"] * x, fstep.chain(*guards, fstep.sgd(0.0)))


def numbers(values):
    return torch.tensor(values, dtype=torch.float64)


def refused(step, values):
    state, found = step.init(), []
    for number, x in enumerate(numbers(values)):
        before = state
        state, metrics = step(state, x)
        if metrics["skipped"]:
            assert_refused(state, before)
            found.append(number)
    return found


def test_a_norm_above_the_limit_or_not_finite_is_refused():
    assert refused(step_of(fstep.skip_above_norm(2)), [2, -3, math.nan, 0, math.inf]) == [1, 2, 4]
    assert refused(step_of(fstep.skip_above_norm(math.inf)), [1e100, math.inf]) == [1]


@pytest.mark.parametrize(("order", "skipped"), [(1, True), (2, False), ("inf", False)])
def test_the_order_of_the_norm(order, skipped):
    guard = fstep.skip_above_norm(6, order)
    step = fstep.make_step({"w": torch.ones(2)}, lambda m, x: m["w"] @ x, guard)
    assert step(step.init(), torch.tensor([3.0, 4.0]))[1]["skipped"] == skipped


STEADY = [1.0, 1.2, 0.8, 1.1, 0.9]


def test_the_statistics_are_a_weighted_mean_and_variance_of_what_was_accepted():
    values = [*STEADY, 1.3, 0.7]
    step = step_of(fstep.skip_spikes(decay=0.75, warmup_steps=3))
    own = train(step, numbers([*values[:5], 100, *values[5:]])).opt_state["skip_spikes"]
    weights = [0.75**3 / 4] * 4 + [0.25 * 0.75**2, 0.25 * 0.75, 0.25]
    mean = np.average(values, weights=weights)
    assert own["mean"].item() == pytest.approx(mean)
    variance = np.average((np.array(values) - mean) ** 2, weights=weights)
    assert own["variance"].item() == pytest.approx(variance)


def test_a_spike_begins_at_so_many_standard_deviations():
    step, edge = step_of(fstep.skip_spikes(3, warmup_steps=5)), np.mean(STEADY) + 3 * np.std(STEADY)
    assert refused(step, [*STEADY, edge + 1e-6, edge - 1e-6]) == [5]


def test_a_shift_for_good_is_accepted_and_then_guarded_in_its_turn():
    step = step_of(fstep.skip_spikes(warmup_steps=5, patience=3))
    high = [50 * x for x in STEADY]
    assert refused(step, [*STEADY, *high, *high, 500, 50]) == [5, 6, 7, 15]


def test_another_steps_updates_do_not_keep_it_locked():
    step = step_of(fstep.skip_spikes(warmup_steps=5, patience=3))
    other, state, skipped = step_of(), step.init(), []
    for x in numbers([*STEADY, 50, 50, 50, 50, 50]):
        state, metrics = step(other(state, x)[0], x)
        skipped.append(bool(metrics["skipped"]))
    assert skipped[5:] == [True, True, True, False, False]


def test_patience_never_lets_a_non_finite_value_in():
    step = step_of(fstep.skip_spikes(warmup_steps=5, patience=1))
    values = [math.nan, *STEADY, math.nan, math.inf, math.inf, 1e200, 1.0]
    assert refused(step, values) == [0, 6, 7, 8, 9]


def test_the_loss_may_be_negative_and_a_drop_is_no_spike():
    step = step_of(fstep.skip_spikes(of="loss", warmup_steps=5))
    assert refused(step, [*(-x for x in STEADY), 1.0, -100]) == [5]


def test_a_steady_value_may_rise_a_little():
    assert refused(step_of(fstep.skip_spikes(warmup_steps=3)), [1, 1, 1, 1.001, 2]) == [4]


def test_a_batch_that_counts_for_nothing_is_not_a_sample():
    model, guard = {"w": torch.ones(())}, fstep.skip_spikes()
    step = fstep.make_step(model, lambda m, n: fstep.Mean(3 * m["w"] * n, n), guard)
    own = train(step, torch.tensor([0, 2, 0, 2])).opt_state["skip_spikes"]
    assert (own["samples"], own["mean"], own["variance"]) == (2, 3, 0)


GUARDS = (fstep.skip_nonfinite(), fstep.skip_above_norm(100), fstep.skip_spikes(warmup_steps=5))
TROUBLE = [*STEADY, math.nan, 1, 500, 500, 1, 50, 50, 50, 1]
COUNTS = {"skipped/skip_nonfinite": 1, "skipped/skip_above_norm": 2, "skipped/skip_spikes": 3}


def test_a_meter_adds_up_each_guards_refusals_also_across_a_fold_and_a_save():
    step, meter = step_of(*GUARDS), fstep.Meter()
    state, rows = step.init(), []
    for x in numbers(TROUBLE):
        state, metrics = step(state, x)
        rows.append(metrics)
    for metrics in rows * 10:
        meter.add(metrics)
    resumed = fstep.Meter()
    resumed.load_state_dict(json.loads(json.dumps(meter.state_dict())))
    for read in (meter.read(), resumed.read()):
        assert {name: read[name] / 10 for name in COUNTS} == COUNTS
        assert (read["skipped"], read["loss"]) == (60, pytest.approx(1))


def test_fit_logs_the_refusals(tmp_path, without_inductor):
    step, path = fstep.compile(step_of(*GUARDS), donate=True), tmp_path / "log.jsonl"
    loader = [x.clone() for x in numbers(TROUBLE)]
    fstep.fit(step, step.init(), loader, epochs=1, loggers=fstep.JsonLinesLogger(path))
    row = json.loads(path.read_text())
    assert {name: row[name] for name in COUNTS} == COUNTS


def test_a_guard_that_does_not_run_reports_no_refusal():
    step = step_of(fstep.when(lambda flow: flow.state.step > 0, fstep.skip_above_norm(1)))
    state, first = step(step.init(), numbers(5))
    second = step(state, numbers(5))[1]
    assert [bool(m["skipped/skip_above_norm"]) for m in (first, second)] == [False, True]


def test_a_guard_in_a_partition_refuses_the_whole_call_under_its_label():
    groups = {key: (key, fstep.chain(fstep.skip_above_norm(2), fstep.sgd())) for key in "ab"}
    model = {"a": torch.ones(()), "b": torch.ones(())}
    step = fstep.make_step(model, lambda m, x: m["a"] + 3 * m["b"], fstep.partition(**groups))
    state, metrics = step(step.init(), None)
    assert_refused(state, step.init())
    meter = fstep.Meter()
    meter.add(metrics)
    assert [meter.read()[f"skipped/skip_above_norm/{key}"] for key in "ab"] == [0, 1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fstep.skip_above_norm(0), "max_norm must be above 0"),
        (lambda: fstep.skip_spikes(of="grads"), 'of must be "grad_norm" or "loss"'),
        (
            lambda: fstep.skip_spikes(warmup_steps=1),
            "warmup_steps must be a whole number, 2 or",
        ),
        (lambda: fstep.skip_spikes(patience=2.5), "patience must be a whole number"),
        (lambda: fstep.skip_spikes(decay=0), "decay must be above 0"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("kind", [lambda x: x, fstep.Max, lambda x: fstep.Mean(x, 1)])
def test_skip_nonfinite_can_watch_metrics(kind):
    def loss_fn(model, x):
        return model["w"], {"loss/watched": kind(x), "other": torch.nan, "x": fstep.Output(x)}

    def skips(x, **options):
        transform = fstep.chain(fstep.skip_nonfinite(**options), fstep.sgd())
        step = fstep.make_step({"w": torch.ones(())}, loss_fn, transform)
        return bool(step(step.init(), torch.tensor(x))[1]["skipped"])

    assert skips(torch.nan, metrics="loss/*")
    assert not skips(1.0, metrics="loss/*")
    assert not skips(torch.nan)
    with pytest.raises(ValueError, match="matches nothing"):
        skips(1.0, metrics="los/*")


def doubled(g):
    g.mul_(2)


def doubled_unseen(g):
    g.data.mul_(2)


@pytest.mark.parametrize(
    ("write", "by_hand"), [(doubled, False), (doubled, True), (doubled_unseen, False)]
)
def test_a_clip_takes_the_guards_norm_only_if_the_gradients_are_as_they_were(write, by_hand):
    guard, clip = fstep.skip_nonfinite(), fstep.clip_by_global_norm(1.0)

    def update(flow, opt_state):
        flow = guard.update(flow, None)[0] if by_hand else flow
        write(flow.grads["w"])
        return clip.update(flow, None) if by_hand else (flow, None)

    own = fstep.Transform("own", lambda params, buffers: None, update)
    transform = own if by_hand else fstep.chain(guard, own, clip)
    step = fstep.make_step({"w": torch.zeros(2)}, lambda m, x: m["w"] @ x, transform)
    assert step(step.init(), torch.tensor([3.0, 4.0]))[1]["grad_norm"] == 10
