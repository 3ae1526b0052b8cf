"""`foreach` equals a loop: where it joins leaves, as on a GPU, and where it is traced."""

from unittest import mock

import pytest
import torch
from torch import nn

import fstep
from fstep.core import foreach as module
from fstep.core.foreach import foreach, rows_of
from tests.support import assert_close, batches, classify, full_chain, mlp, poisoned, train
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
