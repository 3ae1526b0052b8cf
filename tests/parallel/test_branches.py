import warnings

import pytest
import torch
import torch.distributed as dist

import fstep
from fstep.distributed.collectives import CollectiveCounter
from tests.compiler.test_branches import scaled_if, with_corners
from tests.parallel.common import assert_identical_on_all_ranks, small_buckets
from tests.parallel.ranks import mesh_of, on_ranks
from tests.support import assert_close, batch_of, classify, interpreted, mlp, train


@pytest.mark.parametrize("shard", [None, "params"])
@on_ranks(2)
def test_a_rank_that_goes_another_way_repeats_no_collective(shard):
    loss_fn = scaled_if(lambda x: x[0, 0] > 0)
    eager = fstep.make_step(mlp(), loss_fn, fstep.sgd(0.1), mesh=mesh_of(), shard=shard)
    data = with_corners(1, -1, 1) if dist.get_rank() else with_corners(1, 1, 1)
    step, states, counts = fstep.compile(eager, donate=True, verify=False), [], []
    with interpreted(), warnings.catch_warnings(record=True, action="always") as caught:
        for function in (step, eager):
            state, before = eager.init(), CollectiveCounter.calls
            states.append(train(function, data, state))
            counts.append(CollectiveCounter.calls - before)
    assert counts[0] == counts[1]
    assert ["graph with collectives" in str(w.message) for w in caught] == [True] * bool(shard)
    assert {row.rung for row in step.report().rows} <= {"graph", "stage by stage"}
    assert_close(*map(fstep.unshard, states))
    assert_identical_on_all_ranks(states[0])


@on_ranks(2)
@small_buckets(64)
def test_a_branch_costs_a_large_replicated_model_only_its_overlap():
    loss_fn = scaled_if(lambda x: x[0, 0] > 0) if dist.get_rank() else classify
    eager = fstep.make_step(mlp(), loss_fn, fstep.sgd(0.1), mesh=mesh_of())
    step, data = fstep.compile(eager, donate=True), with_corners(1, -1, 1)
    with warnings.catch_warnings(action="ignore", category=fstep.FallbackWarning):
        assert_close(train(step, data), train(eager, data))
    assert {row.rung for row in step.report().rows} <= {"graph", "stage by stage"}


@pytest.mark.parametrize("is_literal", [False, True])
@on_ranks(2)
def test_a_trace_runs_no_collective_that_the_loss_calls(is_literal):
    def loss_fn(model, batch):
        rows = torch.tensor(len(batch["x"])) if is_literal else (batch["y"] >= 0).sum()
        dist.all_reduce(rows)
        return classify(model, batch) * (2 if rows > 8 else 1)

    eager = fstep.make_step(mlp(), loss_fn, fstep.sgd(0.1), mesh=mesh_of())
    data = [batch_of(size if dist.get_rank() else 4) for size in (3, 6)]
    with interpreted(), pytest.warns(fstep.FallbackWarning):
        assert_close(train(fstep.compile(eager), data), train(eager, data))
