"""Hypers, schedules, half precision and the ranges of arguments."""

import math

import pytest
import torch
from torch import nn

import fstep
from tests.support import assert_close, batches, classify, mlp, train


def chain_of(number):
    return fstep.chain(
        fstep.clip_by_value(number(0.1)),
        fstep.clip_by_global_norm(number(0.2)),
        fstep.adamw(
            number(0.01),
            betas=(number(0.8), number(0.9)),
            eps=number(1e-4),
            weight_decay=number(0.3),
        ),
        fstep.sgd(number(0.02), momentum=number(0.5), dampening=number(0.25)),
        fstep.ema(number(0.7)),
    )


@pytest.mark.parametrize(
    "number",
    [lambda x: fstep.hyper(str(x), x), lambda x: lambda count: x + 0 * count.double()],
    ids=["hyper", "schedule"],
)
def test_any_number_may_be_a_hyper_or_a_schedule(number):
    model, data = mlp(), batches()
    state, expected = (
        train(fstep.make_step(model, classify, chain_of(n)), data) for n in (number, float)
    )
    assert_close(
        (state.params, state.opt_state["ema"]), (expected.params, expected.opt_state["ema"])
    )


def test_hypers_do_not_widen_a_scalar_parameter():
    transform = fstep.adam(fstep.hyper("lr", 0.25), weight_decay=fstep.hyper("decay", 0.1))
    weight = train(
        fstep.make_step({"w": torch.ones(())}, lambda m, _: m["w"], transform), [0]
    ).params["w"]
    assert (weight.dtype, weight.item()) == (torch.float32, pytest.approx(0.75))


def test_a_hyper_inside_a_schedule_is_read_from_the_state():
    schedule = fstep.warmup_cosine(fstep.hyper("peak", 1.0), warmup_steps=0, total_steps=9)
    step = fstep.make_step(mlp(), classify, fstep.sgd(schedule))
    assert step(step.init().replace(hypers={"peak": 0.3}), batches()[0])[1]["lr"] == 0.3


def test_one_hyper_with_two_values_is_refused():
    transform = fstep.sgd(fstep.hyper("x", 0.1), momentum=fstep.hyper("x", 0.9))
    with pytest.raises(ValueError, match="'x' is declared as both"):
        fstep.make_step(mlp(), classify, transform)


def test_ema_warm_up_lets_go_of_the_initial_weights():
    transform = fstep.chain(fstep.sgd(1), fstep.ema(0.999, warmup=True))
    step = fstep.make_step(
        {"w": torch.zeros((), dtype=torch.float64)}, lambda m, _: -m["w"], transform
    )
    expected = 0
    for n in range(20):
        expected += (1 - (1 + n) / (10 + n)) * (n + 1 - expected)
    assert train(step, range(20)).opt_state["ema"]["params"]["w"].item() == pytest.approx(expected)


def test_an_average_of_an_infinite_buffer_stays_infinite():
    model = mlp()
    model.mask = nn.Buffer(torch.tensor([0, -math.inf]))
    transform = fstep.chain(fstep.skip_nonfinite(), fstep.sgd(), fstep.ema(buffers="average"))
    state = train(fstep.make_step(model, classify, transform), batches())
    assert state.applied == 4
    assert fstep.state_dict(model, state, weights="ema")["mask"].tolist() == [0, -math.inf]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_moments_and_averages_of_half_weights_move(dtype):
    transform = fstep.chain(fstep.adam(0.25), fstep.ema(0.9999))
    model = {"w": torch.ones(2, dtype=dtype)}
    state = train(fstep.make_step(model, lambda m, _: m["w"].sum() / 1024, transform), range(4))
    assert (
        state.params["w"].dtype == fstep.state_dict(model, state, weights="ema")["w"].dtype == dtype
    )
    second_moment = state.opt_state["adam"]["exp_avg_sq"]["w"]
    assert second_moment[0].item() == pytest.approx((1 - 0.999**4) / 1024**2, rel=1e-4, abs=0)
    assert 1 - state.opt_state["ema"]["params"]["w"][0].item() == pytest.approx(2.5e-4, rel=1e-2)


def test_a_finite_update_does_not_overflow_fp16_weights():
    transform = fstep.chain(fstep.skip_nonfinite(), fstep.sgd(1))
    step = fstep.make_step(
        {"w": torch.tensor(6e4).half()}, lambda m, _: -6e4 * m["w"].float(), transform
    )
    assert train(step, [None]).params["w"] == 65504


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fstep.adamw(-1e-3), "adamw: lr must be.*not negative.*-0.001"),
        (lambda: fstep.sgd(math.nan), "lr must be"),
        (lambda: fstep.sgd(fstep.hyper("lr", -1)), "lr must be"),
        (lambda: fstep.adam(mlp().parameters()), "Parameters are not passed here"),
        (lambda: fstep.adam(betas=(0.9, 1.0)), r"betas\[1\] must be"),
        (lambda: fstep.sgd(nesterov=True), "needs a momentum"),
        (lambda: fstep.ema(1.5), "decay must be from 0 to 1"),
        (lambda: fstep.ema(buffers="copy"), "buffers must be"),
        (lambda: fstep.clip_by_global_norm(-1), "max_norm must be"),
        (lambda: fstep.warmup_cosine(-1, warmup_steps=1, total_steps=2), "peak must be"),
        (lambda: fstep.warmup_cosine(1, warmup_steps=3, total_steps=2), "includes warmup_steps"),
        (lambda: fstep.chain(fstep.skip_nonfinite), r"Call the factory: skip_nonfinite\("),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
