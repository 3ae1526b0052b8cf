"""A model of many buckets, whose weights and gradients travel while it runs."""

import contextlib
import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fstep
from fstep.compiler.memory.api import planned_peak
from fstep.distributed import ledger, transfers
from tests.parallel.common import (
    ROUTES,
    SHARDS,
    assert_identical_on_all_ranks,
    assert_like_one_process,
    masked,
    routed,
    share,
    shares,
    small_buckets,
)
from tests.parallel.ranks import mesh_of, on_ranks
from tests.parallel.test_models import SGD, by_hand
from tests.support import (
    assert_close,
    assert_matches,
    assert_refused,
    assert_same,
    batches,
    classify,
    full_chain,
    poisoned,
    snapshot,
    train,
)

WIDTH, DEPTH = 7, 4


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 11), nn.Linear(11, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Stack(nn.Module):
    def __init__(self, depth=DEPTH):
        super().__init__()
        self.first = nn.Linear(4, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(depth))
        self.last = nn.Linear(WIDTH, 5)
        self.double()

    def forward(self, x, order=None, call=lambda layer, x: layer(x)):
        x = self.first(x)
        for index in range(len(self.layers)) if order is None else order:
            x = call(self.layers[index], x)
        return self.last(x)


@contextlib.contextmanager
def recorded(*names):
    """The calls of these methods of the ledger, in order."""
    calls = []

    def noting(name, method):
        def call(self, *args):
            if not (name == "request" and args[-1] == ledger.DONE):
                calls.append(name)
            with torch.profiler.record_function(name):
                return method(self, *args)

        return call

    with contextlib.ExitStack() as stack:
        for name in names:
            method = noting(name, getattr(ledger.Ledger, name))
            stack.enter_context(mock.patch.object(ledger.Ledger, name, method))
        yield calls


def with_terms(model, batch):
    return {"tokens": masked(model, batch), "size": model.last.weight.square().mean()}


@pytest.mark.parametrize("shard", SHARDS)
@pytest.mark.parametrize(
    ("loss_fn", "microbatches", "route"),
    [(masked, 1, "compiled"), (masked, 3, "eager"), (with_terms, 2, "eager")],
)
@on_ranks(3)
@small_buckets()
def test_uneven_shares_train_as_one_process_does(loss_fn, microbatches, route, shard):
    step = fstep.make_step(Stack(), loss_fn, full_chain(), microbatches=microbatches)
    with recorded("start_reduce", "request") as calls:
        assert_like_one_process(step, batches(2), (2, 0, 4), route, shard=shard)
    assert len(calls) >= 2 * DEPTH
    assert "request" not in calls


@on_ranks(4)
@small_buckets()
def test_replicas_of_shards():
    step = fstep.make_step(Stack(), masked, full_chain())
    assert_like_one_process(step, batches(2), (1, 2, 0, 3), mesh=(2, 2), shard="params")


def with_options(**options):
    return lambda model, batch: F.cross_entropy(model(batch["x"], **options), batch["y"])


def checkpointed(use_reentrant, **options):
    return with_options(
        call=lambda layer, x: checkpoint(layer, x, use_reentrant=use_reentrant), **options
    )


def by_rank(*losses):
    return lambda model, batch: losses[dist.get_rank()](model, batch)


def twice(model, batch):
    return classify(model, batch) + model(batch["x"] + 1).square().mean()


def with_a_penalty(model, batch):
    x = batch["x"].requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return classify(model, batch) + slope.square().mean()


def reading_outside(model, batch):
    return classify(model, batch) + (model(batch["x"])[:, :4] @ model.first.weight.T).mean()


def with_a_teacher(model, batch):
    head = copy.deepcopy(model.layers[0].up)
    with torch.inference_mode():
        target = model(batch["x"] + 1) + head.weight.mean()
    return (model(batch["x"]) - target.clone()).square().mean()


class Adjoint(torch.autograd.Function):
    """Its backward takes gradients by the weights, and changes them."""

    @staticmethod
    def forward(ctx, layer, x, *weights):
        ctx.layer, ctx.x, ctx.weights = layer, x.detach(), weights
        return layer(x)

    @staticmethod
    def backward(ctx, cotangent):
        with torch.enable_grad():
            y = ctx.layer(x := ctx.x.requires_grad_())
        return None, *(0.5 * g for g in torch.autograd.grad(y, [x, *ctx.weights], cotangent))


def adjoint(layer, x):
    return Adjoint.apply(layer, x, *(p for p in layer.parameters() if p.requires_grad))


def writing(model, batch):
    with torch.no_grad():
        model.layers[0].up.weight[1:].clamp_(-0.2, 0.2)
    model.layers[1].up.weight.data = model.layers[1].up.weight.data * 0.9
    model.layers[2].down.weight.data.mul_(0.9)
    return classify(model, batch)


ON_SCHEDULE = {
    "layer drop": by_rank(with_options(order=[0, 3]), with_options(order=[1, 2])),
    "gradients inside the backward pass": with_options(call=adjoint),
    "checkpoints": checkpointed(use_reentrant=False),
    "reentrant checkpoints": checkpointed(use_reentrant=True),
}
OFF_SCHEDULE = {
    "called twice": twice,
    "twice on one rank": by_rank(classify, twice),
    "opposite orders": by_rank(with_options(order=[3, 2, 1, 0]), with_options(order=[1, 0, 2, 1])),
    "a reentrant layer twice": checkpointed(use_reentrant=True, order=[0, 1, 0]),
    "a gradient penalty": with_a_penalty,
    "read outside": reading_outside,
    "writes": writing,
    "inference mode": with_a_teacher,
}


@pytest.mark.parametrize("shard", [None, "params"])
@pytest.mark.parametrize("name", ON_SCHEDULE | OFF_SCHEDULE)
@on_ranks(2)
@small_buckets()
def test_any_way_through_the_model_and_either_route_on_a_rank(name, shard):
    model, loss_fn = Stack(), (ON_SCHEDULE | OFF_SCHEDULE)[name]
    model.layers[2].down.requires_grad_(False)
    data = shares(batches(2), (3, 3))
    step = fstep.make_step(model, loss_fn, fstep.sgd(**SGD), mesh=mesh_of(), shard=shard)
    is_compiled = dist.get_rank() and shard
    with recorded("request") as requests:
        state = train(routed(step, "compiled" if is_compiled else "eager"), data)
    assert_matches(model, state, by_hand(model, loss_fn, data))
    assert_identical_on_all_ranks(state)
    assert not (requests and name in ON_SCHEDULE)


@pytest.mark.parametrize("remat", [(), "layers.*"])
@on_ranks(2)
@small_buckets()
def test_eager_code_holds_the_weights_and_gradients_of_few_layers(remat):
    options = {"mesh": mesh_of(), "shard": "params", "remat": remat, "precision": "bf16"}
    step = fstep.make_step(Stack(12).float(), classify, fstep.sgd(), **options)
    state, wholes, most = step.init(), [], []
    wait_gather, weighted_rows = ledger.Ledger.wait_gather, transfers.weighted_rows

    def noted(tensors):
        wholes.extend(weakref.ref(x.untyped_storage()) for x in tensors if x.ndim)
        most.append(sum(whole() is not None for whole in wholes))
        return tensors

    gc.disable()
    with (
        mock.patch.object(ledger.Ledger, "wait_gather", lambda *a: noted(wait_gather(*a))),
        mock.patch.object(transfers, "weighted_rows", lambda g, *a: weighted_rows(noted(g), *a)),
    ):
        step(state, {"x": torch.randn(6, 4), "y": torch.randint(3, (6,))})
    gc.enable()
    assert len(wholes) >= 3 * 24
    assert max(most) <= 5
    assert not any(whole() for whole in wholes)


@pytest.mark.parametrize("shard", [None, "params"])
@on_ranks(2)
@small_buckets()
def test_a_nan_on_one_rank_skips_all_of_the_step(shard):
    step = fstep.make_step(Stack(), classify, full_chain(), mesh=mesh_of(), shard=shard)
    first, second = batches(2)
    state, _ = step(step.init(), share(first, (3, 3)))
    before = snapshot(fstep.unshard(state))
    state, _ = step(state, share(poisoned(second), (3, 3)))
    assert_refused(fstep.unshard(state), before)


@on_ranks(2)
@small_buckets()
def test_a_loss_scale_and_hooks_reach_gradients_that_leave_early():
    model = Stack().float()
    model.layers[0].up.weight.register_hook(lambda grad: grad * 3)
    model.layers[1].up.weight.register_post_accumulate_grad_hook(
        lambda p: p.grad.neg_() is p or None
    )
    step = fstep.make_step(
        model, lambda m, b: classify(m, b) / 64, fstep.sgd(6.4), precision="fp16"
    )
    data = [batch | {"x": batch["x"].float()} for batch in batches(4)]
    state = assert_like_one_process(step, data, (2, 4), shard="params", tolerance=2e-3)
    assert state.applied == 4


@on_ranks(2)
@small_buckets()
def test_writes_into_a_frozen_weight_last_from_one_microbatch_to_the_next():
    def loss_fn(model, batch):
        model.layers[0].up.weight.data.mul_(0.5)
        return classify(model, batch)

    model = Stack()
    frozen = model.layers[0].up.weight.requires_grad_(False)
    options = {"mesh": mesh_of(), "shard": "params", "microbatches": 3}
    state = train(fstep.make_step(model, loss_fn, fstep.sgd(), **options), batches(1))
    assert_same(fstep.unshard(state.frozen)["layers.0.up.weight"], frozen.detach() / 8)


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx, cotangent):
        return Summed.forward(ctx, cotangent.contiguous())


