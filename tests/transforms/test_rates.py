"""A rate for each parameter or entry, and gradients that reach it."""

from functools import partial

import pytest
import torch
from torch import nn

import fstep
from fstep.testing import check_transform
from tests.support import assert_close, assert_matches, batches, classify, mlp, torch_train, train

ELEMENTWISE = [
    *(partial(fstep.sgd, momentum=0.9, weight_decay=0.1), fstep.adamw, fstep.radam, fstep.nadam),
    *(fstep.rmsprop, fstep.adagrad, fstep.lion),
]
OTHERS = [fstep.lars, fstep.lamb, fstep.adafactor, fstep.soap]


def rates_for(model):
    return {k: 0.01 + 0.05 * torch.rand_like(p) for k, p in model.named_parameters()}


def test_a_rate_for_each_parameter_is_torchs_group_for_each():
    model, data = mlp(), batches()
    rates = {"0.weight": 0.1, "0.bias": 0.0, "2.weight": 0.02, "2.bias": 0.3}

    def grouped(model):
        return torch.optim.AdamW({"params": p, "lr": rates[k]} for k, p in model.named_parameters())

    reference = torch_train(model, classify, data, grouped)
    mixed = rates | {"0.weight": fstep.hyper("first", 0.1), "2.bias": fstep.constant_schedule(0.3)}
    for lr in (rates, fstep.hyper("lr", rates), mixed):
        assert_matches(
            model, train(fstep.make_step(model, classify, fstep.adamw(lr)), data), reference
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("make", ELEMENTWISE)
def test_each_entry_moves_as_it_would_alone(make, dtype):
    def trained(w, lr):
        step = fstep.make_step({"w": w}, lambda m, _: (m["w"].abs() ** 3).sum(), make(lr))
        return train(step, [None] * 3).params["w"]

    w, rates = torch.randn(2, dtype=dtype), torch.tensor([0.01, 0.2], dtype=torch.float64)
    alone = torch.stack([trained(x, rate) for x, rate in zip(w, rates.tolist(), strict=True)])
    assert_close(trained(w, {"w": rates}), alone, 1e-6)


@pytest.mark.parametrize("make", [*OTHERS, fstep.schedule_free_adamw])
def test_equal_rates_are_one_rate(make):
    model, data = mlp(), batches(3)
    rates = {
        k: torch.full_like(p, 0.05) if make in OTHERS else 0.05 for k, p in model.named_parameters()
    }
    assert_close(*(train(fstep.make_step(model, classify, make(x)), data) for x in (rates, 0.05)))


def test_the_contract(without_inductor):
    rates = {"0.weight": torch.rand(8, 1) / 10, "3.weight": torch.rand(3, 8) / 10}
    rates |= dict.fromkeys(["0.bias", "2.weight", "2.bias", "3.bias"], 0.01)
    optimizer = fstep.sgd(fstep.hyper("lr", rates), momentum=0.9, dampening=0.1)
    check_transform(fstep.reduce_on_plateau(optimizer, metric="loss", every=1, patience=0))


def test_a_rate_for_each_row_with_moments_in_8_bits(without_inductor):
    model, rates = {"w": torch.randn(64, 64).double()}, {"w": torch.rand(64, 1).double() / 10}
    optimizer = fstep.quantize_state(fstep.adamw(rates))
    step, data = fstep.make_step(model, lambda m, _: m["w"].square().sum(), optimizer), [None] * 2
    assert_close(train(fstep.compile(step, fullgraph=True), data), train(step, data))


@pytest.mark.parametrize("make", [fstep.sgd, fstep.adamw, fstep.lamb])
def test_gradients_reach_the_rates(make):
    model, data = mlp(), batches(3)
    rates, direction = rates_for(model), rates_for(model)
    step = fstep.make_step(model, classify, make(fstep.hyper("lr", rates)))
    first = step.init()

    def outcome(rates):
        return step(train(step, data[:2], first.replace(hypers={"lr": rates})), data[2])[1]["loss"]

    slopes = torch.func.grad(outcome)(rates)
    for name, rate in rates.items():
        above, below = (outcome(rates | {name: rate + h * direction[name]}) for h in (1e-5, -1e-5))
        assert_close((slopes[name] * direction[name]).sum(), (above - below) / 2e-5, 1e-8)
        assert slopes[name].any()


def test_a_compiled_step_learns_them_as_meta_sgd_does(without_inductor):
    model, (support, query) = nn.Linear(4, 3).double(), batches(2)
    rates = rates_for(model)
    inner = fstep.make_step(model, classify, fstep.sgd(fstep.hyper("lr", rates)))
    first = inner.init()

    def after_one_step(rates, task):
        state, _ = inner(first.replace(hypers={"lr": dict(rates)}), task[0])
        return inner(state, task[1])[1]["loss"]

    outer = fstep.make_step(rates, after_one_step, fstep.sgd(1.0))
    state, _ = fstep.compile(outer, fullgraph=True)(outer.init(), (support, query))

    before = torch.autograd.grad(classify(model, support), list(model.parameters()))
    with torch.no_grad():
        for p, rate, grad in zip(model.parameters(), rates.values(), before, strict=True):
            p -= rate * grad
    after = torch.autograd.grad(classify(model, query), list(model.parameters()))
    for (name, rate), a, b in zip(rates.items(), before, after, strict=True):
        assert_close(state.params[name], rate + a * b)


@pytest.mark.parametrize(
    ("make", "rates", "message"),
    [
        (fstep.sgd, {"v": 0.1}, "no rate for w"),
        (fstep.sgd, {"w": torch.ones(3, 1)}, "does not broadcast"),
        (fstep.sgd, {"w": -0.1}, "not negative"),
        (fstep.schedule_free_adamw, {"w": torch.ones(3)}, "not for each entry"),
    ],
)
def test_rates_that_do_not_fit_are_refused(make, rates, message):
    with pytest.raises(ValueError, match=message):
        train(fstep.make_step({"w": torch.ones(3)}, lambda m, _: m["w"].sum(), make(rates)), [None])
