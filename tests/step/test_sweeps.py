"""A member of a sweep is its solo run."""

import pytest
import torch
import torch.nn.functional as F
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
    poisoned,
    snapshot,
    train,
)

RATES = (0.1, 0.01, 0.03)


def chain():
    optimizer = fstep.adamw(fstep.hyper("lr", 0.1))
    return fstep.chain(
        fstep.skip_nonfinite(), fstep.clip_by_global_norm(1.0), optimizer, fstep.ema(0.9)
    )


def members(step):
    state = step.init()
    return [
        state.replace(
            hypers={"lr": lr},
            params=fstep.tree.map(lambda p: p + 0.1 * torch.randn_like(p), state.params),
            rng=seed,
        )
        for seed, lr in enumerate(RATES)
    ]


def stacked(batches):
    return fstep.tree.map(lambda *rows: torch.stack(rows), *batches)


@pytest.mark.parametrize("shared_batch", [True, False])
def test_members_equal_their_solo_runs(route, shared_batch):
    def loss(model, batch):
        logits = model(batch["x"])
        total = F.cross_entropy(logits, batch["y"], reduction="sum") * batch["weight"]
        return fstep.Mean(total, batch["y"].sum() + 1), {"logits": fstep.Output(logits)}

    model = mlp(nn.BatchNorm1d(8))
    model[0].bias.requires_grad_(False)
    step = fstep.make_step(model, loss, chain(), microbatches=1 if shared_batch else 2)
    solos = members(step)
    states, sweep = fstep.stack(solos), route(fstep.sweep(step, shared_batch=shared_batch))
    for number in range(3):
        own = [batch_of()] * 3 if shared_batch else batches(3)
        rest = {"weight": 1.5 + number, "source": "train"}
        states, metrics = sweep(states, (own[0] if shared_batch else stacked(own)) | rest)
        for index, batch in enumerate(own):
            solos[index], expected = step(solos[index], batch | rest)
            assert_close(fstep.member(states, index), solos[index])
            assert_close(fstep.member(metrics, index), expected)
    assert getattr(sweep, "compilations", 1) == 1
    assert states.frozen["0.bias"].data_ptr() == model[0].bias.data_ptr()
    step(fstep.member(states, -1), batch_of() | rest)


def test_a_member_that_diverges_skips_alone(route):
    step = fstep.make_step(mlp(), classify, chain())
    solos, own = members(step), batches(3)
    own[1] = poisoned(own[1])
    states, metrics = route(fstep.sweep(step, shared_batch=False))(fstep.stack(solos), stacked(own))
    assert metrics["skipped"].tolist() == [False, True, False]
    assert_refused(fstep.member(states, 1), solos[1])
    assert_close(fstep.member(states, 2), step(solos[2], own[2])[0])


def test_each_member_has_its_own_loss_scale():
    step = fstep.make_step(
        mlp().float(), lambda m, x: m(x).float().mean(), chain(), precision="fp16"
    )
    state = step.init()
    solos = [state.replace(scaler=state.scaler | {"scale": scale}) for scale in (2.0**30, 8.0)]
    states, metrics = fstep.sweep(step)(fstep.stack(solos), torch.randn(6, 4))
    assert metrics["skipped"].tolist() == [True, False]
    assert states.scaler["scale"].tolist() == [2.0**29, 8.0]


def test_dropout_differs_by_member_and_by_step_and_repeats(without_inductor):
    def loss(model, batch):
        mask = F.dropout(torch.ones(64) + 0 * model["w"])
        return (model["w"] * mask).sum(), {"mask": fstep.Output(mask)}

    step = fstep.make_step({"w": torch.ones(64)}, loss, fstep.sgd())
    sweep, first = fstep.sweep(step), fstep.stack(step.init(seed) for seed in range(2))
    generator = torch.get_rng_state()
    second, metrics = sweep(first, None)
    masks = metrics["mask"].tree
    assert not torch.equal(masks[0], masks[1])
    assert not torch.equal(masks, sweep(second, None)[1]["mask"].tree)
    assert_close(fstep.compile(sweep, fullgraph=True)(first, None), (second, metrics), 1e-6)
    assert torch.equal(generator, torch.get_rng_state())


def test_an_ensemble_may_differ_in_its_frozen_weights_and_is_evaluated_at_once(route):
    models = [mlp(), mlp()]
    for model in models:
        model[0].requires_grad_(False)
    steps = [fstep.make_step(model, classify, chain()) for model in models]
    data = batches(2)
    states = train(route(fstep.sweep(steps[0])), data, fstep.stack(s.init() for s in steps))
    eval_step = fstep.make_eval_step(models[0], classify, weights="ema")
    metrics = route(fstep.sweep(eval_step))(states, data[0])
    for index, step in enumerate(steps):
        solo = train(step, data)
        assert_close(fstep.member(states, index), solo)
        assert_close(fstep.member(metrics, index), eval_step(solo, data[0]))


