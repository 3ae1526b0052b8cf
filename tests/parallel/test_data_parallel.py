"""N ranks against one process on the joined batch."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fstep
from fstep.distributed.collectives import CollectiveCounter
from fstep.parallel import reduction
from tests.parallel.common import (
    ROUTES,
    SHARDS,
    assert_identical_on_all_ranks,
    assert_like_one_process,
    assert_same_metrics,
    masked,
    routed,
    share,
    shares,
    trained,
)
from tests.parallel.ranks import mesh_of, on_ranks
from tests.support import (
    assert_close,
    assert_matches,
    assert_refused,
    assert_same,
    batch_of,
    batches,
    classify,
    full_chain,
    mlp,
    poisoned,
    snapshot,
    torch_train,
    train,
)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("sizes", [(3, 3), (5, 1), (0, 6), (1, 2, 3), (4, 0, 2)])
@on_ranks(lambda sizes, **_: len(sizes))
def test_ranks_train_as_plain_torch_does_on_the_joined_batch(sizes, route):
    model, data = mlp(), batches()
    transform = fstep.chain(fstep.clip_by_global_norm(0.1), fstep.adamw(0.01))
    state = trained(fstep.make_step(model, classify, transform, mesh=mesh_of()), data, sizes, route)
    reference = torch_train(
        model,
        classify,
        data,
        lambda m: torch.optim.AdamW(m.parameters(), 0.01),
        before=lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.1),
    )
    assert_matches(model, state, reference)
    assert_identical_on_all_ranks(state)


@pytest.mark.parametrize("shard", SHARDS)
@on_ranks(2, inductor=True)
def test_inductor_keeps_ranks_identical_though_their_graphs_differ(shard):
    step = fstep.make_step(mlp(nn.LayerNorm(8)), masked, full_chain())
    assert_like_one_process(step, batches(), (4, 2), "compiled", shard=shard)


def with_every_metric(model, batch):
    logits = model(batch["x"])
    losses = F.cross_entropy(logits, batch["y"], reduction="none")
    terms = {"tokens": masked(model, batch), "plain": losses.mean()}
    return terms, {
        "accuracy": (logits.argmax(1) == batch["y"]).double().mean(),
        "positive": fstep.Mean(logits[:, 1].relu().sum(), (logits[:, 1] > 0).sum()),
        "large": fstep.Sum(batch["y"].sum() * (2**40 + 1)),
        "least": fstep.Min(losses.min()),
        "most": fstep.Max(batch["y"].max() - 7),
        "logits": fstep.Output(logits),
    }


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("loss_fn", [masked, with_every_metric])
@on_ranks(3)
def test_tokens_terms_and_metrics_are_weighted_exactly(loss_fn, microbatches, route):
    data = batches(3, size=7)
    data[1]["y"][:2] = 0  # Rank 0 has examples, and no token.
    step = fstep.make_step(mlp(), loss_fn, full_chain())
    assert_like_one_process(step, data, (2, 0, 5), route, microbatches=microbatches)


@on_ranks(3)
def test_many_ranks_gather_their_reports_apart_from_the_gradients():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reduction, "MOST_RANKS_IN_A_BUCKET", 2)
        step = fstep.make_step(mlp(), with_every_metric, full_chain())
        assert_like_one_process(step, batches(2), (1, 2, 3), shard="params")


@on_ranks(2)
def test_counts_do_not_round_beside_half_precision_gradients():
    def loss_fn(model, x):
        return fstep.Mean((model["w"] * x).sum(), len(x)), {"n": fstep.Sum(len(x) * 2**25 + 1)}

    model = {"w": torch.ones(4, dtype=torch.bfloat16)}
    with pytest.warns(UserWarning, match="half precision"):
        step = fstep.make_step(model, loss_fn, fstep.sgd(0.5), mesh=mesh_of())
    state, metrics = step(step.init(), torch.ones(301 if dist.get_rank() else 2, 4).bfloat16())
    assert (int(metrics["loss"].count), int(metrics["n"].value)) == (303, 303 * 2**25 + 2)
    assert_same(state.params["w"], torch.full((4,), 0.5, dtype=torch.bfloat16))


@on_ranks(2)
def test_no_rank_has_an_example():
    step = fstep.make_step(mlp(), classify, fstep.sgd(0.1), mesh=mesh_of())
    state, metrics = step(first := step.init(), batch_of(0))
    assert_same(state.params, first.params)
    assert (float(metrics["loss"]), int(metrics["examples"])) == (0, 0)


@pytest.mark.parametrize("route", ROUTES)
@on_ranks(2)
def test_outputs_and_carry_stay_with_their_rank(route):
    def loss_fn(model, batch, *, state):
        logits = model(batch["x"])
        return logits.mean(), {"x": fstep.Output(batch["x"]), "carry": state.carry + len(logits)}

    batch = batch_of(5)
    step = routed(fstep.make_step(mlp(), loss_fn, full_chain(), carry=0, mesh=mesh_of()), route)
    state, metrics = step(step.init(), share(batch, (5, 0)))
    assert int(state.carry) == len(metrics["x"].tree) == (5, 0)[dist.get_rank()]
    assert_same(fstep.gather(metrics["x"]).tree, batch["x"])


@pytest.mark.parametrize("route", ROUTES)
@on_ranks(2)
def test_a_parameter_that_one_rank_does_not_reach(route):
    def loss_fn(model, x):
        return (model["a" if dist.get_rank() else "b"] * x).mean()

    model = {name: torch.zeros(()) for name in "abc"}
    step = routed(fstep.make_step(model, loss_fn, fstep.sgd(1.0), mesh=mesh_of()), route)
    state, _ = step(step.init(), torch.ones(3 if dist.get_rank() else 1))
    assert {k: float(p) for k, p in state.params.items()} == {"a": -0.75, "b": -0.25, "c": 0}


@on_ranks(2)
def test_one_rank_may_fall_back_while_the_other_is_compiled():
    def loss_fn(model, batch):
        scale = 2 if dist.get_rank() and batch["x"].sum() > 1e9 else 1
        return classify(model, batch) * scale

    model, data = mlp(nn.BatchNorm1d(8)), batches()
    step = fstep.make_step(model, loss_fn, full_chain(), mesh=mesh_of(), shard="params")
    with warnings.catch_warnings(record=True, action="always") as caught:
        state = train(fstep.compile(step, donate=True), shares(data, (4, 2)))
    assert [w.category for w in caught] == [fstep.FallbackWarning] * dist.get_rank()
    assert_close(fstep.unshard(state), fstep.unshard(trained(step, data, (4, 2))))
    assert_identical_on_all_ranks(state)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("microbatches", [1, 3])
@on_ranks(2)
def test_a_step_is_one_collective(microbatches, route):
    model = mlp(nn.BatchNorm1d(8))
    step = fstep.make_step(model, masked, full_chain(), microbatches=microbatches, mesh=mesh_of())
    step = routed(step, route)
    state, before = step.init(), CollectiveCounter.calls
    train(step, batches(2), state)
    assert CollectiveCounter.calls - before == 2


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("shard", SHARDS)
@on_ranks(3)
def test_a_nan_on_one_rank_skips_the_step_on_all(shard, route):
    model = mlp(nn.BatchNorm1d(8))
    step = routed(
        fstep.make_step(model, classify, full_chain(), mesh=mesh_of(), shard=shard), route
    )
    state = train(step, batches(1))
    before = snapshot(fstep.unshard(state))
    state, metrics = step(state, poisoned(batch_of()) if dist.get_rank() == 1 else batch_of())
    assert metrics["skipped"]
    assert_refused(fstep.unshard(state), before)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("cause", ["guard", "carry"])
@on_ranks(2)
def test_a_refusal_that_only_one_rank_sees_holds_for_all(cause, route):
    def guard(flow, opt_state):
        return flow.replace(accept=flow.accept & (dist.get_rank() == 0)), opt_state

    def loss_fn(model, batch):
        is_bad = cause == "carry" and dist.get_rank() == 1
        return classify(model, batch), {"carry": torch.tensor(torch.nan if is_bad else 1.0)}

    first = fstep.Transform("own", lambda *_: None, guard) if cause == "guard" else None
    transform = fstep.chain(first or fstep.skip_nonfinite(), fstep.adam(0.1))
    step = fstep.make_step(mlp(), loss_fn, transform, carry=torch.zeros(()), mesh=mesh_of())
    state, metrics = routed(step, route)(step.init(), batch_of())
    assert metrics["skipped"]
    assert_refused(state, step.init())


@pytest.mark.parametrize("shard", [None, "params"])
@on_ranks(2)
def test_an_overflow_on_one_rank_lowers_the_loss_scale_on_all(shard):
    def loss_fn(model, x):
        return model(x).float().mean()

    options = {"precision": "fp16", "mesh": mesh_of(), "shard": shard}
    step = fstep.make_step(nn.Linear(4, 4), loss_fn, fstep.sgd(0.1), **options)
    first = step.init()
    state, metrics = step(first, torch.full((8, 4), 1e4 if dist.get_rank() else 1e-3))
    assert metrics["skipped"]
    assert state.scaler["scale"] == first.scaler["scale"] / 2
    state, metrics = step(state, torch.full((8, 4), 1e-3))
    assert not metrics["skipped"]
    assert_identical_on_all_ranks(state)


@pytest.mark.parametrize("route", ROUTES)
@on_ranks(2)
def test_dropout_differs_by_rank_and_a_transforms_noise_does_not(route):
    def loss_fn(model, x):
        kept = F.dropout(x)
        return (model["w"] * kept).mean(), {"kept": fstep.Output(kept[None])}

    transform = fstep.chain(fstep.add_noise(1.0), fstep.sgd(0.1))
    step = routed(fstep.make_step({"w": torch.ones(64)}, loss_fn, transform, mesh=mesh_of()), route)
    state, metrics = step(step.init(), torch.ones(64))
    assert not torch.equal(*fstep.gather(metrics["kept"]).tree)
    assert_identical_on_all_ranks(state)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("shard", [None, "params"])
@pytest.mark.parametrize("method", ["sam", "private"])
@on_ranks(3)
def test_other_ways_to_gradients_see_the_joined_batch(method, shard, route):
    gradients = {
        "sam": fstep.sam(0.1, adaptive=True),
        "private": fstep.clip_per_example(0.5, noise_multiplier=1.0, expected_batch_size=5),
    }[method]
    step = fstep.make_step(mlp(), classify, full_chain(), gradients=gradients)
    assert_like_one_process(step, batches(2), (2, 0, 4), route, shard=shard)


@on_ranks(2)
def test_taps_measure_the_joined_batch():
    def largest(x):
        return fstep.Max(x.abs().max())

    taps = [fstep.tap("0", largest), fstep.tap("0", largest, of="grads")]
    step = fstep.make_step(mlp(), classify, fstep.sgd(0.1), taps=taps)
    assert_like_one_process(step, batches(2), (4, 2))
    assert_like_one_process(step, batches(2), (0, 6))


@on_ranks(2)
def test_two_steps_over_one_state_compile_as_one_function():
    model, data = mlp(), batches()

    def both(**options):
        first = fstep.make_step(model, classify, fstep.adam(0.1), freeze="0.*", **options)
        second = fstep.make_step(model, masked, fstep.sgd(0.1, momentum=0.9), **options)
        return lambda s, b: second(first(s, b)[0], b), second.init(state=first.init())

    step, state = both(mesh=mesh_of(), shard="params")
    state = train(routed(step, "compiled"), shares(data, (3, 3)), state)
    step, expected = both()
    assert_close(fstep.unshard(state), train(step, data, expected))


@on_ranks(2)
def test_torch_compile_runs_the_step_eagerly_and_says_so():
    step, batch = fstep.make_step(mlp(), classify, full_chain(), mesh=mesh_of()), batch_of()
    with pytest.warns(UserWarning, match="a step with a mesh"):
        state, _ = torch.compile(step, backend="eager")(step.init(), batch)
    assert_same(state, step(step.init(), batch)[0])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("shard", [None, "params"])
@on_ranks(3)
def test_an_evaluation_step_reduces_its_metrics(shard, route):
    model, batch = mlp(), batch_of()
    step = fstep.make_step(model, classify, full_chain(), mesh=mesh_of(), shard=shard)
    state = train(step, batches(2))
    eval_step = fstep.make_eval_step(model, with_every_metric, weights="ema")
    metrics = routed(eval_step.replace(mesh=mesh_of()), route)(state, share(batch, (1, 0, 5)))
    expected = eval_step(fstep.unshard(state), batch)
    assert_same_metrics(metrics, expected)
    assert_close(fstep.gather(metrics["logits"]).tree, expected["logits"].tree)


@on_ranks(2)
def test_init_takes_the_weights_and_the_seed_of_rank_0():
    def made(seed):
        torch.manual_seed(seed)
        model = mlp(nn.BatchNorm1d(8))
        model[0].weight.requires_grad_(False)
        model[1].running_mean.normal_()
        return model

    model = made(dist.get_rank())
    untouched = copy.deepcopy(model)
    state = fstep.make_step(model, classify, full_chain(), mesh=mesh_of()).init(7 + dist.get_rank())
    assert_same(state, fstep.make_step(made(0), classify, full_chain()).init(7))
    assert_same(dict(model.state_dict()), dict(untouched.state_dict()))
    is_shared = state.frozen["0.weight"].data_ptr() == model[0].weight.data_ptr()
    assert is_shared == (dist.get_rank() == 0)


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ("model", r"params\['1.weight'\] is absent on rank 0"),
        ("rate", r"lr=0.1\) on rank 0, and .*lr=0.2\) on rank 1"),
        ("chain", "transform is .* on rank 0, and .*clip_by_value"),
        ("freeze", "what is trained"),
        ("shard", "shard is None on rank 0, and 'params' on rank 1"),
    ],
)
@on_ranks(2)
def test_init_finds_ranks_that_differ(difference, message):
    def differs(what):
        return dist.get_rank() == 1 and difference == what

    model = mlp(nn.LayerNorm(8)) if differs("model") else mlp(nn.Identity())
    transform = fstep.sgd(0.2 if differs("rate") else 0.1)
    transform = fstep.chain(fstep.clip_by_value(1.0), transform) if differs("chain") else transform
    options = {
        "freeze": "0.*" if differs("freeze") else (),
        "shard": "params" if differs("shard") else None,
    }
    with pytest.raises(ValueError, match=message):
        fstep.make_step(model, classify, transform, mesh=mesh_of(), **options).init()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("fault", ["metric", "step", "hyper", "term"])
@on_ranks(2)
def test_ranks_that_fall_out_of_step_raise(fault, route):
    def loss_fn(model, batch):
        if fault == "term":
            return {"a": masked(model, batch), f"b{dist.get_rank()}": masked(model, batch)}
        return classify(model, batch), {
            "only": 1.0
        } if fault == "metric" and dist.get_rank() else {}

    step = fstep.make_step(mlp(), loss_fn, fstep.sgd(fstep.hyper("lr", 0.1)), mesh=mesh_of())
    changes = {"step": {"applied": 1}, "hyper": {"hypers": {"lr": 0.05}}}.get(fault, {})
    state = step.init().replace(**changes if dist.get_rank() else {})
    with pytest.raises(fstep.RankError, match="different"):
        routed(step, route)(state, batch_of())


@on_ranks(2)
def test_what_a_mesh_cannot_serve_is_refused():
    def make(model=None, **options):
        return fstep.make_step(
            model or mlp(), classify, fstep.sgd(), **{"mesh": mesh_of()} | options
        )

    with pytest.raises(TypeError, match="DeviceMesh"):
        make(mesh=2)
    with pytest.raises(ValueError, match="every rank, in order"):
        make(mesh=mesh_of(1, 1, 2))
    with pytest.raises(ValueError, match="shard must be"):
        make(shard=True)
    with pytest.raises(ValueError, match="max_norm"):
        make(nn.Embedding(3, 3, max_norm=1.0))
    with fstep.alone(), pytest.raises(ValueError, match="outside alone"):
        make()
    step = make()
    state = step.init()
    with pytest.raises(ValueError, match="mesh=None"):
        torch.func.grad(lambda x: step(state, batch_of() | {"x": x})[1]["loss"])(batch_of()["x"])
