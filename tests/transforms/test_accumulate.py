import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fstep
from tests.support import (
    assert_close,
    assert_matches,
    assert_refused,
    batch_of,
    batches,
    classify,
    mlp,
    poisoned,
    torch_train,
    train,
)


def joined(parts):
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def in_windows(data, n):
    return [joined(data[start : start + n]) for start in range(0, len(data), n)]


def inner():
    rate = fstep.warmup_cosine(0.1, warmup_steps=1, total_steps=5, start=0.01)
    return fstep.chain(fstep.clip_by_global_norm(0.3), fstep.adamw(rate), fstep.ema(0.5))


def test_uneven_calls_equal_one_big_batch_in_torch():
    model, data = mlp(), [batch_of(size) for size in (1, 7, 3, 2, 2, 9)]
    step = fstep.make_step(model, classify, fstep.accumulate(3, fstep.adamw(0.1)))
    reference = torch_train(
        model, classify, in_windows(data, 3), lambda m: torch.optim.AdamW(m.parameters(), 0.1)
    )
    state = train(step, data)
    assert_matches(model, state, reference)
    assert (state.applied, state.opt_state["adamw"]["count"]) == (6, 2)


def masked(model, batch):
    total = F.cross_entropy(model(batch["x"]), batch["y"], reduction="sum")
    return fstep.Mean(total, (batch["y"] >= 0).sum())


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_mean_weighs_its_count_and_schedules_and_averages_count_updates(microbatches):
    model, data = mlp(), batches(6)
    data[0]["y"][:] = -100
    data[2]["y"][1:] = -100
    data[5]["y"][:] = -100
    step = fstep.make_step(model, masked, fstep.accumulate(2, inner()), microbatches=microbatches)
    state = train(step, data)
    expected = train(fstep.make_step(model, masked, inner()), in_windows(data, 2))
    assert_close(state.params, expected.params)
    assert_close({name: state.opt_state[name] for name in ("adamw", "ema")}, {**expected.opt_state})


def test_a_meter_sees_the_metrics_of_the_updates_only():
    model, data, found, wanted = mlp(), batches(4), fstep.Meter(), fstep.Meter()
    runs = [(fstep.accumulate(2, inner()), data, found), (inner(), in_windows(data, 2), wanted)]
    for transform, own, meter in runs:
        step = fstep.make_step(model, classify, transform)
        state = step.init()
        for batch in own:
            state, metrics = step(state, batch)
            meter.add(metrics)
    assert found.read() == pytest.approx(wanted.read())


def test_the_inner_transform_sees_the_windows_loss_and_count():
    def note(flow, opt_state):
        metrics = {"seen": flow.loss, "n": fstep.Sum(flow.count), "least": fstep.Min(flow.count)}
        return flow.replace(metrics=flow.metrics | metrics), opt_state

    model, data = mlp(), [batch_of(2), batch_of(5)]
    transform = fstep.chain(fstep.Transform("note", lambda p, b: None, note), fstep.sgd())
    step = fstep.make_step(model, classify, fstep.accumulate(2, transform))
    state, first = step(step.init(), data[0])
    second = step(state, data[1])[1]
    assert float(second["seen"]) == pytest.approx(classify(model, joined(data)).item())
    assert float(first["n"].merge(second["n"])) == float(first["least"].merge(second["least"])) == 7