def test_inductor_trains_a_sweep_in_place():
    step = fstep.make_step(nn.Linear(4, 3).double(), classify, chain())
    solos, data = members(step), [batch_of(), poisoned(batch_of()), batch_of()]
    first = fstep.stack(solos)
    address = first.params["weight"].data_ptr()
    sweep = fstep.compile(fstep.sweep(step), donate=True, fullgraph=True)
    states = train(sweep, data, first)
    assert (states.params["weight"].data_ptr(), sweep.compilations) == (address, 1)
    for index, solo in enumerate(solos):
        assert_close(fstep.member(states, index), train(step, data, solo))


def test_a_label_out_of_range_for_one_member_costs_no_state(without_inductor):
    step = fstep.make_step(mlp(), classify, chain())
    states, batch = fstep.stack(members(step)), stacked(batches(3))
    before = snapshot(states)
    batch["y"][2, 0] = 3
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        fstep.compile(fstep.sweep(step, shared_batch=False), donate=True)(states, batch)
    assert_same(states, before)


def test_a_sweep_resumes_exactly(tmp_path):
    model = mlp(nn.Dropout())
    model[0].requires_grad_(False)
    step = fstep.make_step(model, classify, chain())
    sweep, first, data = fstep.sweep(step), fstep.stack(members(step)), batches(4)
    with fstep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(train(sweep, data[:2], first))
    with fstep.Checkpointer(tmp_path) as checkpoints:
        assert_same(train(sweep, data[2:], checkpoints.resume(first)), train(sweep, data, first))


def test_a_loss_may_take_a_gradient_by_its_input(route):
    model, loss, make_batch = zoo.gradient_penalty()
    step, batch = fstep.make_step(model, loss, chain()), make_batch()
    solos = members(step)
    states, _ = route(fstep.sweep(step))(fstep.stack(solos), batch)
    assert_close(fstep.member(states, 1), step(solos[1], batch)[0])


def test_a_closed_over_teacher_leaves_no_history():
    teacher = mlp()
    step = fstep.make_step(mlp(), lambda m, b: F.mse_loss(m(b["x"]), teacher(b["x"])), chain())
    result = fstep.sweep(step)(fstep.stack(members(step)), batch_of())
    assert not any(leaf.requires_grad for leaf in fstep.tree.leaves(result))


def test_a_sweep_reads_no_value():
    step = fstep.make_step(mlp().to("meta"), classify, chain())
    batch = fstep.tree.map(lambda leaf: leaf.to("meta"), batch_of())
    states, _ = fstep.sweep(step)(fstep.stack([step.init()] * 2), batch)
    assert fstep.member(states, 1).params["0.weight"].shape == (8, 4)


def test_mistakes_are_named():
    step = fstep.make_step(mlp(), classify, chain())
    states = fstep.stack(members(step))
    with pytest.raises(ValueError, match=r"fstep\.stack"):
        fstep.sweep(step)(step.init(), batch_of())
    with pytest.raises(ValueError, match=r"fstep\.sweep"):
        step(states, batch_of())
    with pytest.raises(ValueError, match=r"batch\['x'\] is \[6, 4\].*3 members"):
        fstep.sweep(step, shared_batch=False)(states, batch_of())
    with pytest.raises(ValueError, match=r"hypers\['lr'\].*3 members"):
        fstep.sweep(step)(states.replace(hypers={"lr": torch.tensor(0.1)}), batch_of())
    with pytest.raises(ValueError, match=r"Member 1 .*hypers\['lr'\] is missing"):
        fstep.stack([step.init(), step.init().replace(hypers={})])
    with pytest.raises(IndexError, match="only 3"):
        fstep.member(states, 3)
    with pytest.raises(TypeError, match="Compile last"):
        fstep.sweep(fstep.compile(step))


def test_what_takes_one_run_says_so():
    step = fstep.make_step(mlp(), classify, chain())
    sweep, batch = fstep.sweep(step), poisoned(batch_of(4))
    states, metrics = sweep(fstep.stack([step.init(), step.init()]), batch)
    for call in (
        lambda: fstep.rewind(states, metrics),
        lambda: fstep.explain(sweep, states, batch),
        lambda: fstep.profile(sweep, states, batch),
    ):
        with pytest.raises(ValueError, match=r"stacked.*fstep\.member"):
            call()
    before = fstep.rewind(fstep.member(states, 1), fstep.member(metrics, 1))
    assert fstep.explain(sweep, before, batch).place == "batch"
