import json
import math
import random
import weakref
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fstep
from fstep import Max, Mean, Meter, Min, Output, Sum
from fstep.loop.meter import STEPS_PER_FOLD

NAN = math.nan
# Short windows are reduced on the host, and long ones on the device.
both_routes = pytest.mark.parametrize("repeats", [1, STEPS_PER_FOLD + 1])


def read(*steps, repeats=1):
    meter = Meter()
    for metrics in steps * repeats:
        meter.add(metrics)
    return meter.read()


def random_steps(count, seed, device="cpu"):
    """Steps of every kind of metric, some skipped and full of NaNs, with names that come and go."""
    rng = random.Random(seed)
    for _ in range(count):
        skipped = rng.random() < 0.2

        def number(skipped=skipped):
            bad = rng.choice([NAN, math.inf, -math.inf, 1e30])
            return torch.tensor(bad if skipped else rng.uniform(-1, 3), device=device)

        metrics = {
            "loss": number(),
            "mean": Mean(number(), torch.tensor(rng.randrange(4), device=device)),
            "tokens": Sum(torch.tensor(rng.randrange(10**9), device=device)),
            "low": Min(number()),
            "high": Max(number()),
        }
        yield {name: metric for name, metric in metrics.items() if rng.random() < 0.8} | {
            "examples": torch.tensor(rng.randint(1, 50), device=device),
            "skipped": torch.tensor(skipped, device=device),
        }


