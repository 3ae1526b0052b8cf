"""A step's promises and options, eagerly, compiled, and as a CUDA graph."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fstep
from tests.gpu import mock
from tests.gpu.common import ROUTES, floats, no_wait, on_gpu, replays_only, routed, steady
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
from tests.transforms.library import OPTIMIZERS, OTHERS, sign_momentum

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("route", ROUTES)
def test_adamw_with_a_clip_equals_plain_torch(route):
    model, data = mlp().cuda(), on_gpu(batches(5))
    transform = fstep.chain(fstep.clip_by_global_norm(0.1), fstep.adamw(0.01))
    reference = torch_train(
        model,
        classify,
        data,
        lambda m: torch.optim.AdamW(m.parameters(), 0.01),
        before=lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.1),
    )
    state = steady(fstep.make_step(model, classify, transform), route, data)
    assert_matches(model, state, reference)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"precision": "bf16"}, 3e-2), ({"precision": "fp16"}, 3e-2), ({"microbatches": 2}, 1e-4)],
)
def test_precision_and_microbatches(options, tolerance, route):
    model, data = mlp().float().cuda(), floats()
    state = steady(fstep.make_step(model, classify, full_chain(), **options), route, data)
    expected = train(fstep.make_step(model, classify, full_chain()), data)
    assert_close(state.params, expected.params, tolerance)


@pytest.mark.parametrize("transform", [*OPTIMIZERS, *OTHERS, sign_momentum()], ids=repr)
def test_every_transform(transform):
    step, data = fstep.make_step(mlp().cuda(), classify, transform), on_gpu(batches(3))
    tolerance = 1e-3 if "muon" in repr(transform) else 1e-7  # It works in bf16.
    state = steady(step, "graph", data)
    assert_close(state, steady(step, "eager", data), tolerance)


def test_noise_is_drawn_inside_the_update():
    transform = fstep.chain(fstep.add_noise(0.1), fstep.sgd(0.1))
    step, data = fstep.make_step(mlp().float().cuda(), classify, transform), floats(3)
    assert_close(steady(step, "graph", data), train(step, data), 1e-4)


@pytest.mark.parametrize("route", ROUTES)
def test_a_call_is_pure_and_all_or_nothing(route):
    model, data = mlp(nn.BatchNorm1d(8), nn.Dropout()).cuda(), on_gpu(batches())
    step = routed(fstep.make_step(model, classify, full_chain()), route)
    before = torch.cuda.get_rng_state()
    state, kept = step(train(step, data), data[0])
    loss = kept["loss"].clone()
    assert_same(torch.cuda.get_rng_state(), before)
    assert_same(train(step, [*data, data[0]]), state)
    assert_refused(step(snapshot(state), poisoned(data[0]))[0], state)
    assert_same(kept["loss"], loss)


@pytest.mark.parametrize("route", ROUTES[1:])
def test_dropout_follows_eager_code_and_a_resumed_run_the_first(route, tmp_path):
    eager = fstep.make_step(mlp(nn.BatchNorm1d(8), nn.Dropout()).cuda(), classify, full_chain())
    step, data = routed(eager, route), on_gpu(batches(1) * 8)
    with fstep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(middle := train(step, data[:4]))
        whole = train(step, data[4:], middle)
        resumed = train(routed(eager, route), data[4:], checkpoints.resume(eager.init()))
    assert_close(whole, train(eager, data), 1e-6)
    assert_same(resumed, whole)


def test_attention_with_dropout_under_checkpointing_in_microbatches():
    def block(layer, x):
        q = F.dropout(layer(x), 0.1).unflatten(-1, (2, 16)).transpose(1, 2)
        return F.dropout(F.scaled_dot_product_attention(q, q, q, dropout_p=0.2), 0.1)

    def loss(model, x):
        return checkpoint(block, model, x, use_reentrant=False).square().mean()

    step = fstep.make_step(nn.Linear(8, 32).cuda(), loss, fstep.sgd(0.1), microbatches=2)
    data = [torch.randn(4, 16, 8, device="cuda")] * 4
    assert_close(steady(step, "graph", data, generators=2), train(step, data), 1e-4)


def test_an_evaluation_step_is_a_replay_that_follows_the_state():
    model, data = mlp().cuda(), on_gpu(batches())
    step = routed(fstep.make_step(model, classify, full_chain()), "graph")
    eager = fstep.make_eval_step(model, classify, weights="ema")
    evaluate, state = fstep.compile(eager, fullgraph=True, cuda_graphs=True), step.init()
    for batch in data:
        state, _ = step(state, batch)
        assert_close(evaluate(state, batch), eager(state, batch))
    with replays_only():
        evaluate(state, data[0])


def test_the_graphs_of_several_shapes_share_their_memory(without_inductor):
    def loss(model, x):
        return model(x.repeat(2**16, 1)).square().mean()

    def reserved_for_graphs():
        return sum(
            s["total_size"] for s in torch.cuda.memory_snapshot() if any(s["segment_pool_id"])
        )

    eager = fstep.make_step(nn.Linear(64, 64).cuda(), loss, fstep.sgd(0.1))
    step, data = routed(eager, "graph"), [torch.randn(n, 64, device="cuda") for n in (8, 7, 6)]
    torch.cuda.empty_cache()
    before = reserved_for_graphs()
    state = train(step, data[:1] * 2)
    for_one = reserved_for_graphs() - before
    state = train(step, data * 2, state)
    assert 2**27 < reserved_for_graphs() - before < 1.2 * for_one
    with replays_only(3):
        state = train(step, data, state)
    assert_close(state, train(eager, data[:1] * 2 + data * 3), 1e-4)


def test_symbolic_sizes():
    eager = fstep.make_step(mlp(nn.Dropout()).cuda(), classify, full_chain())
    step = fstep.compile(eager, donate=True, fullgraph=True, exact_shapes=1)
    data = on_gpu([batches(1, size)[0] for size in (6, 7, 9, 10)])
    state = train(step, data[:-1])
    with no_wait():
        state = train(step, data[-1:], state)
    assert step.compilations == 2
    assert_close(state, train(eager, data), 1e-6)


@pytest.mark.filterwarnings("ignore:RNN module weights:UserWarning")  # Of the reference, a copy.
@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_a_frozen_recurrent_layer(layer):
    def loss(model, x):
        return model["head"](model["rnn"](x)[0]).square().mean()

    model = nn.ModuleDict(
        {"rnn": layer(4, 8).requires_grad_(False), "head": nn.Linear(8, 1)}
    ).cuda()
    data = [torch.randn(5, 2, 4, device="cuda")] * 2
    reference = torch_train(model, loss, data, lambda m: torch.optim.SGD(m.parameters(), 0.1))
    assert_matches(
        model, train(fstep.make_step(model, loss, fstep.sgd(0.1)), data), reference, 1e-5
    )


def test_no_kernel_runs_on_made_up_indices_while_compiling(monkeypatch, tmp_path):
    def loss(model, batch):
        return F.cross_entropy(model(batch["x"]), batch["y"] - 1)

    def refuse(*args, **kwargs):
        raise AssertionError("Inductor made up an input.")

    monkeypatch.setattr("torch._dynamo.testing.rand_strided", refuse)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    data = on_gpu([batch | {"y": batch["y"] + 1} for batch in batches(3)])
    step = fstep.make_step(mlp().cuda(), loss, fstep.sgd(0.1))
    assert_close(steady(step, "compiled", data), train(step, data))


@pytest.mark.mock_gpu
def test_a_model_on_the_second_gpu_stays_there(monkeypatch):
    def on_second(*args):
        assert torch.cuda.current_device() == 1
        return real(*args)

    real = fstep.compiler.backends.cuda.parts.Parts.__call__
    monkeypatch.setattr("fstep.compiler.backends.cuda.parts.Parts.__call__", on_second)
    step = fstep.make_step(mlp(nn.Dropout()).to("cuda:1"), classify, full_chain())
    state = steady(step, "graph", fstep.to_device(batches(3), "cuda:1"))
    assert {leaf.device.index for leaf in fstep.tree.leaves(state)} == {None, 1}
    assert 1 in mock.devices_used()
