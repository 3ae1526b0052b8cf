"""`foreach` equals a loop: where it is recorded, where it joins leaves, and where it is traced."""

from unittest import mock

import pytest
import torch
from torch import nn

import fstep
from fstep.core import foreach as module
from fstep.core.foreach import foreach, rows_of
from tests.support import (
    assert_close,
    assert_matches,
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
from tests.transforms.library import OPTIMIZERS, OTHERS


def joining(monkeypatch):
    monkeypatch.setattr(module, "is_on_accelerator", lambda tensor: not tensor.is_meta)
    monkeypatch.setattr("fstep.core.numerics.is_readable", lambda tensor: False)


def awkward_leaves():
    shapes = [(3,), (2, 5), (), (0, 2), (1,), (40,), (7,), (6,), (5,), (4,)]
    leaves = [torch.randn(shape) for shape in shapes]
    leaves += [torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.randn(4, 3).t()]
    leaves += [torch.randn(4, 4)[:, ::2], torch.randn(3, dtype=torch.complex64)]
    leaves += [
        torch.randn(size).to(dtype) for size in (2, 3, 4) for dtype in (torch.half, torch.double)
    ]
    return {str(number): leaf for number, leaf in enumerate(leaves)}


@pytest.mark.parametrize("bucket", [20, 1000])
def test_joined_leaves_give_the_bits_and_strides_of_a_loop(bucket, monkeypatch):
    def function(a, b, factor):
        calls.append(a)
        return a * factor + b, a != b

    calls, leaves = [], awkward_leaves()
    rows = {k: (x, x.flip(-1).clone(), x.new_full((), int(k))) for k, x in leaves.items()}
    rows["other strides"] = (torch.randn(3, 3), torch.randn(3, 3).t(), torch.tensor(2.0))
    expected = {key: function(*row) for key, row in rows.items()}
    joining(monkeypatch)
    monkeypatch.setattr(module, "BUCKET", bucket)
    results = foreach(function, rows)
    torch.testing.assert_close(results, expected, rtol=0, atol=0, check_stride=True)
    assert len(calls) < 2 * len(rows) - 5
    assert all(x.untyped_storage().nbytes() == x.nbytes for x, _ in results.values())


@pytest.mark.parametrize("transform", [full_chain(), *OPTIMIZERS, *OTHERS], ids=repr)
def test_every_transform_on_joined_leaves(transform, monkeypatch):
    model = mlp(nn.Tanh(), nn.BatchNorm1d(8), nn.Tanh(), nn.BatchNorm1d(8))
    step, data = fstep.make_step(model, classify, transform, microbatches=2), batches(3)
    data += [poisoned(data[0])] if "skip" in repr(transform) else []
    expected = train(step, data)
    joining(monkeypatch)
    assert_close(train(step, data), expected)


def arithmetic(a, b, factor):
    square = b * b
    moved = torch.lerp(a, square, 0.1)
    step = -moved / (square.clamp_min(0.5).sqrt() * (factor + 1) + HALF)
    return torch.addcmul(0.9 * a, step, factor), moved, b, 2 * factor


HALF = torch.tensor(0.5)


@pytest.mark.parametrize("large", [4, 30, 1000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_recorded_function_gives_the_bits_and_strides_of_a_loop(dtype, large, monkeypatch):
    leaves = {k: x.to(dtype) for k, x in awkward_leaves().items() if not x.is_complex()}
    rows = {k: (x, x.flip(-1).clone(), x.new_full((), int(k))) for k, x in leaves.items()}
    square, factor = torch.randn(7, 7, dtype=dtype), torch.tensor(2.0, dtype=dtype)
    rows["other strides"] = (square, square.t(), factor)
    rows["broadcast"] = (square, square[:1], factor)
    expected, before = {key: arithmetic(*row) for key, row in rows.items()}, snapshot(rows)
    monkeypatch.setattr(module, "LARGE", large)
    monkeypatch.setattr(module, "_CACHED", 2 * large)
    results = foreach(function := mock.Mock(wraps=arithmetic), rows)
    torch.testing.assert_close(results, expected, rtol=0, atol=0, check_stride=True)
    assert function.call_count <= 5  # The recording, a 0-d row, and large ones of two layouts.
    assert_same(rows, before)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x != x,
        lambda x: x if x.sum() > 0 else -x,
        lambda x: torch.add(x, x, alpha=3),
        lambda x: x * torch.tensor(1j),
        lambda x: x.double() + 1,
        lambda x: 1 - x,
        lambda x: HALF / x - HALF,
        lambda x: (x, HALF),
    ],
)
def test_what_cannot_be_recorded_is_called_for_each_leaf(function):
    leaves = {str(size): torch.randn(size) for size in range(1, 6)}
    assert_same(foreach(function, rows_of(leaves)), {k: function(x) for k, x in leaves.items()})


@pytest.mark.parametrize("transform", [full_chain(), *OPTIMIZERS, *OTHERS], ids=repr)
def test_every_transform_gives_the_bits_of_a_loop_when_recorded(transform, monkeypatch):
    model = mlp(nn.Tanh(), nn.BatchNorm1d(8), nn.Tanh(), nn.BatchNorm1d(8)).float()
    step = fstep.make_step(model, classify, transform, microbatches=2)
    data = [batch | {"x": batch["x"].float()} for batch in batches(3)]
    monkeypatch.setattr(module, "LARGE", 20)
    recorded = train(step, data)
    monkeypatch.setattr(module, "_recorded", lambda function, rows: None)
    assert_same(recorded, train(step, data))


def test_large_leaves_train_as_in_torch():
    def loss_fn(model, batch):  # The gradient of `sgn` is a tensor that cannot be written into.
        return classify(model, batch) + model.idle.sgn().sum()

    model = mlp(nn.Linear(8, 5000), nn.Tanh(), nn.Linear(5000, 8))
    model.idle, data = nn.Parameter(torch.randn(module.LARGE, dtype=torch.float64)), batches()
    step = fstep.make_step(model, loss_fn, fstep.adamw(0.01))
    reference = torch_train(model, loss_fn, data, lambda m: torch.optim.AdamW(m.parameters(), 0.01))
    assert_matches(model, train(step, data), reference)


def test_a_trace_calls_the_function_once_for_each_kind_of_leaf(without_inductor):
    def update(flow, opt_state):
        def moved(p, g):
            record(p.dtype)
            return p - (g * (flow.loss / 100)).to(p.dtype)

        return flow.replace(params=foreach(moved, rows_of(flow.params, flow.grads))), opt_state

    record, dtypes = mock.Mock(), [torch.float32, torch.float64]
    model = {
        f"{n} {dtype}": torch.randn(2, n, dtype=dtype).t() for n in (2, 3, 4) for dtype in dtypes
    }
    transform = fstep.Transform("moved", lambda params, buffers: None, update)
    step = fstep.make_step(model, lambda m, x: sum(p.sin().sum() for p in m.values()), transform)
    state = train(fstep.compile(step, donate=True, fullgraph=True, verify=False), [None] * 2)
    calls = [call.args[0] for call in record.call_args_list]
    assert calls == dtypes
    assert_close(state, train(step, [None] * 2))
