"""What becomes of buffers, and BatchNorm over all ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import fstep
from tests.parallel.common import (
    ROUTES,
    assert_identical_on_all_ranks,
    assert_like_one_process,
    masked,
    routed,
    share,
    trained,
)
from tests.parallel.ranks import mesh_of, on_ranks
from tests.support import (
    assert_close,
    assert_matches,
    assert_same,
    batch_of,
    batches,
    classify,
    mlp,
    torch_train,
)


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(4, 3, dtype=torch.float64)
        self.register_buffer("mean", torch.zeros(4, dtype=torch.float64))
        self.register_buffer("rows", torch.tensor(-(2**60)))
        self.register_buffer("mask", torch.tensor([0.1, -torch.inf, 1 / 3]))
        self.register_buffer("flags", torch.tensor([True, False]))

    def forward(self, x):
        self.mean.copy_(x.mean(0))
        self.rows += len(x)
        return super().forward(x)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("policy", ["mean", "first"])
@on_ranks(3)
def test_buffers_follow_the_policy(policy, route):
    model, batch = Remembering(), batch_of(7)
    step = fstep.make_step(model, classify, fstep.sgd(), mesh=mesh_of(), buffers=policy)
    state = trained(step, [batch], (2, 0, 5), route)
    assert_close(state.buffers["mean"], batch["x"][: 7 if policy == "mean" else 2].mean(0))
    assert int(state.buffers["rows"]) == 2 - 2**60
    assert_same([state.buffers["mask"], state.buffers["flags"]], [model.mask, model.flags])
    assert_identical_on_all_ranks(state)


class Picture(nn.Module):
    def forward(self, x):
        return x.view(-1, 2, 2, 2)


def normalized():
    inner = Picture(), nn.BatchNorm2d(2), nn.Flatten(), nn.BatchNorm1d(8, affine=False)
    return nn.Sequential(nn.BatchNorm1d(4), *mlp(*inner)).double()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("sizes", [(5, 1), (3, 0, 3)])
@on_ranks(lambda sizes, **_: len(sizes))
def test_synchronized_batch_norm_is_torchs_on_the_joined_batch(sizes, route):
    model, data = normalized(), batches(3)
    step = fstep.make_step(model, classify, fstep.sgd(0.1), mesh=mesh_of(), sync_batch_norm=True)
    state = trained(step, data, sizes, route)
    reference = torch_train(model, classify, data, lambda m: torch.optim.SGD(m.parameters(), 0.1))
    assert_matches(model, state, reference)
    assert_identical_on_all_ranks(state)
    assert not any("forward" in vars(module) for module in model.modules())


@on_ranks(2, inductor=True)
def test_a_rank_without_tokens_still_bears_on_the_statistics():
    data = batches(2)
    data[0]["y"][:] = torch.tensor([0, 0, 1, 2, 0, 1])
    step = fstep.make_step(mlp(nn.BatchNorm1d(8)), masked, fstep.sgd(0.1))
    assert_like_one_process(step, data, (2, 4), "compiled", sync_batch_norm=True, shard="params")


@on_ranks(2)
def test_torchs_own_sync_batch_norm_needs_no_option_and_survives_recomputation():
    def recomputing(model, batch):
        return classify(lambda x: checkpoint(model, x, use_reentrant=False), batch)

    model, data = normalized(), batches(2)
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    step = fstep.make_step(converted, recomputing, fstep.sgd(0.1), mesh=mesh_of())
    reference = torch_train(
        model, recomputing, data, lambda m: torch.optim.SGD(m.parameters(), 0.1)
    )
    assert_matches(converted, trained(step, data, (2, 4)), reference)


@pytest.mark.parametrize("route", ROUTES)
@on_ranks(2)
def test_microbatches_meet_their_counterparts_even_if_a_rank_has_fewer(route):
    model, batch = mlp(nn.BatchNorm1d(8)), batch_of(7)
    step = fstep.make_step(model, classify, fstep.sgd(0.1), microbatches=2)
    meshed = routed(step.replace(mesh=mesh_of(), sync_batch_norm=True), route)
    state, _ = meshed(meshed.init(), share(batch, (1, 6)))
    assert_close(state, step(step.init(), batch)[0])  # Rows 0 to 3, and then 4 to 6.


@on_ranks(2)
def test_statistics_are_recomputed_over_all_ranks():
    model, data = mlp(nn.BatchNorm1d(8)), batches(4)
    step = fstep.make_step(model, classify, fstep.chain(fstep.sgd(0.1), fstep.swa()))
    meshed = step.replace(mesh=mesh_of(), shard="params")
    state = trained(meshed, data, (3, 3))
    own = data[3:] if dist.get_rank() else data[:3]
    measured = fstep.recompute_batch_norm(meshed, state, own, weights="swa")
    expected = fstep.recompute_batch_norm(step, fstep.unshard(state), data, weights="swa")
    assert_close(measured.buffers, expected.buffers)
