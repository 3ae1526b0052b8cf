"""`make_apply`, against the module with the same weights loaded."""

import copy

import pytest
import torch
from torch import nn

import fstep
from tests.support import (
    assert_close,
    assert_same,
    batches,
    classify,
    full_chain,
    interpreted,
    mlp,
    snapshot,
)


@pytest.fixture(params=["eager", "compiled"])
def route(request):
    with interpreted():
        yield lambda fn: fn if request.param == "eager" else fstep.compile(fn, fullgraph=True)


def trained(model, seed=0):
    step = fstep.make_step(model, classify, full_chain())
    state = step.init(seed)
    for batch in batches():
        state, _ = step(state, batch)
    return state


def loaded(model, state, **options):
    twin = copy.deepcopy(model).eval()
    twin.load_state_dict(fstep.state_dict(model, state, **options))
    return twin


@pytest.mark.parametrize("weights", ["params", "ema"])
def test_it_gives_what_the_model_gives_in_eval_mode(route, weights):
    model = mlp(nn.BatchNorm1d(8), nn.Dropout(0.5))
    state, x = trained(model), batches()[0]["x"]
    output = route(fstep.make_apply(model, weights=weights))(state, x)
    assert_close(output, loaded(model, state, weights=weights)(x).detach())
    assert model.training
    assert not output.requires_grad


def test_draws_need_a_seed_and_nothing_is_changed(route):
    model = mlp(nn.BatchNorm1d(8), nn.Dropout(0.5))
    state, x = trained(model), batches()[0]["x"]
    before, generator = snapshot(state), torch.get_rng_state()
    eager = fstep.make_apply(model, training=True)
    apply = route(eager)
    with pytest.raises(ValueError, match="was given no seed"):
        apply(state, x)
    outputs = [apply(state, x, seed=seed) for seed in (0, 1, 2, 0)]
    assert_same(outputs[0], outputs[3])
    assert not torch.equal(outputs[0], outputs[1])
    assert_close(outputs[2], eager(state, x, seed=2))
    assert getattr(apply, "compilations", 1) == 1
    assert_same(state, before)
    assert torch.equal(generator, torch.get_rng_state())


def test_it_returns_a_transformers_output(route):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2))
    state, tokens = fstep.make_step(model, classify, fstep.sgd()).init(), torch.randint(9, (2, 4))
    output = route(fstep.make_apply(model, lambda m, x: m(x, use_cache=False)))(state, tokens)
    expected = model.eval()(tokens, use_cache=False)
    assert type(output) is type(expected)
    assert_close(output.logits, expected.logits.detach(), 1e-5)


def test_in_a_sweep_each_member_uses_its_weights(route):
    model, x = mlp(nn.Dropout(0.5)), batches()[0]["x"]
    states = [trained(model, seed) for seed in range(2)]
    outputs = route(fstep.sweep(fstep.make_apply(model)))(fstep.stack(states), x)
    assert_close(outputs, torch.stack([loaded(model, state)(x).detach() for state in states]))
    with pytest.raises(ValueError, match="was given no seed"):
        route(fstep.sweep(fstep.make_apply(model, training=True)))(fstep.stack(states), x)


def test_it_is_differentiated_by_the_weights_and_by_the_input(route):
    model, x = mlp(), batches()[0]["x"]
    state, apply = trained(model), fstep.make_apply(model)

    def slopes(state, x):
        def total(params, x):
            return apply(state.replace(params=params), x).square().sum()

        return torch.func.grad(total, (0, 1))(dict(state.params), x)

    twin, tracked = loaded(model, state), x.clone().requires_grad_()
    twin(tracked).square().sum().backward()
    expected = {name: p.grad for name, p in twin.named_parameters()}, tracked.grad
    assert_close(route(slopes)(state, x), expected)
    total = route(apply)(state, tracked).square().sum()
    assert_close(torch.autograd.grad(total, tracked)[0], expected[1])


def test_mistakes_are_named():
    state = trained(mlp())
    with pytest.raises(ValueError, match="another model"):
        fstep.make_apply(nn.Linear(2, 2))(state, torch.ones(2))
    with pytest.raises(ValueError, match="no weights called 'swa'"):
        fstep.make_apply(mlp(), weights="swa")(state, batches()[0]["x"])
    with pytest.raises(TypeError, match="needs fn"):
        fstep.make_apply({"w": torch.ones(2)})
