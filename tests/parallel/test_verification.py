"""Each rank checks its own graphs against eager code, and the others do not notice."""

import contextlib

import pytest
import torch.distributed as dist
from torch import nn

import fstep
from fstep.distributed.collectives import CollectiveCounter
from tests.compiler.faults import aten, miscompiled
from tests.parallel.common import assert_identical_on_all_ranks, shares
from tests.parallel.ranks import mesh_of, on_ranks
from tests.support import assert_close, assert_same, batches, classify, full_chain, mlp, train


def meshed(**options):
    return fstep.make_step(
        mlp(nn.BatchNorm1d(8)), classify, full_chain(), mesh=mesh_of(), **options
    )


@pytest.mark.parametrize("options", [{}, {"shard": "params", "sync_batch_norm": True}])
@on_ranks(2)
def test_a_check_sends_nothing_and_changes_nothing(options):
    step, data = meshed(**options), shares(batches(3), [2, 4])
    results = []
    for every in (None, 1 + dist.get_rank()):
        compiled = fstep.compile(step, fullgraph=True, verify=bool(every), verify_every=every)
        state, before = compiled.init(), CollectiveCounter.calls
        state = train(compiled, data, state)
        results.append((CollectiveCounter.calls - before, fstep.unshard(state)))
    assert results[0][0] == results[1][0]
    assert_same(results[0][1], results[1][1])
    assert fstep.verify(compiled, state, data[0])


@pytest.mark.parametrize("options", [{}, {"shard": "params", "sync_batch_norm": True}])
@on_ranks(2)
def test_a_fault_on_one_rank_keeps_the_ranks_in_step(options):
    step, data = meshed(**options), shares(batches(3), [2, 4])
    with contextlib.ExitStack() as stack:
        if dist.get_rank() == 1:
            stack.enter_context(miscompiled(aten.tanh_backward.default))
            stack.enter_context(pytest.warns(fstep.FallbackWarning, match="gradient of 0.weight"))
        state = train(fstep.compile(step, donate=True), data)
    assert_close(fstep.unshard(state), fstep.unshard(train(step, data)), 1e-7)
    assert_identical_on_all_ranks(state)
