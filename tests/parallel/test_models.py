"""Unmodified modules on split weights, against gradients that are averaged by hand."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist

import fstep
from fstep.step.rng import STREAMS_OF_A_RANK, seed_for
from tests import zoo
from tests.parallel.common import assert_identical_on_all_ranks, small_buckets
from tests.parallel.ranks import mesh_of, on_ranks
from tests.support import assert_matches, train

SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
CASES = zoo.ONE_GRAPH + zoo.ALSO_ONE_GRAPH + zoo.FALLING_BACK
CASES.remove(zoo.max_norm_embedding)  # It is refused.


def averaged(tensor):
    dist.all_reduce(total := tensor.to_dense().contiguous().clone())
    return total / dist.get_world_size()


def by_hand(model, loss_fn, data):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), **SGD)
    for number, batch in enumerate(data):
        torch.manual_seed(seed_for(0, number, dist.get_rank() * STREAMS_OF_A_RANK))
        optimizer.zero_grad()
        loss_fn(model, copy.deepcopy(batch)).backward()
        for p in (p for p in model.parameters() if p.requires_grad):
            p.grad = averaged(torch.zeros_like(p) if p.grad is None else p.grad)
        optimizer.step()
        for buffer in (b for b in model.buffers() if b.is_floating_point()):
            buffer.data = averaged(buffer.detach())
    return model


@pytest.mark.parametrize("case", CASES)
@on_ranks(2)
@small_buckets(64)
def test_split_and_compiled(case):
    model, loss_fn, make_batch = case()
    data = [make_batch() for _ in range(6)][dist.get_rank() :: 2]
    step = fstep.make_step(model, loss_fn, fstep.sgd(**SGD), mesh=mesh_of(), shard="params")
    with warnings.catch_warnings():
        warnings.simplefilter(
            "ignore" if case in zoo.FALLING_BACK else "error", fstep.FallbackWarning
        )
        state = train(fstep.compile(step, donate=True), data)
    reference = by_hand(model, loss_fn, data)
    assert_matches(model, state, reference, 1e-5 if hasattr(model, "config") else 1e-9)
    assert_identical_on_all_ranks(state)
