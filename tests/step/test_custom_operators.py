"""Operators without a `vmap` rule, in sweeps and per-example clipping, against plain torch."""

import copy

import numpy as np
import pytest
import torch
from torch import Tensor, nn

import fstep
from tests.support import assert_close, batch_of, classify, mlp, train


@torch.library.custom_op("fstep_tests::sine", mutates_args=())
def sine(x: Tensor) -> Tensor:
    return torch.from_numpy(np.sin(x.numpy()))


sine.register_fake(lambda x: torch.empty_like(x))
sine.register_autograd(
    lambda ctx, grad: grad * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class OldStyle(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope


class WithoutRule(torch.autograd.Function):
    forward = staticmethod(lambda x: x.sin())
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    backward = staticmethod(lambda ctx, grad: grad * ctx.saved_tensors[0].cos())


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


OPERATORS = pytest.mark.parametrize(
    "operator", [sine, OldStyle.apply, WithoutRule.apply], ids=["custom", "old", "no rule"]
)


def with_twin(operator):
    twin = mlp(Apply(torch.sin))
    model = copy.deepcopy(twin)
    model[1].function = operator
    return model, twin


def gradients(model, batch):
    names, params = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(classify(model, batch), params), strict=True))


def clipped(model, loss_fn=classify, **options):
    method = fstep.clip_per_example(1.0)
    return fstep.make_step(model, loss_fn, fstep.sgd(1.0), gradients=method, **options)


@OPERATORS
def test_per_example_clipping(route, operator):
    (model, twin), batch = with_twin(operator), batch_of(3)
    expected = {name: p.detach().clone() for name, p in twin.named_parameters()}
    for row in range(3):
        grads = gradients(twin, {key: x[row : row + 1] for key, x in batch.items()})
        norm = torch.cat([g.flatten() for g in grads.values()]).norm()
        for name, grad in grads.items():
            expected[name] -= grad * min(1, 1 / (norm + 1e-6)) / 3
    assert_close(train(route(clipped(model)), [batch]).params, expected)


@OPERATORS
def test_a_sweep(route, operator):
    (model, twin), batch = with_twin(operator), batch_of()
    step = fstep.make_step(model, classify, fstep.sgd(fstep.hyper("lr", 0.0)))
    states = fstep.stack(step.init().replace(hypers={"lr": lr}) for lr in (0.25, 0.5))
    states, metrics = route(fstep.sweep(step))(states, batch)
    assert_close(metrics["loss"], classify(twin, batch).detach().expand(2))
    grads = gradients(twin, batch)
    for index, lr in enumerate((0.25, 0.5)):
        expected = {name: p.detach() - lr * grads[name] for name, p in twin.named_parameters()}
        assert_close(fstep.member(states, index).params, expected)


def test_a_sweep_of_per_example_clipping():
    (model, twin), batch = with_twin(sine), batch_of(2)
    states, _ = fstep.sweep(clipped(model))(fstep.stack([clipped(model).init()] * 2), batch)
    assert_close(fstep.member(states, 1), train(clipped(twin), [batch]))


def test_each_example_has_draws_of_its_own(route):
    def loss_fn(model, x):
        return sine(model["w"] * x).sum(), {"draws": fstep.Output(torch.rand(1))}

    step = route(clipped({"w": torch.ones(())}, loss_fn, microbatches=2))
    assert len(step(step.init(), torch.ones(4))[1]["draws"].tree.unique()) == 4


def test_no_example_reaches_a_buffer():
    def loss_fn(model, batch):
        loss = classify(model, batch)
        model.seen[0] = batch["x"].sum()
        return loss

    model, _ = with_twin(sine)
    model.register_buffer("seen", torch.zeros(1))
    step = clipped(model, loss_fn)
    with pytest.raises(ValueError, match="writes into seen"):
        step(step.init(), batch_of())


def test_many_examples_are_not_unrolled_into_one_graph(without_inductor):
    (model, twin), batch = with_twin(sine), batch_of(33)
    with pytest.warns(fstep.FallbackWarning, match="fstep_tests_sine has no vmap rule"):
        state = train(fstep.compile(clipped(model)), [batch])
    assert_close(state, train(clipped(twin), [batch]))


@pytest.mark.parametrize(
    ("operator", "name"), [(sine, "fstep_tests_sine"), (OldStyle.apply, "OldStyle")]
)
def test_under_func_grad_the_error_names_the_operator_and_the_fix(operator, name):
    step, batch = fstep.make_step(with_twin(operator)[0], classify, fstep.sgd()), batch_of()
    with pytest.raises(RuntimeError, match=f"{name} has no rules.*generate_vmap_rule"):
        torch.func.grad(lambda x: step(step.init(), batch | {"x": x})[1]["loss"])(batch["x"])