PLACES = {
    "before": lambda guard: fstep.chain(guard, fstep.accumulate(2, inner())),
    "inside": lambda guard: fstep.accumulate(2, fstep.chain(guard, inner())),
    "after": lambda guard: fstep.chain(fstep.accumulate(2, inner()), guard),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("position", [0, 1])
def test_a_bad_batch_costs_only_itself_wherever_the_guard_is(place, position):
    model, data = mlp(), batches(4)
    step = fstep.make_step(model, classify, PLACES[place](fstep.skip_nonfinite()))
    before = train(step, data[:position])
    state, metrics = step(before, poisoned(data[0]))
    assert_refused(state, before)
    assert metrics["skipped/skip_nonfinite"]
    expected = train(fstep.make_step(model, classify, inner()), in_windows(data, 2))
    assert_close(train(step, data[position:], state).params, expected.params)


def test_a_guard_behind_a_clip_still_keeps_the_window_finite():
    guarded = fstep.chain(fstep.clip_by_value(1), fstep.skip_nonfinite(), fstep.sgd())
    model = {"w": torch.zeros(())}
    step = fstep.make_step(model, lambda m, x: m["w"].sqrt(), fstep.accumulate(2, guarded))
    state, metrics = step(step.init(), None)
    assert_refused(state, step.init())
    assert metrics["skipped/accumulate"]


def test_without_a_guard_a_nan_ends_with_its_window():
    transform = fstep.accumulate(2, fstep.chain(fstep.zero_nonfinite(), fstep.sgd(1.0)))
    step = fstep.make_step({"w": torch.zeros(())}, lambda m, x: m["w"] * x, transform)
    assert train(step, torch.tensor([torch.nan, 1, 2, 4])).params["w"] == -3


def test_an_fp16_overflow_changes_the_scale_within_a_window():
    transform = fstep.accumulate(2, fstep.sgd(1.0))
    model = nn.Linear(1, 1, bias=False)
    step = fstep.make_step(model, lambda m, x: m(x).float().mean() / 4, transform, precision="fp16")
    state = train(step, torch.tensor([1.0, 64, 2]).reshape(3, 1, 1))
    assert (state.applied, state.scaler["scale"]) == (2, 2**15)
    assert_close(state.params["weight"], model.weight.detach() - (1 + 2) / 2 / 4, 1e-6)


def test_half_precision_gradients_add_up_in_fp32():
    model = {"w": torch.zeros((), dtype=torch.bfloat16)}
    step = fstep.make_step(model, lambda m, x: m["w"] * x, fstep.accumulate(4, fstep.sgd(1.0)))
    assert train(step, torch.tensor([1024, 1, 1, -1024]).bfloat16()).params["w"] == -0.5


def test_groups_of_a_partition_have_their_own_windows():
    model, data = mlp(), batches(4)
    slow = fstep.accumulate(2, fstep.sgd(0.1, momentum=0.9))
    transform = fstep.partition(slow=("0.*", slow), fast=("*", fstep.sgd(0.2)))
    state = train(fstep.make_step(model, classify, transform), data)

    reference = copy.deepcopy(model)
    body = torch.optim.SGD(reference[0].parameters(), 0.1, momentum=0.9)
    head = torch.optim.SGD(reference[2].parameters(), 0.4)
    for number, batch in enumerate(data, 1):
        (classify(reference, batch) / 2).backward()
        for optimizer in [head] if number % 2 else [head, body]:
            optimizer.step()
            optimizer.zero_grad()
    assert_matches(model, state, reference)


@pytest.mark.parametrize("route", [lambda step: step, fstep.compile], ids=["eager", "compiled"])
def test_a_parameter_that_only_some_calls_reach(route, without_inductor):
    """Head "b" is reached early in a window, late in one, in none of its calls, and in both."""
    model = nn.ModuleDict({"a": nn.Linear(4, 3), "b": nn.Linear(4, 3)}).double()
    data = [batch_of() | {"a": h == "a"} for h in "ba" + "ab" + "aa" + "bb" + "ab"]

    def loss(model, batch):
        return classify(model["a" if batch["a"] else "b"], batch)

    transform = fstep.accumulate(2, fstep.chain(fstep.adamw(0.1, weight_decay=0.5), fstep.ema(0.5)))
    state = train(route(fstep.make_step(model, loss, transform)), data)

    average = {name: p.detach() for name, p in model.named_parameters()}
    reference = torch_train(
        model,
        lambda m, pair: (loss(m, pair[0]) + loss(m, pair[1])) / 2,
        list(zip(data[::2], data[1::2], strict=True)),
        lambda m: torch.optim.AdamW(m.parameters(), 0.1, weight_decay=0.5),
        after=lambda m: average.update({k: (average[k] + p) / 2 for k, p in m.named_parameters()}),
    )
    assert_matches(model, state, reference)
    assert_close({**state.opt_state["ema"]["params"]}, average)


def test_it_takes_over_the_state_of_a_run_without_it():
    model = mlp()
    state = train(fstep.make_step(model, classify, inner()), batches(3))
    step = fstep.make_step(model, classify, fstep.accumulate(2, inner()))
    assert train(step, batches(2), step.init(state=state)).opt_state["adamw"]["count"] == 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fstep.accumulate(0, fstep.sgd()), "n must be a whole number, 1 or more"),
        (lambda: fstep.accumulate(2, fstep.sgd), "Call the factory"),
        (lambda: PLACES["inside"](fstep.skip_spikes()), r"chain\(skip_spikes, accumulate"),
        (lambda: fstep.chain(fstep.accumulate(2, fstep.sgd()), fstep.clip_by_value(1)), "too late"),
        (lambda: fstep.accumulate(2, fstep.accumulate(2, fstep.sgd())), "used twice"),
        (
            lambda: fstep.chain(fstep.accumulate(2, fstep.clip_by_value(1)), fstep.sgd()),
            "The optimizer belongs inside",
        ),
    ],
)
def test_what_cannot_be_meant_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(fstep.make_step(mlp(), classify, make()), batches(1))
