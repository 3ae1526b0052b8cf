import pytest
import torch
from torch import nn

import fstep
from tests import zoo
from tests.support import (
    assert_close,
    assert_matches,
    assert_refused,
    assert_same,
    batches,
    classify,
    full_chain,
    mlp,
    poisoned,
    snapshot,
    torch_train,
    train,
)

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("compiled", [False, True])]


def on_gpu(data):
    return fstep.tree.map(lambda leaf: leaf.cuda(), data)


def routed(step, compiled):
    return fstep.compile(step, donate=True, fullgraph=True) if compiled else step


@pytest.mark.parametrize("case", [zoo.batch_norm, zoo.checkpointing_with_dropout, zoo.tied_weights])
def test_parity_with_plain_torch(case, compiled):
    model, loss, make_batch = case()
    model, data = model.cuda(), on_gpu([make_batch() for _ in range(5)])
    reference = torch_train(model, loss, data, lambda m: torch.optim.SGD(m.parameters(), 0.1))
    assert_matches(
        model,
        train(routed(fstep.make_step(model, loss, fstep.sgd(0.1)), compiled), data),
        reference,
    )


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}, {"microbatches": 2}])
def test_the_host_never_waits(options, compiled):
    step = routed(
        fstep.make_step(mlp().float().cuda(), classify, full_chain(), **options), compiled
    )
    data = on_gpu([batch | {"x": batch["x"].float()} for batch in batches()])
    state = train(step, data)
    torch.cuda.set_sync_debug_mode("error")
    try:
        state = train(step, data, state)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert state.step == 8


def test_a_call_is_pure_and_all_or_nothing(compiled):
    model, data = mlp(nn.BatchNorm1d(8), nn.Dropout()).cuda(), on_gpu(batches())
    step = routed(fstep.make_step(model, classify, full_chain()), compiled)
    before = torch.cuda.get_rng_state()
    state = train(step, data)
    assert_same(torch.cuda.get_rng_state(), before)
    assert_close(train(step, data), state, 0)
    assert_refused(step(snapshot(state), poisoned(data[0]))[0], state)
