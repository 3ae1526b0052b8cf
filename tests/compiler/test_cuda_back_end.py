"""Whole steps through the CUDA back end, on CPU tensors, against eager code and plain torch."""

import pytest
import torch
from torch import nn

import fstep
from tests import zoo
from tests.compiler.as_if_cuda import cpu_as_device, needs_interpreter
from tests.compiler.faults import miscompiled
from tests.support import (
    assert_close,
    assert_refused,
    assert_same,
    batches,
    classify,
    full_chain,
    mlp,
    poisoned,
    snapshot,
    train,
)
from tests.test_models import check, one_graph
from tests.transforms.library import OPTIMIZERS, OTHERS, sign_momentum, with_foreach

pytestmark = needs_interpreter


@pytest.fixture
def counts(monkeypatch):
    return cpu_as_device(monkeypatch)


def assert_equals_eager(step, data, tolerance=1e-9, *, donate=True):
    compiled = fstep.compile(step, donate=donate, fullgraph=True, verify=False)
    ours, theirs = step.init(), step.init()
    for batch in data:
        (ours, metrics), (theirs, expected) = compiled(ours, batch), step(theirs, batch)
        assert_close((ours, metrics), (theirs, expected), tolerance)


@pytest.mark.parametrize("case", zoo.ONE_GRAPH + zoo.ALSO_ONE_GRAPH)
def test_the_zoo(case, counts):
    check(case, one_graph, steps=2)
    assert counts["launches"]


@pytest.mark.parametrize("case", [zoo.convolutions, zoo.boolean_mask])
def test_with_inductor_for_the_model(case, monkeypatch):
    counts = cpu_as_device(monkeypatch, inductor=True)
    check(case, one_graph, steps=2)
    assert counts["launches"]


@pytest.mark.parametrize("transform", OPTIMIZERS + OTHERS, ids=repr)
def test_every_transform(transform, counts):
    step = fstep.make_step(mlp(nn.Tanh(), nn.BatchNorm1d(8, affine=False)), classify, transform)
    assert_equals_eager(step, batches(3), 1e-7)


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "bf16"},
        {"precision": "fp16"},
        {"microbatches": 2},
        {"gradients": fstep.sam(0.05)},
        {"gradients": fstep.clip_per_example(0.5)},
    ],
)
def test_options_of_a_step(options, counts):
    data = [batch | {"x": batch["x"].float()} for batch in batches(3)]
    step = fstep.make_step(mlp().float(), classify, full_chain(), **options)
    assert_equals_eager(step, data, 1e-5)


def test_without_donation_the_old_state_is_left_alone(counts):
    step, data = fstep.make_step(mlp(nn.BatchNorm1d(8)), classify, full_chain()), batches(2)
    assert_equals_eager(step, data, donate=False)
    before = snapshot(state := step.init())
    fstep.compile(step, fullgraph=True)(state, data[0])
    assert_same(state, before)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_refused_update_changes_nothing(value, counts):
    step = one_graph(fstep.make_step(mlp(nn.BatchNorm1d(8)), classify, full_chain()))
    before = snapshot(state := train(step, data := batches(1)))
    assert_refused(step(state, poisoned(data[0], value))[0], before)


@pytest.mark.parametrize(
    "optimizer",
    [fstep.adamw(0.01), sign_momentum(), with_foreach(), fstep.from_torch(torch.optim.AdamW)],
    ids=repr,
)
def test_the_launches_are_fewer_than_the_leaves(optimizer, counts):
    model = {f"w{i}": torch.randn(i + 2, dtype=torch.float64) for i in range(12)}
    transform = fstep.chain(
        fstep.skip_nonfinite(), fstep.clip_by_global_norm(1.0), optimizer, fstep.ema(0.9)
    )
    step = fstep.make_step(model, lambda m, x: torch.cat([*m.values()]).cumsum(0) @ x, transform)
    assert_equals_eager(step, [torch.randn(90, dtype=torch.float64)])
    assert counts["launches"] <= 8
    assert counts["parts"] == 1


def test_a_sweep_is_not_cut_into_many_parts(counts):
    transform = fstep.chain(fstep.clip_by_global_norm(1.0), fstep.adamw(fstep.hyper("lr", 0.1)))
    step = fstep.make_step(mlp(), classify, transform)
    state = fstep.stack([step.init().replace(hypers={"lr": lr}) for lr in (0.1, 0.2, 0.3)])
    sweep, data = fstep.sweep(step), batches(2)
    expected = train(sweep, data, state)
    assert_close(train(one_graph(sweep), data, state), expected)
    assert counts["parts"] <= 3


def test_a_cast_of_a_tensor_that_the_loss_has_just_changed(counts):
    def loss(model, batch):
        casts = [tensor.add_(1).float().sum() for tensor in tensors[:1]]
        casts += [tensor.float().sum() for tensor in tensors]
        return classify(model, batch) * sum(casts)

    results, step, data = [], fstep.make_step(mlp(), loss, fstep.sgd(0.01)), batches(2)
    for function in (step, one_graph(step)):
        tensors = [torch.ones(size, dtype=torch.float64) for size in (2, 3, 4, 5)]
        results.append((train(function, data), tensors))
    assert_close(*results)


def test_it_can_be_turned_off(counts):
    step, data = fstep.make_step(mlp(), classify, full_chain()), batches(2)
    compiled = fstep.compile(step, donate=True, fullgraph=True, without="multi_tensor")
    assert_close(train(compiled, data), train(step, data))
    assert counts["launches"] == 0


@pytest.mark.parametrize("donate", [False, True])
def test_the_check_sees_the_gradients(counts, donate):
    step = fstep.compile(fstep.make_step(mlp(), classify, fstep.sgd(0.0)), donate=donate)
    with miscompiled(torch.ops.aten.tanh_backward.default):
        result = fstep.verify(step, step.init(), batches(1)[0])
    wrong = [difference.leaf for difference in result.differences]
    assert wrong == ["the gradient of 0.weight", "the gradient of 0.bias"]
