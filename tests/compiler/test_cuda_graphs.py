"""CUDA graphs, with real values: a capture is tied to addresses, and replayed on the CPU."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fstep
from tests.compiler.as_if_cuda import GraphPool, meta_as_device, needs_interpreter
from tests.support import (
    assert_close,
    assert_refused,
    assert_same,
    batches,
    full_chain,
    mlp,
    poisoned,
    snapshot,
    train,
)

pytestmark = needs_interpreter


@pytest.fixture(autouse=True)
def counts(monkeypatch):
    return meta_as_device(monkeypatch)


def regress(model, batch):
    return (model(batch["x"]) - batch["y"][:, None]).square().mean()


def with_dropout():
    return mlp(nn.BatchNorm1d(8), nn.Dropout(), nn.Dropout())


def both(model=None, loss=regress, transform=None, **options):
    model = model or mlp(nn.BatchNorm1d(8))
    eager = fstep.make_step(model, loss, transform or full_chain(), **options)
    # Here a graph draws as a GPU does, and eager code as the CPU does.
    verify = not any(isinstance(module, nn.Dropout) for module in model.modules())
    return eager, fstep.compile(eager, donate=True, fullgraph=True, cuda_graphs=True, verify=verify)


def run(step, data):
    state, history = step.init(), []
    for batch in data:
        state, metrics = step(state, batch)
        history.append(metrics)
    return state, history


@pytest.mark.parametrize("microbatches", [1, 2])
def test_replays_equal_eager_code_and_their_metrics_last(counts, microbatches, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)  # Which takes microbatches into the graph.
    (eager, step), data = both(microbatches=microbatches), batches(6)
    assert_close(run(step, data), run(eager, data))
    assert (counts["captures"], counts["replays"]) == (1, 5)


def test_replays_draw_anew_and_as_a_step_without_a_graph_does(counts):
    (eager, step), data = both(with_dropout(), transform=fstep.sgd(0.0)), batches(1) * 4
    generator, (state, history) = torch.get_rng_state(), run(step, data)
    assert_same((state, history), run(fstep.compile(eager, fullgraph=True, verify=False), data))
    assert len({float(metrics["loss"]) for metrics in history}) == 4
    assert_same(torch.get_rng_state(), generator)
    assert counts["replays"] == 3


@pytest.mark.parametrize("without", [(), "duplicates"])
def test_activation_checkpointing_gets_the_same_masks_again(counts, without):
    def twice(model, batch):
        return regress(model, batch) + regress(model, batch)

    def recomputed(model, batch):
        return checkpoint(regress, model, batch, use_reentrant=False) + regress(model, batch)

    model, data = mlp(nn.Dropout(), nn.Tanh(), nn.Dropout(0.2)), batches(3)
    options = {"donate": True, "fullgraph": True, "cuda_graphs": True, "without": without}
    steps = [
        fstep.compile(both(model, loss)[0], **options, verify=False) for loss in (recomputed, twice)
    ]
    assert_close(*(train(step, data) for step in steps))
    assert counts["replays"] == 4


def test_an_evaluation_step_follows_the_state(counts):
    _, step = both(model := mlp())
    eager = fstep.make_eval_step(model, regress, weights="ema")
    evaluate, state = fstep.compile(eager, fullgraph=True, cuda_graphs=True), step.init()
    for batch in batches(4):
        state, _ = step(state, batch)
        assert_close(evaluate(state, batch), eager(state, batch))
    assert (counts["captures"], counts["replays"]) == (2, 6)


def test_a_replay_skips_a_poisoned_batch(counts):
    (_, step), data = both(), batches()
    state = train(step, data)
    before = snapshot(state)
    assert_refused(step(state, poisoned(data[0]))[0], before)
    assert counts["replays"] == 4


def test_a_resumed_run_ends_on_the_same_bits_and_leaves_the_other_state_alone(counts):
    (_, step), data = both(with_dropout()), batches(8)
    middle = train(step, data[:4])
    saved = snapshot(middle)
    whole = train(step, data[4:], middle)
    kept = snapshot(whole)
    assert_same(train(step, data[4:], saved), kept)
    assert_same(whole, kept)
    assert counts["captures"] == 2


def test_the_step_number_and_python_floats_reach_the_device_at_every_replay(counts):
    def loss(model, batch, *, state):
        return regress(model, batch) * batch["weight"] * (1 + state.step)

    eager, step = both(mlp(), loss, fstep.sgd(0.01))
    data = [batch | {"weight": i / 3} for i, batch in enumerate(batches(5))]
    assert_close(train(step, data), train(eager, data))
    assert counts["replays"] == 4


def test_leaves_that_the_loop_keeps_setting_are_staged(counts):
    results, data = [], batches(12)
    for function in both(mlp(), transform=fstep.sgd(fstep.hyper("lr", 0.1))):
        state, alive = function.init(), []
        for i, batch in enumerate(data):
            alive.append(bias := state.params["0.bias"] / 2)
            alive.append(lr := torch.tensor(0.1 / (1 + i), dtype=torch.float64))
            state = state.replace(hypers={"lr": lr}, params=state.params | {"0.bias": bias})
            state, _ = function(state, batch)
        results.append(state)
    assert_close(*results)
    assert counts["captures"] <= 3
    assert counts["replays"] == 11


def test_a_failed_capture_warns_and_costs_nothing(monkeypatch):
    def fail(self, *_):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(GraphPool, "capture", fail)
    (eager, step), data = both(), batches()
    with pytest.warns(fstep.FallbackWarning, match="not permitted") as caught:
        state = train(step, data)
    assert_close(state, train(eager, data))
    assert len(caught) == 1


def test_running_out_of_memory_before_the_gate_keeps_the_state(monkeypatch):
    def exhausted(self, *_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(GraphPool, "warm_up", exhausted)
    state = (step := both()[1]).init()
    before = snapshot(state)
    with pytest.raises(torch.OutOfMemoryError):
        step(state, batches(1)[0])
    assert_same(state, before)


def masked(model, batch):
    return model(batch["x"])[batch["y"] > 0].square().sum()


def test_a_shape_that_depends_on_data_runs_without_a_graph(counts):
    (eager, step), data = both(mlp(), masked), batches(3)
    with pytest.warns(fstep.FallbackWarning, match="not known in advance"):
        state = train(step, data)
    assert_close(state, train(eager, data))
    assert counts["captures"] == 0


def test_a_draw_on_the_host_reaches_every_replay(counts):
    def on_host(model, batch):
        return regress(model, batch) * torch.rand((), device="cpu", dtype=torch.float64)

    (eager, step), data = both(mlp(), on_host), batches(3)
    assert_close(train(step, data), train(eager, data))
    assert counts["replays"] == 2


def test_it_needs_donation():
    with pytest.raises(ValueError, match="needs donate=True"):
        fstep.compile(both()[0], cuda_graphs=True)
