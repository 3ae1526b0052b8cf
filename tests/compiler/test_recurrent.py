"""Recurrent layers and packed sequences, against plain torch."""

import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import fstep
from fstep.compiler.backends.cpu.backend import ReplayBackend
from fstep.compiler.backends.cpu.kernels import recurrence
from fstep.compiler.backends.cpu.processor import processor
from fstep.compiler.passes.nodes import is_symbolic
from fstep.core.operations import IMPLEMENTATIONS
from tests import zoo
from tests.compiler import test_kernels
from tests.support import assert_close, assert_matches, interpret, torch_train, train
from tests.test_models import check, one_graph

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")

LAYERS = {
    "lstm": lambda: nn.LSTM(2, 3, 2, batch_first=True, dropout=0.4, bidirectional=True),
    "projections": lambda: nn.LSTM(2, 5, proj_size=3, bidirectional=True, bias=False),
    "gru": lambda: nn.GRU(2, 3, 2, dropout=0.4),
    "tanh": lambda: nn.RNN(2, 3, bias=False, bidirectional=True),
    "relu": lambda: nn.RNN(2, 3, nonlinearity="relu", batch_first=True),
}


@pytest.fixture
def graphs(without_inductor, monkeypatch):
    """The graphs that reach a back end."""

    def note(backend, module, context):
        found.append(module.graph)
        return interpret(backend, module, context)

    found = []
    monkeypatch.setattr(ReplayBackend, "compile", note)
    return found


def sequences(batch=4, length=5):
    lengths = torch.randint(1, length + 1, (batch,))
    lengths[1] = length
    return {"x": torch.randn(batch, length, 2, dtype=torch.float64), "lengths": lengths}


def scalar(*results):
    """A loss to which each entry matters in another way."""
    tensors = [x.flatten() for x in fstep.tree.leaves(results)]
    return sum((x + torch.arange(x.shape[0])).sin().mean() for x in tensors)


def packed(batch):
    return pack_padded_sequence(batch["x"], batch["lengths"], True, enforce_sorted=False)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
def test_layers_with_a_learnt_initial_state(layer, is_packed, graphs):
    def loss(model, batch):
        x = batch["x"] if model.rnn.batch_first else batch["x"].transpose(0, 1)
        initial = tuple(model.initial) if len(model.initial) > 1 else model.initial[0]
        output, final = model.rnn(packed(batch) if is_packed else x, initial)
        output = pad_packed_sequence(output, padding_value=2)[0] if is_packed else output
        return scalar(F.dropout(output.relu_(), 0.1), final)  # It draws where they have left off.

    rnn = LAYERS[layer]()
    rows = rnn.num_layers * (1 + rnn.bidirectional)
    widths = [3, rnn.hidden_size] if isinstance(rnn, nn.LSTM) else [3]
    initial = nn.ParameterList(torch.randn(rows, 4, width) for width in widths)
    check(lambda: (zoo.Net(None, rnn=rnn, initial=initial), loss, sequences), one_graph, steps=2)
    assert not any(map(is_symbolic, graphs[0].nodes))


def tagging(model, batch):
    return scalar(pad_packed_sequence(model(packed(batch))[0], True), model(batch["x"])[0])


def test_a_graph_has_as_many_nodes_for_any_length(graphs):
    step = fstep.make_step(nn.GRU(2, 3, batch_first=True).double(), tagging, fstep.sgd())
    train(fstep.compile(step, exact_shapes=2, verify=False), [sequences(4, 5), sequences(4, 50)])
    assert len(graphs[0].nodes) == len(graphs[1].nodes)


def reads_packed_data(model, batch):
    return (model(packed(batch))[0].data[:, :2] - packed(batch).data).square().mean()


def changes_packed_data(model, batch):
    first, second = packed(batch), packed(batch)
    first.data.mul_(2)
    rebuilt = PackedSequence(second.data.tanh(), *second[1:])
    return scalar(model(first)[1], pad_packed_sequence(model(rebuilt)[0]))


def pads_with_nans_and_to_a_length(model, batch):
    lengths = (batch["lengths"] - 1).clamp_min(1).sort(descending=True).values
    x = batch["x"].masked_fill((torch.arange(5) >= lengths[:, None])[..., None], torch.nan)
    output = model(pack_padded_sequence(x, lengths, True))[0]
    return scalar([pad_packed_sequence(output, total_length=n) for n in (5, 7)])


def checkpoints(model, batch):
    return checkpoint(tagging, model, batch, use_reentrant=False)


def takes_a_second_derivative(model, batch):
    x = batch["x"].requires_grad_()
    output = pad_packed_sequence(model(packed(batch), model(x)[1])[0])[0]
    grads = torch.autograd.grad(scalar(output), [x, model.weight_hh_l0], create_graph=True)
    return scalar(grads)


def takes_a_jacobian(model, batch):
    slopes = torch.autograd.functional.jacobian(lambda x: model(x)[0], batch["x"], vectorize=True)
    return scalar(model(batch["x"] + slopes.mean()))


def has_no_batch_dimension(model, batch):
    return scalar(model(batch["x"][0]))


