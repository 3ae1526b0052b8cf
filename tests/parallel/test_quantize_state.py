from unittest import mock

import pytest

import fstep
from fstep.distributed.sharding import RowSharding
from tests.parallel.common import assert_like_one_process, share
from tests.parallel.ranks import mesh_of, on_ranks
from tests.support import batch_of, batches
from tests.transforms.test_quantize_state import step_of, wide


@pytest.mark.parametrize(("shard", "route"), [("optimizer", "eager"), ("params", "compiled")])
@on_ranks(3)
def test_it_equals_one_process(shard, route):
    step = step_of(wide(), fstep.adamw())
    state = assert_like_one_process(step, batches(3), [1, 2, 3], route, shard=shard)
    moment = state.opt_state["adamw"]["exp_avg"]["2.weight"]
    assert [len(x.to_local()) <= 23 for x in moment] == [True, True]


@on_ranks(3)
def test_no_moment_is_gathered():
    counts, model, batch = [], wide(), share(batch_of(), [2, 2, 2])
    gather = RowSharding.gather
    for transform in (fstep.adamw(), fstep.quantize_state(fstep.adamw())):
        step = fstep.make_step(model, lambda m, b: m(b["x"]).sum(), transform)
        step = step.replace(mesh=mesh_of(), shard="optimizer")
        with mock.patch.object(RowSharding, "gather", autospec=True, side_effect=gather) as spy:
            step(step.init(), batch)
        counts.append(sum(len(call.args[2]) for call in spy.call_args_list))
    assert counts[0] == counts[1] > 0
