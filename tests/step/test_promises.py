import math
import pickle

import pytest
import torch
from hypothesis import given, strategies as st
from torch import nn

import fstep
from fstep.step.rng import seed_for
from tests.support import (
    assert_refused,
    assert_same,
    batch_of,
    batches,
    classify,
    full_chain,
    mlp,
    poisoned,
    snapshot,
    train,
)


def every_other(inner):
    return fstep.when(lambda flow: flow.state.step % 2 == 1, inner)


SCHEDULE = fstep.warmup_cosine(0.1, warmup_steps=1, total_steps=9, start=0.01)
CLIPS = [fstep.clip_by_global_norm(0.5), fstep.clip_by_value(SCHEDULE)]
OPTIMIZERS = [
    fstep.sgd(0.1),
    fstep.sgd(SCHEDULE, momentum=0.9, nesterov=True),
    fstep.adamw(fstep.hyper("lr", 0.1), amsgrad=True),
    every_other(fstep.adam(SCHEDULE)),
    fstep.partition(bias=("*.bias", fstep.sgd(0.1, momentum=0.5)), rest=("*", fstep.adamw())),
]
AVERAGES = [fstep.ema(0.9, warmup=True), every_other(fstep.ema(0.5, buffers="average", name="b"))]

chains = st.builds(
    lambda clips, optimizer, averages: fstep.chain(*clips, optimizer, *averages),
    st.lists(st.sampled_from(CLIPS), unique=True),
    st.sampled_from(OPTIMIZERS),
    st.lists(st.sampled_from(AVERAGES), unique=True),
)


def noisy_model():
    return mlp(nn.BatchNorm1d(8), nn.Dropout(0.5))


def scribbling_loss(model, batch, *, state):
    batch["x"] *= 2
    batch["extra"] = state.carry.add_(batch["x"].detach().sum())
    return classify(model, batch), {"carry": batch["extra"]}


def scribbling_step(transform, model=None, **options):
    return fstep.make_step(model or noisy_model(), scribbling_loss, transform, carry=0.0, **options)


@given(chains, st.integers(1, 3))
def test_any_chain_is_pure(transform, microbatches):
    model, batch = noisy_model(), batch_of()
    step = scribbling_step(transform, model, microbatches=microbatches)
    state = train(step, batches(1))

    def everything():
        return state, batch, dict(model.state_dict()), torch.get_rng_state()

    before = snapshot(everything())
    first = step(state, batch)
    assert_same(everything(), before)
    torch.rand(3)
    assert_same(step(state, batch), first)
    assert not any(leaf.requires_grad for leaf in fstep.tree.leaves(first))


@given(chains, st.sampled_from([math.nan, math.inf, -math.inf, 1e300]), st.integers(1, 3))
def test_a_poisoned_batch_changes_only_the_counters(transform, poison, microbatches):
    step = scribbling_step(
        fstep.chain(fstep.skip_nonfinite(), transform), microbatches=microbatches
    )
    state = train(step, batches(1))
    after, metrics = step(state, poisoned(batch_of(), poison))
    assert metrics["skipped"]
    assert_refused(after, state)


def test_a_guard_never_gives_up_and_the_schedule_waits():
    model, (first, second) = mlp(nn.BatchNorm1d(8)), batches(2)
    step = fstep.make_step(model, classify, full_chain())
    stuck = train(step, [first] + [poisoned(first)] * 120)
    assert (stuck.step, stuck.applied, stuck.skip_streak) == (121, 1, 120)
    assert_same(step(stuck, second)[0], train(step, [first, second]).replace(step=122))


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda m, _: m["w"].sum() + math.inf,
        lambda m, _: (m["w"] - 1).abs().sqrt().sum(),
        lambda m, _: m["w"].sum() * 1e20,
        lambda m, _: (m["w"].sum(), {"carry": m["w"].sum() / 0}),
    ],
    ids=["loss", "gradient", "square of gradient", "carry"],
)
def test_each_cause_alone_is_refused(loss_fn):
    step = fstep.make_step({"w": torch.ones(2)}, loss_fn, full_chain(), carry=0.0)
    assert_refused(train(step, [None]), step.init())


def test_a_non_finite_buffer_alone_is_refused():
    def loss(model, batch):
        model[1].running_var[0] = math.inf
        return classify(model, batch)

    step = fstep.make_step(noisy_model(), loss, full_chain())
    assert_refused(train(step, batches(1)), step.init())


@pytest.mark.parametrize("options", [{}, {"microbatches": 2}, {"precision": "fp16"}])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_step_reads_no_value_on_the_host(optimizer, options):
    def loss(model, batch):
        rows = fstep.Mean(model(batch["x"]).sum(), (batch["y"] > 0).sum())
        return {"a": classify(model, batch), "b": rows}, {"most": fstep.Max(batch["x"].max())}

    model = noisy_model().to("meta")
    transform = fstep.chain(fstep.skip_nonfinite(), *CLIPS, optimizer, *AVERAGES)
    step = fstep.make_step(model, loss, transform, **options)
    batch = fstep.tree.map(lambda leaf: leaf.to("meta"), batch_of())
    state, metrics = step(step.init(), batch)
    evaluated = fstep.make_eval_step(model, loss, weights="ema")(state, batch)
    assert all(leaf.is_meta for leaf in fstep.tree.leaves((state.params, metrics, evaluated)))
    assert state.step == 1


def test_a_resumed_run_ends_on_the_same_bits():
    data = batches(8)
    step = scribbling_step(full_chain(), microbatches=2)
    stored = pickle.dumps(train(step, data[:3]))
    torch.manual_seed(99)
    fresh = scribbling_step(full_chain(), microbatches=2)
    assert_same(train(fresh, data[3:], pickle.loads(stored)), train(step, data))


def test_draws_differ_by_seed_step_and_microbatch():
    def loss(model, batch):
        return model["w"].sum(), {"draw": fstep.Output(torch.rand(1))}

    step = fstep.make_step({"w": torch.ones(1)}, loss, fstep.sgd(), microbatches=2)
    states = [step.init(seed).replace(step=number) for seed in (0, 1, 2**32) for number in range(3)]
    draws = torch.cat([step(state, torch.ones(2))[1]["draw"].tree for state in states])
    assert len(set(draws.tolist())) == 18


def test_the_seeds_of_a_long_run_never_collide_in_their_low_bits():
    assert len({seed_for(0, step, 0) % 2**32 for step in range(300_000)}) == 300_000


def test_a_transform_draws_from_the_state_too():
    def update(flow, opt_state):
        return flow.replace(grads=fstep.tree.map(torch.randn_like, flow.grads)), opt_state

    noise = fstep.Transform("noise", lambda params, buffers: None, update)
    step = fstep.make_step(mlp(), classify, fstep.chain(noise, fstep.sgd()))
    data = batches(2)
    before = torch.get_rng_state()
    assert_same(train(step, data), train(step, data))
    assert_same(torch.get_rng_state(), before)


def test_the_module_is_restored_after_an_exception():
    shared = nn.Linear(8, 8)
    model = mlp(shared, shared)
    own = list(model.parameters())
    step = fstep.make_step(model, lambda m, batch: classify(m, batch) + 1 / 0, fstep.sgd())
    model.eval()
    with pytest.raises(ZeroDivisionError):
        step(step.init(), batch_of())
    assert all(a is b for a, b in zip(model.parameters(), own, strict=True))
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_step_trains_whatever_the_callers_grad_mode(context):
    step, data = fstep.make_step(mlp(), classify, full_chain()), batches(2)
    with context():
        state = train(step, data)
    assert_same(state, train(step, data))