@pytest.mark.parametrize(
    "loss",
    [
        *(reads_packed_data, changes_packed_data, pads_with_nans_and_to_a_length, checkpoints),
        *(takes_a_second_derivative, takes_a_jacobian, has_no_batch_dimension),
    ],
)
def test_other_uses(loss, without_inductor):
    layers, dropout = (2, 0.4) if loss is checkpoints else (1, 0)
    model = nn.LSTM(2, 3, layers, batch_first=True, dropout=dropout).double()
    length = 2 if loss in (takes_a_second_derivative, takes_a_jacobian) else 5
    check(lambda: (model, loss, lambda: sequences(4, length)), one_graph, steps=2)


def test_the_longest_sequence_sets_the_padded_length(without_inductor):
    def loss(model, batch):
        return pad_packed_sequence(model(packed(batch))[0])[0].mean()

    eager = fstep.make_step(nn.GRU(2, 3).double(), loss, fstep.sgd(0.1))
    step, batch = fstep.compile(eager, fullgraph=True), sequences()
    data = [batch | {"lengths": torch.tensor([2, 1, longest, 2])} for longest in (5, 3, 4, 5)]
    assert_close(train(step, data), train(eager, data))
    assert step.compilations == 2
    with pytest.raises(RuntimeError, match="has to be greater than 0"):
        step(step.init(), batch | {"lengths": torch.tensor([5, 0, 3, 3])})


def test_another_thread_can_pack_during_a_trace(without_inductor):
    def loss(model, batch):
        thread = threading.Thread(target=lambda: packed(real).data.numpy())
        thread.start()
        thread.join()
        return scalar(model(packed(batch))[1])

    real = sequences()
    train(one_graph(fstep.make_step(nn.GRU(2, 3).double(), loss, fstep.sgd())), [sequences()])


def test_a_sweep(without_inductor):
    model, batch = nn.GRU(2, 3).double(), sequences(2, 3)
    step = fstep.make_step(model, lambda m, b: scalar(m(b["x"])), fstep.sgd(fstep.hyper("lr", 1.0)))
    solos = [step.init().replace(hypers={"lr": lr}) for lr in (0.1, 0.2)]
    expected = fstep.stack([step(solo, batch)[0] for solo in solos])
    assert_close(one_graph(fstep.sweep(step))(fstep.stack(solos), batch)[0], expected)


@pytest.mark.parametrize("layer", ["projections", "gru", "tanh"])
def test_autocast_gives_torchs_dtypes(layer, without_inductor):
    def forward(state, x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x)

    model, x = LAYERS[layer]().eval().requires_grad_(False), torch.randn(5, 4, 2)
    state = fstep.make_step(nn.Linear(1, 1), tagging, fstep.sgd()).init()
    assert_close(fstep.compile(forward, fullgraph=True)(state, x), forward(state, x), 0.02)


def test_one_replay_serves_all_sizes(monkeypatch):
    def loss(model, batch):
        return scalar(pad_packed_sequence(model(packed(batch))[0], True))

    if processor().has_builtin_kernels:
        monkeypatch.setitem(IMPLEMENTATIONS, "recurrence", None)
        monkeypatch.setitem(IMPLEMENTATIONS, "recurrence_backward", None)
    model = nn.GRU(2, 9, bidirectional=True).double()
    data = [sequences(4, 5), sequences(9, 3), sequences(2, 2), sequences(70, 70)]
    step = fstep.compile(fstep.make_step(model, loss, fstep.sgd(0.1)), fullgraph=True, dynamic=True)
    reference = torch_train(model, loss, data, lambda m: torch.optim.SGD(m.parameters(), 0.1))
    assert_matches(model, train(step, data), reference)
    assert step.compilations == 1
    assert "CPU replay" in str(step.report())


@pytest.mark.skipif(not processor().has_builtin_kernels, reason="needs AVX2 or AVX-512")
@settings(max_examples=80)
@given(
    st.sampled_from([("lstm", 4), ("gru", 3), ("rnn_tanh", 1), ("rnn_relu", 1)]),
    st.tuples(st.integers(1, 4), st.integers(1, 30), st.sampled_from([1, 5, 8, 33, 64, 150])),
    st.tuples(st.booleans(), st.booleans(), st.booleans(), st.integers(1, 5)),
    test_kernels.DTYPES,
)
def test_the_kernels(cell, sizes, options, dtype):
    def tensor(*shape):
        return torch.randn(shape, dtype=dtype)

    (kind, gates), (steps, batch, size) = cell, sizes
    has_bias, has_projection, is_packed, threads = options
    width = size // 2 + 1 if has_projection and kind == "lstm" else size
    projection = tensor(width, size) / size if has_projection and kind == "lstm" else None
    weight, bias = tensor(gates * size, width) / width, tensor(gates * size) if has_bias else None
    last = projection, torch.randint(batch + 1, (steps,)) if is_packed else None
    inputs, states = tensor(steps, batch, gates * size), [tensor(batch, n) for n in (width, size)]
    inputs[0, 0, 0] = torch.nan if threads == 5 else 100
    forward = [kind, inputs, *states, weight, bias, *last]
    saved = torch.ops.fstep.recurrence(*forward)
    backward = [kind, tensor(steps + 1, batch, width), tensor(batch, size), *saved, weight, *last]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recurrence, "_LEAST_FOR_A_THREAD", 1)
        test_kernels.check("torch.ops.fstep.recurrence.default", forward, threads=threads)
        test_kernels.check("torch.ops.fstep.recurrence_backward.default", backward, threads=threads)
