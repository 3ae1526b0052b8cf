"""Half-precision weights train on a mesh as in one process, and resume exactly."""

import torch

import fstep
from tests.parallel.common import assert_identical_on_all_ranks, routed
from tests.parallel.ranks import mesh_of, on_ranks
from tests.support import assert_same, train


@on_ranks(2)
def test_both_wrappers_sharded_and_resumed(tmp_path):
    model = {name: torch.randn(5, 3).bfloat16() for name in ("copied", "drawn")}
    transform = fstep.partition(
        copied=("copied", fstep.master_weights(fstep.sgd(2**-10))),
        drawn=("drawn", fstep.stochastic_rounding(fstep.sgd(2**-10))),
    )
    step = fstep.make_step(model, lambda m, x: (sum(m.values()) * x).float().sum(), transform)
    data = list(torch.randn(6, 5, 3).bfloat16())
    expected = train(step, data)
    assert not any(torch.equal(expected.params[name], p) for name, p in model.items())
    for shard, route in [(None, "eager"), ("optimizer", "compiled"), ("params", "eager")]:
        meshed = routed(step.replace(mesh=mesh_of(), shard=shard), route)
        with fstep.Checkpointer(tmp_path / str(shard)) as checkpoints:
            checkpoints.save(train(meshed, data[:3]))
            state = train(meshed, data[3:], checkpoints.resume(meshed.init()))
        assert_identical_on_all_ranks(state)
        assert_same(fstep.unshard(state), expected)
        master = state.opt_state["copied"]["master_weights"]["copied"]
        assert hasattr(master, "to_local") == (shard is not None)
