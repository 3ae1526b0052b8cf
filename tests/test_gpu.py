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

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("compiled", [False, True, "as a CUDA graph"]),
]


def on_gpu(data):
    return fstep.tree.map(lambda leaf: leaf.cuda(), data)


def routed(step, compiled):
    options = {"donate": True, "fullgraph": True, "cuda_graphs": compiled is not True}
    return fstep.compile(step, **options) if compiled else step


@pytest.mark.filterwarnings("ignore:.*rewinds the generator:fstep.FallbackWarning")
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


def test_dropout_follows_eager_code_and_a_resumed_run_the_first(compiled, tmp_path):
    eager = fstep.make_step(mlp(nn.Dropout()).cuda(), classify, full_chain())
    step, data = routed(eager, compiled), on_gpu(batches(1) * 8)
    with fstep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(middle := train(step, data[:4]))
        whole = train(step, data[4:], middle)
        resumed = train(routed(eager, compiled), data[4:], checkpoints.resume(eager.init()))
    assert_close(whole, train(eager, data))
    assert_same(resumed, whole)


def test_a_skip_between_replays_changes_nothing_and_metrics_last(compiled):
    step, data = routed(fstep.make_step(mlp().cuda(), classify, full_chain()), compiled), batches()
    state, kept = step(train(step, data := on_gpu(data)), data[0])
    before, loss = snapshot(state), kept["loss"].item()
    assert_refused(step(state, poisoned(data[0]))[0], before)
    assert kept["loss"].item() == loss
