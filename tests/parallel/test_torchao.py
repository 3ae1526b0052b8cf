import fstep
from tests.parallel.common import ROUTES, trained
from tests.parallel.ranks import mesh_of, on_ranks
from tests.step.test_torchao import data, quantized
from tests.support import assert_close, classify, train


@on_ranks(2)
def test_adapters_are_sharded_around_it():
    step, batches = fstep.make_step(quantized("int8"), classify, fstep.adam()), data()
    expected = train(step, batches)
    step = step.replace(mesh=mesh_of(), shard="params")
    for route in ROUTES:
        state = trained(step, batches, [2, 4], route)
        assert_close(fstep.unshard(state.params), expected.params, 1e-4)