def in_fractions(steps):
    def each(name):
        return [(s[name], int(s["examples"])) for s in steps if name in s and not s["skipped"]]

    means = [mean for mean, _ in each("mean") if mean.count]
    return {
        "loss": sum(Fraction(float(loss)) * n for loss, n in each("loss"))
        / sum(n for _, n in each("loss")),
        "mean": sum(Fraction(float(m.total)) for m in means) / sum(int(m.count) for m in means),
        "tokens": sum(int(tokens.value) for tokens, _ in each("tokens")),
        "low": min(float(low) for low, _ in each("low")),
        "high": max(float(high) for high, _ in each("high")),
        "examples": sum(int(step["examples"]) for step in steps),
        "skipped": sum(bool(step["skipped"]) for step in steps),
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("count", [20, STEPS_PER_FOLD, 3 * STEPS_PER_FOLD + 7])
def test_equals_exact_arithmetic(count, device):
    steps = list(random_steps(count, seed=count, device=device))
    values, expected = read(*steps), in_fractions(steps)
    assert values == pytest.approx({k: float(v) for k, v in expected.items()}, rel=1e-13)
    assert values["tokens"] == expected["tokens"]
    assert all(type(value) is float for value in values.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_narrow_floats_neither_stall_nor_overflow(dtype):
    big, one = (torch.tensor(value, dtype=dtype) for value in (2.0**15, 1.0))
    values = read(*[{"sum": Sum(big)}] * 600, *[{"sum": Sum(one)}] * 299)
    assert values == {"sum": 600 * 2**15 + 299}


@both_routes
def test_an_integer_is_not_rounded_to_the_float_beside_it(repeats):
    mixed = [torch.tensor(2**24 + 1), torch.tensor(1.0, dtype=torch.bfloat16), 1, np.float32(1)]
    assert read(*({"n": Sum(n)} for n in mixed), repeats=repeats) == {"n": (2**24 + 4) * repeats}


@both_routes
def test_a_window_of_skipped_steps_has_no_averages(repeats):
    nan = torch.tensor(NAN)
    step = {"a": nan, "b": Mean(nan, 2), "c": Min(nan), "d": Max(nan), "e": Sum(nan)}
    values = read(step | {"examples": 4, "skipped": torch.tensor(True)}, repeats=repeats)
    expected = dict.fromkeys("abcd", NAN) | {"e": 0, "examples": 4 * repeats, "skipped": repeats}
    assert values == pytest.approx(expected, nan_ok=True)


@both_routes
def test_a_nan_in_an_accepted_step_is_not_hidden(repeats):
    steps = [{"a": x, "b": Min(x), "c": Max(x), "d": Sum(x)} for x in torch.tensor([1, NAN, 2])]
    assert all(map(math.isnan, read(*steps, repeats=repeats).values()))


@both_routes
def test_a_count_of_zero_adds_nothing_and_alone_is_nan(repeats):
    empty = Mean(torch.tensor(NAN), torch.tensor(0))
    values = read({"a": empty, "b": empty}, {"a": Mean(3.0, 0.5), "b": empty}, repeats=repeats)
    assert values == pytest.approx({"a": 6.0, "b": NAN}, nan_ok=True)


@both_routes
def test_host_values(repeats):
    meter = Meter()
    for _ in range(repeats):
        meter.add({"examples": 9, "skipped": False}, time=1.0, read=Sum(5), derived=2, top=Max(1))
        meter.add({"examples": 1, "skipped": True}, time=3.0, read=Sum(5), derived=NAN, top=Max(7))
    values = meter.read()
    assert (values["time"], values["derived"], values["top"]) == (2.0, 2.0, 7.0)
    assert values["read"] == 10 * repeats


def test_a_host_value_may_be_overwritten_later():
    meter, leaf = Meter(), torch.tensor(1.0)
    meter.add({}, value=leaf)
    leaf.fill_(100)
    assert meter.read() == {"value": 1.0}


@both_routes
def test_a_name_may_be_bare_in_one_step_and_a_mean_in_the_next(repeats):
    values = read({"a": 1.0, "examples": 3}, {"a": Mean(5.0, 1), "examples": 9}, repeats=repeats)
    assert values["a"] == 2.0


def test_a_real_run_with_a_bad_batch():
    model = nn.Linear(1, 1)
    transform = fstep.chain(fstep.skip_nonfinite(), fstep.clip_by_global_norm(1), fstep.sgd(0.0))
    step = fstep.make_step(model, lambda model, x: model(x).square().mean(), transform)
    state, meter, data = step.init(), Meter(), torch.linspace(-1, 2, 9)[:, None]
    for batch in (data[:7], torch.full((3, 1), NAN), data[7:]):
        state, metrics = step(state, batch)
        meter.add(metrics)
    values = meter.read()
    assert values["loss"] == pytest.approx(model(data).square().mean().item())
    assert (values["skipped"], values["examples"]) == (1, 12)
    assert math.isfinite(values["grad_norm"])


def test_reading_changes_nothing_and_reset_starts_a_window():
    steps, meter = list(random_steps(STEPS_PER_FOLD + 20, seed=1)), Meter()
    for index, step in enumerate(steps):
        meter.add(step)
        if index % 10 == 0:
            meter.read()
    assert meter.read() == read(*steps)
    meter.reset()
    assert meter.read() == {}
    meter.add({"loss": Sum(2)})
    assert meter.read() == {"loss": 2.0}


@pytest.mark.parametrize("stop", [0, 1, 50, STEPS_PER_FOLD, STEPS_PER_FOLD + 9, 300])
def test_a_resumed_window_ends_on_the_same_bits(stop):
    whole, resumed = Meter(), Meter()
    for index, step in enumerate(random_steps(300, seed=2)):
        whole.add(step, time=1 / (index + 3))
        if index < stop:
            resumed.add(step, time=1 / (index + 3))
    saved, resumed = json.dumps(resumed.state_dict()), Meter()
    resumed.add({"stale": 1.0})
    resumed.load_state_dict(json.loads(saved))
    for index, step in list(enumerate(random_steps(300, seed=2)))[stop:]:
        resumed.add(step, time=1 / (index + 3))
    assert list(resumed.read().items()) == list(whole.read().items())


def test_adding_reads_no_value():
    meter = Meter()
    meter.add({"loss": 1.0, "examples": 2, "skipped": False}, time=0.5)
    meter.load_state_dict(meter.state_dict())  # Numbers from a checkpoint meet the device's.
    for step in random_steps(2 * STEPS_PER_FOLD + 1, seed=3, device="meta"):
        meter.add(step, time=0.5, n=Sum(1))
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        meter.read()


def test_adding_runs_no_torch_op_until_it_folds():
    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    seen, meter, steps = [], Meter(), list(random_steps(STEPS_PER_FOLD, seed=4))
    with Ops():
        for step in steps[:-1]:
            meter.add(step, time=0.5)
        assert not seen
        meter.add(steps[-1])
    assert seen
    assert torch.ops.aten._local_scalar_dense.default not in seen


def test_memory_is_bounded_if_it_is_never_read():
    meter, alive = Meter(), weakref.WeakSet()
    for index in range(5 * STEPS_PER_FOLD + 3):
        alive.add(loss := torch.tensor(1.0))
        meter.add({"loss": loss, f"task{index % 5}": 1.0})
    assert len(alive) < STEPS_PER_FOLD


def test_it_keeps_no_output_no_graph_and_no_large_base():
    meter, logits, activation = Meter(), torch.ones(4), torch.ones(4)
    large = np.ones(10_000)
    loss = (torch.ones(4, requires_grad=True) * activation).sum()
    meter.add({"out": Output(logits), "loss": loss, "first": torch.from_numpy(large)[0]})
    references = [weakref.ref(each) for each in (logits, activation, large)]
    del logits, activation, large, loss
    assert [reference() is None for reference in references] == [True] * 3
    assert meter.read() == {"loss": 4.0, "first": 1.0}


@pytest.mark.parametrize(
    ("metrics", "own", "error", "message"),
    [
        ({"loss": 9.0, "x": torch.ones(3)}, {}, TypeError, r"'x' must be one .* float32\[3\]"),
        ({"loss": 9.0, "x": torch.tensor(1j)}, {}, TypeError, "'x' must be one real"),
        ({"loss": 9.0}, {"note": "text"}, TypeError, "'note' must be one"),
        ({"new": 1.0, "loss": Max(9.0)}, {}, TypeError, "'loss' is a max .* was a mean"),
        ({"loss": 9.0}, {"loss": 1.0}, ValueError, "'loss' is a metric of the step"),
        (("state", {"loss": 9.0}), {}, TypeError, "state, metrics = step"),
    ],
)
def test_bad_input_is_named_and_leaves_the_meter_as_it_was(metrics, own, error, message):
    meter = Meter()
    meter.add({"loss": 1.0})
    with pytest.raises(error, match=message):
        meter.add(metrics, **own)
    assert meter.read() == {"loss": 1.0}


def test_foreign_saved_data_is_refused():
    with pytest.raises(ValueError, match=r"Meter\.state_dict"):
        Meter().load_state_dict({"meter": {}})
