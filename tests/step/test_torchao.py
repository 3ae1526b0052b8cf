"""A frozen base that torchao has quantized, under peft's adapters."""

import warnings

import pytest
import torch
from torch import nn

import fstep
from tests.step.test_pretrained import with_lora
from tests.support import assert_close, assert_same, classify, train


def quantized(kind):
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32))
    with warnings.catch_warnings(action="ignore"):  # Of merging, and of torchao's own imports.
        from torchao import quantization as ao

        configs = {
            "int8": ao.Int8WeightOnlyConfig(),
            "int4": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(16)),
            "float8": ao.Float8WeightOnlyConfig(),
        }
        if kind in configs:
            ao.quantize_(model, configs[kind])
        for layer in model[::2] if kind == "nf4" else ():
            layer.weight = nn.Parameter(ao.to_nf4(layer.weight.detach(), 16, 4), False)
        return with_lora(model, target_modules=["0", "2"], init_lora_weights=False)


def data():
    return [{"x": torch.randn(6, 32), "y": torch.randint(32, (6,))} for _ in range(4)]


def assert_trains_as_in_torch(model, step):
    batches, optimizer = data(), torch.optim.SGD(model.parameters(), 0.1)
    state = train(step, batches)
    for batch in batches:
        optimizer.zero_grad()
        classify(model, batch).backward()
        optimizer.step()
    expected = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert_close(dict(state.params), expected, 1e-5)


@pytest.mark.parametrize("kind", ["int8", "int4", "float8", "nf4"])
def test_adapters_train_and_resume(kind, route, tmp_path, caplog):
    model, batches = quantized(kind), data()
    step = route(fstep.make_step(model, classify, fstep.sgd(0.1)))
    with fstep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(train(step, batches[:2]))
        checkpoints.wait()
        other = fstep.make_step(quantized(kind), classify, fstep.sgd(0.1))
        restored = checkpoints.restore(like=other.init(donate=True))
    assert_same(train(step, batches[2:], restored).params, train(step, batches).params)
    assert getattr(step, "compilations", 1) == 1
    assert "was not compared" not in caplog.text
    assert_trains_as_in_torch(model, step)


def test_it_compiles_with_inductor():
    model = quantized("int8")
    step = fstep.make_step(model, classify, fstep.sgd(0.1))
    assert_trains_as_in_torch(model, fstep.compile(step, donate=True, fullgraph=True))
