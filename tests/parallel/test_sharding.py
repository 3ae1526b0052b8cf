"""A split state trains as a whole one does, whatever the transform."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fstep
from fstep.distributed.collectives import CollectiveCounter
from fstep.distributed.sharding import local_part
from tests.parallel.common import ROUTES, assert_like_one_process, routed, share, shares, trained
from tests.parallel.ranks import mesh_of, on_ranks
from tests.support import (
    assert_close,
    assert_matches,
    assert_same,
    batches,
    classify,
    full_chain,
    mlp,
    snapshot,
    torch_train,
    train,
)
from tests.transforms.library import OTHERS


def by_hand(flow, opt_state):
    """Operations that no rule for rows covers: they need the whole tensor."""
    grads = {
        name: g.flip(0).cumsum(0) / g.flatten().median().abs().add(1) + g.mean(0) - opt_state[name]
        for name, g in flow.grads.items()
    }
    spread = sum(g.std() for g in flow.grads.values() if g.numel() > 1)
    flow = flow.replace(grads=grads, metrics=flow.metrics | {"spread": spread})
    return flow, {name: g.clone().mul_(0.1) for name, g in grads.items()}


OPTIMIZERS = [
    *(make(0.01) for make in (fstep.adafactor, fstep.adagrad, fstep.adam, fstep.adamw, fstep.lamb)),
    *(make(0.01) for make in (fstep.lars, fstep.lion, fstep.nadam, fstep.radam, fstep.rmsprop)),
    fstep.schedule_free_adamw(0.01),
    fstep.lookahead(fstep.sgd(0.1, momentum=0.9), every=2),
    fstep.partition(body=("0.weight", fstep.muon(0.01)), rest=("*", fstep.adamw(0.01))),
    fstep.from_torch(torch.optim.Adamax, lr=0.01),
    fstep.chain(
        fstep.Transform("by_hand", lambda p, _: fstep.tree.map(torch.zeros_like, p), by_hand),
        fstep.sgd(0.1),
    ),
]


def with_an_optimizer(transform):
    stages = {part.stage for part in fstep.core.transform.walk(transform)}
    if "optimizer" in stages:
        return transform
    parts = [transform, fstep.sgd(0.1, momentum=0.5)]
    return fstep.chain(*(parts[::-1] if "average" in stages else parts))


EVERYTHING = [*OPTIMIZERS, *map(with_an_optimizer, OTHERS)]


@pytest.mark.parametrize("index", range(len(EVERYTHING)), ids=list(map(repr, EVERYTHING)))
@on_ranks(3)
def test_transforms_are_unchanged(index):
    # Of 4 rows, the third rank has none. 2 rows are not split at all.
    model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 2), nn.Linear(2, 4)).double()
    step, data = fstep.make_step(model, classify, EVERYTHING[index]), batches(4)
    tolerance = 1e-2 if "muon" in repr(step) else 1e-9  # It iterates in bf16.
    routes = [("optimizer", "eager"), ("params", "compiled")]
    for shard, route in routes if index % 2 else [("params", "eager"), ("optimizer", "compiled")]:
        assert_like_one_process(step, data, (1, 2, 3), route, shard=shard, tolerance=tolerance)


@pytest.mark.parametrize("shard", ["optimizer", "params"])
@pytest.mark.parametrize("shape", [(2,), (2, 2), (1, 2), (2, 1)])
@on_ranks(lambda shape, **_: torch.Size(shape).numel())
def test_each_rank_holds_its_rows_and_trains_as_torch_does(shape, shard):
    model, data = mlp(), batches(size=8)
    step = fstep.make_step(model, classify, fstep.adamw(0.01), mesh=mesh_of(*shape), shard=shard)
    size = dist.get_world_size()
    state = trained(step, data, [8 // size] * size, "compiled")
    reference = torch_train(
        model, classify, data, lambda m: torch.optim.AdamW(m.parameters(), 0.01)
    )
    assert_matches(model, state, reference)

    def rows(leaf):
        part = local_part(leaf)
        assert part.untyped_storage().nbytes() == part.nbytes  # No view that keeps the whole.
        return len(part)

    leaves = [leaf for leaf in fstep.tree.leaves(state.opt_state) if leaf.shape == (8, 4)]
    assert list(map(rows, leaves)) == [8 // shape[-1]] * 2
    assert rows(state.params["0.weight"]) == (8 // shape[-1] if shard == "params" else 8)
    if shape[-1] > 1:
        assert_same(leaves[0].full_tensor(), fstep.unshard(leaves[0]))  # DTensor's own reading.
        assert "on this rank" in repr(state)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("shard", ["optimizer", "params"])
@on_ranks(2)
def test_the_collectives_do_not_grow_with_the_model(shard, route):
    model = mlp(*(nn.Linear(8, 8) for _ in range(4)))
    options = {"mesh": mesh_of(), "shard": shard, "microbatches": 2}
    step = routed(fstep.make_step(model, classify, full_chain(), **options), route)
    state, before = step.init(), CollectiveCounter.calls
    train(step, batches(1), state)
    assert CollectiveCounter.calls - before == 3  # The gradients, their norms, and the parameters.


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("shard", ["optimizer", "params"])
@on_ranks(2)
def test_awkward_weights(shard, route):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(2, 4, 2).to(memory_format=torch.channels_last)
            self.first, self.tied = nn.Linear(4, 4), nn.Linear(4, 4)
            self.tied.weight = self.first.weight
            self.first.bias.requires_grad_(False)
            self.scale = nn.Parameter(torch.tensor(2.0))

        def forward(self, x):
            with torch.no_grad():
                self.tied.bias.clamp_(-0.1, 0.1)
            x = self.conv(torch.cat([x, x.sin()], 1).view(-1, 2, 2, 2)).flatten(1)
            return self.tied(self.first(x).tanh()) * self.scale

    transform = fstep.chain(fstep.sgd(0.1, momentum=0.9), fstep.ema(0.5))
    step = fstep.make_step(Model().double(), classify, transform, freeze="conv.bias")
    state = assert_like_one_process(step, batches(3), (2, 4), route, shard=shard)
    assert local_part(state.params["conv.weight"]).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("route", ROUTES)
@on_ranks(2)
def test_a_loss_can_take_a_split_average_for_its_teacher(route):
    def loss_fn(model, batch, *, state):
        with fstep.bind(model, state, weights="ema") as teacher:
            target = teacher(batch["x"] + 1)
        return (model(batch["x"]) - target).square().mean()

    step = fstep.make_step(mlp(), loss_fn, full_chain())
    assert_like_one_process(step, batches(3), (2, 4), route, shard="params")


@on_ranks(2)
def test_a_state_moves_between_ways_of_splitting():
    step, data = fstep.make_step(mlp(), classify, full_chain()), batches(4)
    state = step.init()
    for shard, batch in zip(["params", "optimizer", None, "params"], data, strict=True):
        meshed = step.replace(mesh=mesh_of(), shard=shard)
        with pytest.raises(ValueError, match=r"step.init\(state=state\)"):
            meshed(state, batch)
        state, _ = meshed(meshed.init(state=state), share(batch, (3, 3)))
    for use in (step, fstep.make_eval_step(mlp(), classify), lambda s, _: step.init(state=s)):
        with pytest.raises(ValueError, match="unshard"):
            use(state, data[0])
    assert_close(fstep.unshard(state), train(step, data))


@on_ranks(2)
def test_the_module_can_give_up_its_weights():
    model, data, options = mlp(), batches(), {"mesh": mesh_of(), "shard": "params"}
    expected = train(fstep.make_step(copy.deepcopy(model), classify, full_chain()), data)
    state = fstep.make_step(model, classify, full_chain(), **options).init()
    step = fstep.make_step(model.to("meta"), classify, full_chain(), **options)
    state = train(fstep.compile(step, donate=True, fullgraph=True), shares(data, (3, 3)), state)
    assert_close(fstep.unshard(state), expected)


@on_ranks(2)
def test_purity_and_donation():
    step = fstep.make_step(mlp(), classify, full_chain(), mesh=mesh_of(), shard="params")
    state, (batch,) = step.init(), batches(1)
    before = snapshot(fstep.unshard(state))
    for pure in (step, fstep.compile(step)):
        pure(state, batch)
        assert_same(fstep.unshard(state), before)
    held = state.params["0.weight"]
    fstep.compile(step, donate=True)(state, batch)
    with pytest.raises(fstep.DonatedError):
        step(state, batch)
    assert_same(fstep.unshard(held), before.params["0.weight"])  # It was not written into.


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex128])
@on_ranks(2)
def test_other_dtypes(dtype, route):
    def loss_fn(model, batch):
        outputs = batch["x"].to(dtype) @ model["w"] + model["b"]
        return (outputs.abs().double() - 1).square().mean()

    model = {"w": torch.randn(4, 3, dtype=dtype), "b": torch.randn(3, dtype=dtype)}
    step = fstep.make_step(model, loss_fn, full_chain())
    tolerance = 3e-2 if dtype is torch.bfloat16 else 1e-9
    assert_like_one_process(step, batches(3), (2, 4), route, shard="params", tolerance=tolerance)


@on_ranks(1)
def test_a_mesh_of_one():
    step = fstep.make_step(mlp(nn.BatchNorm1d(8)), classify, full_chain())
    assert_like_one_process(step, batches(2), (6,), shard="params", sync_batch_norm=True)


@pytest.mark.parametrize("route", ROUTES)
@on_ranks(2)
def test_frozen_weights_are_split_too(route):
    model, data = mlp(nn.BatchNorm1d(8).eval()), batches(2)
    model[0].requires_grad_(False)
    step = fstep.make_step(model, classify, full_chain())
    state = assert_like_one_process(step, data, (2, 4), route, shard="params")
    assert local_part(state.frozen["0.weight"]).untyped_storage().nbytes() == 4 * 4 * 8
    whole, evaluate = fstep.unshard(state), fstep.make_eval_step(model, classify, weights="ema")
    assert_same(dict(fstep.state_dict(model, state)), dict(fstep.state_dict(model, whole)))
    metrics = routed(evaluate.replace(mesh=mesh_of()), route)(state, share(data[0], (2, 4)))
    assert_close(metrics, evaluate(whole, data[0]))
    assert_same(step.replace(mesh=mesh_of()).init(state=state), whole)


@on_ranks(2)
def test_a_rank_reads_only_its_rows_of_a_weight():
    model = nn.Conv2d(2, 5, 2).to(memory_format=torch.channels_last)
    step = fstep.make_step(model, classify, fstep.sgd(), mesh=mesh_of(), shard="params")
    asked, weight = [], model.weight.detach()

    def read(index):
        asked.append(index)
        return weight[index].contiguous()

    leaf, expected = step.strategy.load("weight", weight.to("meta"), read), step.init().params
    assert asked == [(slice(3, 5) if dist.get_rank() else slice(0, 3),)]
    assert_same(local_part(leaf), local_part(expected["weight"]))
    assert local_part(leaf).stride() == local_part(expected["weight"]).stride()
