import pytest
import torch
from torch import nn

import fstep
from tests import zoo
from tests.support import (
    assert_close,
    assert_refused,
    assert_same,
    batch_of,
    batches,
    classify,
    mlp,
    train,
)


def step_of(*transforms, model=None):
    return fstep.make_step(model or mlp(), classify, fstep.chain(*transforms))


def stateless(update, **options):
    return fstep.Transform("mine", lambda params, buffers: None, update, **options)


def test_states_are_kept_by_name_whatever_surrounds_them():
    model = mlp()
    state = train(step_of(fstep.adamw(), fstep.ema(), model=model), batches())
    wrapped = fstep.when(lambda flow: flow.state.step >= 0, fstep.chain(fstep.ema()))
    longer = step_of(
        fstep.skip_nonfinite(), fstep.clip_by_value(1), fstep.adamw(), wrapped, model=model
    )
    assert list(longer.init().opt_state) == ["adamw", "ema"]
    assert longer(state, batch_of())[0].opt_state["ema"]["count"] == 5


@pytest.mark.parametrize(
    "make",
    [
        lambda: fstep.chain(fstep.adamw(), fstep.clip_by_global_norm(1)),
        lambda: fstep.chain(fstep.ema(), fstep.sgd()),
        lambda: fstep.chain(fstep.partition(rest=("*", fstep.sgd())), fstep.clip_by_value(1)),
        lambda: fstep.chain(fstep.when(lambda flow: True, fstep.ema()), fstep.chain(fstep.sgd())),
    ],
)
def test_an_order_that_cannot_be_meant_is_refused(make):
    with pytest.raises(ValueError, match="comes after"):
        make()


def test_a_name_used_twice_is_refused():
    with pytest.raises(ValueError, match=r"'ema' is used twice.*name="):
        fstep.chain(fstep.ema(0.9), fstep.chain(fstep.ema(0.99)))
    assert list(step_of(fstep.ema(0.9), fstep.ema(name="slow")).init().opt_state) == ["ema", "slow"]


def test_labels_name_a_partitions_state_and_metrics():
    body = fstep.chain(fstep.clip_by_global_norm(1), fstep.adamw(0.5))
    step = step_of(fstep.partition(body=("0.*", body), head=("*", fstep.sgd(0.25))))
    state, metrics = step(step.init(), batch_of())
    assert list(state.opt_state["body"]["adamw"]["exp_avg"]) == ["0.weight", "0.bias"]
    assert (metrics["lr/body"], metrics["lr/head"]) == (0.5, 0.25)
    assert set(metrics) == {"loss", "examples", "skipped", "lr/body", "lr/head", "grad_norm/body"}


def test_a_metric_reported_twice_keeps_both_values():
    step = step_of(fstep.clip_by_global_norm(0.01), fstep.clip_by_global_norm(9, name="after"))
    metrics = step(step.init(), batch_of())[1]
    assert metrics["grad_norm"] > 0.1
    assert metrics["grad_norm/after"].item() == pytest.approx(0.01, rel=1e-4)


@pytest.mark.parametrize(
    ("selectors", "message"),
    [
        (("0.*", "2.weight"), r"no group selects 2\.bias"),
        (("encoder.*", "*"), r"'encoder\.\*' matches no.*0\.weight"),
        (("*", "2.*"), "narrower selector first"),
    ],
)
def test_a_partition_that_does_not_cover_the_model_is_refused(selectors, message):
    first, second = ((selector, fstep.sgd()) for selector in selectors)
    with pytest.raises(ValueError, match=message):
        step_of(fstep.partition(first=first, second=second))


@pytest.mark.parametrize(
    "selector", ["out.weight", ["emb.weight"], lambda name, p: name == "out.weight"]
)
def test_a_selector_finds_a_tied_weight_by_any_name(selector):
    model, _, make_batch = zoo.tied_weights()
    step = step_of(
        fstep.partition(tied=(selector, fstep.sgd(0)), rest=("*", fstep.sgd(1))), model=model
    )
    state = train(step, [make_batch()])
    assert_same(state.params["emb.weight"], model.emb.weight.detach())
    assert not torch.equal(state.params["out.bias"], model.out.bias)


def test_when_runs_on_some_calls_and_refuses_none():
    model, data = mlp(), batches(6)
    sometimes = fstep.when(lambda flow: flow.state.step % 3 == 0, fstep.adam(0.1))
    state = train(step_of(sometimes, model=model), data)
    expected = train(step_of(fstep.adam(0.1), model=model), data[::3])
    assert_same((state.params, state.opt_state), (expected.params, expected.opt_state))
    assert (state.applied, state.skip_streak) == (6, 0)


def test_a_users_guard_rolls_back_every_transform():
    guard = stateless(
        lambda flow, opt_state: (flow.replace(accept=flow.accept & (flow.loss < 0)), opt_state)
    )
    step = step_of(fstep.adam(), fstep.ema(), guard, model=mlp(nn.BatchNorm1d(8)))
    assert_refused(step(step.init(), batch_of())[0], step.init())


def test_a_users_optimizer_with_state_and_a_hyper():
    rate = fstep.hyper("rate", 0.1)

    def update(flow, velocity):
        velocity = fstep.tree.map(lambda v, g: 0.9 * v + g, velocity, flow.grads)
        params = {k: p - flow.resolve(rate) * velocity[k] for k, p in flow.params.items()}
        return flow.replace(params=params), velocity

    def init(params, buffers):
        return {name: torch.zeros_like(p) for name, p in params.items()}

    model, data = mlp(), batches()
    mine = fstep.Transform("mine", init, update, "optimizer", hypers=[rate])
    expected = train(step_of(fstep.sgd(0.1, momentum=0.9), model=model), data)
    assert_close(train(step_of(mine, model=model), data).params, expected.params)


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda flow, opt_state: flow, r"must return \(flow, own_state\)"),
        (lambda flow, opt_state: (flow, flow.loss), "its init returned None"),
        (lambda flow, opt_state: (flow.replace(accept=True), opt_state), "0-d bool"),
        (lambda flow, opt_state: (flow.replace(state=None), opt_state), "cannot set 'state'"),
        (
            lambda flow, opt_state: (
                flow.replace(params=flow.params | {"0.bias": flow.loss}),
                opt_state,
            ),
            r"state.params\['0.bias'\] was float64\[8\]",
        ),
    ],
)
def test_a_faulty_transform_is_named(update, message):
    step = step_of(stateless(update))
    with pytest.raises((TypeError, ValueError), match=message):
        step(step.init(), batch_of())
