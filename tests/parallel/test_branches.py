import warnings

import pytest
import torch.distributed as dist

import fstep
from fstep.distributed.collectives import CollectiveCounter
from tests.compiler.test_branches import scaled_if, with_corners
from tests.parallel.common import assert_identical_on_all_ranks
from tests.parallel.ranks import mesh_of, on_ranks
from tests.support import assert_close, interpreted, mlp, train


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
