"""The optimizers that are not elementwise, and rates by entry, train as in one process."""

import pytest
import torch

import fstep
from tests.parallel.common import assert_like_one_process
from tests.parallel.ranks import on_ranks
from tests.support import batch_of, batches, classify, mlp


@on_ranks(2)
def test_lbfgs_soap_and_rates_by_entry():
    model, sizes = mlp(), [4, 2]
    step, data = fstep.make_step(model, classify, fstep.lbfgs(history_size=2)), [batch_of()] * 6
    assert_like_one_process(step, data, sizes, "compiled", tolerance=1e-7)
    assert_like_one_process(step, data, sizes, tolerance=1e-7, shard="optimizer")
    with pytest.raises(ValueError, match="needs whole parameters"):
        assert_like_one_process(step, data, sizes, shard="params")

    rates = {name: torch.rand_like(p) / 10 for name, p in model.named_parameters()}
    for optimizer in fstep.soap(precondition_frequency=2), fstep.adam(fstep.hyper("lr", rates)):
        step = step.replace(transform=optimizer)
        assert_like_one_process(step, batches(), sizes, tolerance=1e-6, shard="params")