@on_ranks(2)
@small_buckets()
def test_gradients_do_not_meet_a_collective_of_the_loss():
    def loss_fn(model, batch):
        x = model.layers[1](model.first(batch["x"]))
        x = model.layers[0](Summed.apply(x)) if dist.get_rank() else Summed.apply(x)
        return model.last(model.layers[2 + dist.get_rank()](x)).square().mean()

    model, data = Stack(), shares(batches(2), (3, 3))
    state = train(fstep.make_step(model, loss_fn, fstep.sgd(**SGD), mesh=mesh_of()), data)
    assert_matches(model, state, by_hand(model, loss_fn, data))


@on_ranks(2)
@small_buckets()
def test_replicated_ranks_may_differ_in_their_microbatches():
    step, data = fstep.make_step(Stack(), masked, full_chain()), batches(2)
    meshed = step.replace(mesh=mesh_of())
    state = meshed.init()
    state = train(meshed.replace(microbatches=1 + dist.get_rank()), shares(data, (2, 4)), state)
    assert_close(state, train(step, data))


@pytest.mark.parametrize("route", ROUTES)
@on_ranks(2)
@small_buckets()
def test_evaluation_gathers_by_block_too(route):
    def loss_fn(model, batch):
        return classify(model, batch), {"head": fstep.Output(model.last.weight)}

    model, (first, second) = Stack(), batches(2)
    model.first.requires_grad_(False)
    step = fstep.make_step(model, classify, full_chain(), mesh=mesh_of(), shard="params")
    state, _ = step(step.init(), share(first, (3, 3)))
    evaluate = fstep.make_eval_step(copy.deepcopy(model), loss_fn, weights="ema")
    with recorded("start_gather") as gathers:
        metrics = routed(evaluate.replace(mesh=mesh_of()), route)(state, share(second, (2, 4)))
    expected = evaluate(fstep.unshard(state), second)
    assert_close(metrics["loss"], expected["loss"])
    assert_same(metrics["head"].tree, expected["head"].tree)
    assert len(gathers) >= DEPTH


