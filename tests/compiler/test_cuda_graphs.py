"""All of the CUDA graph route but CUDA: the step is traced with `meta` for its accelerator, and
then runs on the CPU, under a capture that is tied to addresses as a real one is."""

import ctypes
import dataclasses

import pytest
import torch
from torch import fx, nn
from torch.utils.checkpoint import checkpoint

import fstep
from fstep.compiler import executable, program
from fstep.compiler.arguments import scan
from fstep.compiler.cuda import graphed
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

CPU, META = torch.device("cpu"), torch.device("meta")


def by_address(tensor):
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())


class Runtime:
    device, generator_devices = CPU, (CPU,)
    captures = replays = 0

    def __init__(self, device):
        assert device == META

    def warm_up(self, kernels, inputs):
        return kernels(inputs)

    def capture(self, kernels, inputs):
        Runtime.captures += 1
        inputs, outputs = list(map(by_address, inputs)), []

        def replay():
            Runtime.replays += 1
            results = kernels(inputs)
            outputs[:] = outputs or [torch.empty_like(result) for result in results]
            return [old.copy_(new) for old, new in zip(outputs, results, strict=True)]

        return replay


def on_cpu(module, *_):
    for node in module.graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda x: CPU if isinstance(x, torch.device) else x
        )
    module.recompile()
    return lambda inputs: module.forward(*inputs)


@pytest.fixture(autouse=True)
def _pretend(monkeypatch):
    def to_meta(leaf):
        return leaf.to(META) if isinstance(leaf, torch.Tensor) else leaf

    def capture(function, call, *rest):
        state = fstep.tree.map(to_meta, call.state).replace(
            step=call.state.step, rng=call.state.rng
        )
        scan(batch := fstep.tree.map(to_meta, call.batch), leaves := [], [])
        call = dataclasses.replace(call, state=state, batch=batch, leaves=leaves)
        return real_capture(function, call, *rest)

    real_capture = program.capture
    monkeypatch.setattr(program, "capture", capture)
    monkeypatch.setattr(executable, "lower", on_cpu)
    monkeypatch.setattr(graphed, "Runtime", Runtime)
    monkeypatch.setattr(Runtime, "captures", 0)
    monkeypatch.setattr(Runtime, "replays", 0)


def regress(model, batch):
    return (model(batch["x"]) - batch["y"][:, None]).square().mean()


def both(model=None, loss=regress, transform=None):
    model = model or mlp(nn.BatchNorm1d(8), nn.Dropout(), nn.Dropout())
    eager = fstep.make_step(model, loss, transform or full_chain())
    return eager, fstep.compile(eager, donate=True, fullgraph=True, cuda_graphs=True)


def test_replays_equal_eager_code_with_dropout_and_their_metrics_last():
    (eager, step), data = both(), batches(6)
    generator, results = torch.get_rng_state(), []
    for function in (eager, step):
        state, history = eager.init(), []
        for batch in data:
            state, metrics = function(state, batch)
            history.append(metrics)
        results.append((state, history))
    assert_close(*results)
    assert_same(torch.get_rng_state(), generator)
    assert (Runtime.captures, Runtime.replays) == (1, 5)


def test_a_replay_skips_a_poisoned_batch():
    (_, step), data = both(), batches()
    state = train(step, data)
    before = snapshot(state)
    assert_refused(step(state, poisoned(data[0]))[0], before)
    assert Runtime.replays == 4


def test_a_resumed_run_ends_on_the_same_bits_and_leaves_the_other_state_alone():
    (_, step), data = both(), batches(8)
    middle = train(step, data[:4])
    saved = snapshot(middle)
    whole = train(step, data[4:], middle)
    kept = snapshot(whole)
    assert_same(train(step, data[4:], saved), kept)
    assert_same(whole, kept)
    assert Runtime.captures == 2


def test_the_step_number_and_python_floats_reach_the_device_at_every_replay():
    def loss(model, batch, *, state):
        return regress(model, batch) * batch["weight"] * (1 + state.step)

    eager, step = both(mlp(), loss, fstep.sgd(0.01))
    data = [batch | {"weight": i / 3} for i, batch in enumerate(batches(5))]
    assert_close(train(step, data), train(eager, data))
    assert Runtime.replays == 4


def test_leaves_that_the_loop_keeps_setting_are_staged():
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
    assert Runtime.captures <= 3
    assert Runtime.replays == 11


def test_a_failed_capture_warns_and_costs_nothing(monkeypatch):
    def fail(self, *_):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(Runtime, "capture", fail)
    (eager, step), data = both(), batches()
    with pytest.warns(fstep.FallbackWarning, match="not permitted") as caught:
        state = train(step, data)
    assert_close(state, train(eager, data))
    assert len(caught) == 1


def test_running_out_of_memory_before_the_gate_keeps_the_state(monkeypatch):
    def exhausted(self, *_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Runtime, "warm_up", exhausted)
    state = (step := both()[1]).init()
    before = snapshot(state)
    with pytest.raises(torch.OutOfMemoryError):
        step(state, batches(1)[0])
    assert_same(state, before)


def masked(model, batch):
    return model(batch["x"])[batch["y"] > 0].square().sum()


def recomputed(model, batch):
    return checkpoint(regress, model, batch, use_reentrant=False)


def on_host(model, batch):
    return regress(model, batch) * torch.rand((), device="cpu", dtype=torch.float64)


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (recomputed, "rewinds"),
        (masked, "not known in advance"),
        (on_host, "draws on the host"),
    ],
)
def test_what_cannot_be_captured_runs_without_a_graph(loss, reason):
    (eager, step), data = both(mlp(nn.Dropout()), loss), batches(3)
    with pytest.warns(fstep.FallbackWarning, match=reason):
        state = train(step, data)
    assert_close(state, train(eager, data))
    assert Runtime.captures == 0


def test_it_needs_donation():
    with pytest.raises(ValueError, match="needs donate=True"):
        fstep.compile(both()[0], cuda_graphs=True)
