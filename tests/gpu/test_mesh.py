"""NCCL on one rank. On the mock, also one of many ranks, and a rank that has lost the others."""

import gc
import time
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import fstep
from fstep.core.internals import time_limit
from fstep.distributed import ledger, watchdog
from fstep.distributed.collectives import CollectiveCounter
from fstep.distributed.world import world
from tests.gpu import mock
from tests.gpu.common import ROUTES, no_wait, on_gpu, replays_only, routed, steady
from tests.parallel.common import small_buckets
from tests.support import assert_close, batches, classify, full_chain, mlp, train

pytestmark = pytest.mark.gpu


@pytest.fixture
def mesh(request, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.cuda.set_device(0)
    torch.cuda.init()
    timeout = timedelta(seconds=getattr(request, "param", 120))
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    yield dist.init_device_mesh("cuda", (1,))
    gc.collect()  # NCCL waits for the CUDA graphs that hold its kernels.
    dist.destroy_process_group()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("options", [{}, {"microbatches": 2, "sync_batch_norm": True}])
def test_one_rank_equals_no_mesh(options, route, mesh):
    model, data = mlp(nn.Tanh(), nn.BatchNorm1d(8)).cuda(), on_gpu(batches())
    step, before = (
        fstep.make_step(model, classify, full_chain(), mesh=mesh, **options),
        CollectiveCounter.calls,
    )
    alone = step.replace(mesh=None, sync_batch_norm=False)
    assert_close(steady(step, route, data), train(alone, data), 1e-7)
    assert CollectiveCounter.calls > before


@pytest.mark.parametrize("route", ROUTES)
def test_gradients_leave_during_the_backward_pass(route, mesh):
    model, data = mlp(nn.Tanh(), nn.Linear(8, 8)).cuda(), on_gpu(batches())
    with small_buckets(512):
        step = fstep.make_step(model, classify, full_chain(), mesh=mesh)
    before = CollectiveCounter.calls
    step(step.init(), data[0])
    assert CollectiveCounter.calls - before >= 5
    assert_close(steady(step, route, data), train(step.replace(mesh=None), data), 1e-7)


@pytest.mark.mock_gpu
@pytest.mark.parametrize("route", ROUTES)
def test_one_of_many_ranks_gathers_by_block_with_no_wait(route, monkeypatch):
    """The others are torch's fake process group. No CUDA graph may hide the host's requests."""
    requests = []
    monkeypatch.setattr(ledger, "each_ranks", lambda wish: requests.append(wish) or [wish])
    monkeypatch.setattr(watchdog, "time_limit", lambda _: timedelta(seconds=120))  # It has none.
    dist.init_process_group("fake", rank=1, world_size=4, store=FakeStore())
    try:
        model, data = mlp(nn.Tanh(), nn.Linear(8, 8)).cuda(), on_gpu(batches(3))
        step = fstep.make_step(model, classify, full_chain())
        with small_buckets(512):
            meshed = step.replace(mesh=dist.init_device_mesh("cuda", (2, 2)), shard="params")
        with fstep.alone():
            state = meshed.init(state=step.init())
        meshed, told = routed(meshed, route), pytest.warns(fstep.FallbackWarning, match="the host")
        with told if route == "graph" else nullcontext():
            state = train(meshed, data[:2], state)
        with no_wait():
            meshed(state, data[2])
        assert requests == [ledger.DONE] * 6
    finally:
        dist.destroy_process_group()


def test_an_evaluation_step_is_a_replay(mesh):
    model, (batch,) = mlp().cuda(), on_gpu(batches(1))
    state = fstep.make_step(model, classify, fstep.sgd(), mesh=mesh).init()
    eager = fstep.make_eval_step(model, classify, mesh=mesh)
    compiled = fstep.compile(eager, fullgraph=True, cuda_graphs=True)
    for _ in range(2):
        assert_close(compiled(state, batch), eager(state, batch))
    with replays_only():
        compiled(state, batch)


def test_exchanges_over_gloo_do_not_inherit_nccls_timeout(mesh):
    assert time_limit(world().group) == dist.default_pg_timeout


@pytest.mark.mock_gpu
@pytest.mark.parametrize("route", ["eager", "graph"])
@pytest.mark.parametrize("mesh", [3], indirect=True)
def test_a_collective_that_never_ends_is_a_rank_error(route, mesh):
    model, data = mlp(nn.Tanh(), nn.BatchNorm1d(8)).cuda(), on_gpu(batches(3))
    step = routed(fstep.make_step(model, classify, full_chain(), mesh=mesh), route)
    state = train(step, data)
    with mock.stuck():
        state, _ = step(state, data[0])
        torch.cuda.synchronize()  # As a logger would. It returns once the collectives are aborted.
    with pytest.raises(fstep.RankError, match="lost the others"):
        step(state, data[0])
    time.sleep(1.5)  # By now torch's own watchdog would have ended the process.