@pytest.mark.parametrize(("shard", "inductor"), [(None, False), ("params", True)])
def test_compiled_code_computes_between_a_start_and_its_wait(shard, inductor, ranks):
    ranks(2).run(check_the_order, shard, inductor=inductor)


@small_buckets()
def check_the_order(shard):
    model, data = Stack(), shares(batches(2), (3, 3))
    for layer in model.layers:
        layer.up.bias = layer.down.bias = None
    step = fstep.make_step(model, classify, fstep.sgd(**SGD), mesh=mesh_of(), shard=shard)
    compiled = fstep.compile(step, donate=True, fullgraph=True, without="products")
    state, _ = compiled(step.init(), data[0])
    letters = {"start_gather": "G", "wait_gather": "g", "start_reduce": "R", "wait_reduce": "r"}
    with recorded(*letters), torch.profiler.profile(acc_events=True) as profile:
        state, _ = compiled(state, data[1])
    assert_matches(model, state, by_hand(model, classify, data))

    letters |= {"aten::mm": ".", "aten::addmm": "."}
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    order = "".join(letters.get(event.name, "") for event in events)
    for start, wait in ("Gg", "Rr") if shard else ("Rr",):
        starts, waits = ([at for at, x in enumerate(order) if x == each] for each in (start, wait))
        idle = [a for a, b in zip(starts, waits, strict=True) if "." not in order[a:b]]
        assert len(starts) >= 2 * DEPTH, order
        assert len(idle) <= 3, order  # At the ends of the passes there is nothing to compute.
        in_flight = max(order[:at].count(start) - order[:at].count(wait) for at in starts)
        assert in_flight <= 3 or not shard, order


@on_ranks(2)
def test_the_plan_of_a_step_holds_few_blocks_and_counts_what_is_sent():
    layers = [nn.Linear(1024, 1024, bias=False) for _ in range(24)]
    step = fstep.make_step(
        nn.Sequential(*layers), lambda m, x: m(x).sum(), fstep.sgd(), mesh=mesh_of(), shard="params"
    )
    state, x, layer = step.init(donate=True), torch.ones(2, 1024), 4 * 1024**2
    plan, sent, isend = planned_peak(step, state, x, donate=True), [], dist.isend
    with mock.patch.object(dist, "isend", lambda x, **to: sent.append(x.nbytes) or isend(x, **to)):
        step(state, x)
    assert plan.sent == pytest.approx(sum(sent), rel=1e-3)
    assert 24 * layer < plan.total < (24 + 5) * layer  # Half of the weights and of the gradients.
