"""Activation checkpointing and transformers' attention, in a sweep and for each example."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fstep
from fstep.step import vmap
from tests.support import assert_close, batch_of, batches, classify, mlp, train


@pytest.fixture(autouse=True)
def without_a_loop(monkeypatch):
    if torch.__version__ >= "2.13":  # Before, a checkpoint has a part without a rule for `vmap`.
        monkeypatch.delattr(vmap, "loop")


class Block(nn.Sequential):
    recomputes = False

    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 8))

    def forward(self, x):
        run = super().forward
        return checkpoint(run, x, use_reentrant=False) if self.recomputes else run(x)


@pytest.mark.parametrize("how", ["torch", "remat"])
@pytest.mark.parametrize("where", ["sweep", "per_example"])
def test_checkpointing_changes_no_result(route, how, where):
    model, data = mlp(Block()), batches(2)
    if where == "per_example" and torch.__version__ < "2.13":
        model[1][1].p = 0.0  # Examples that take turns have other masks than those under `vmap`.
    options = {"gradients": fstep.clip_per_example(0.5)} if where == "per_example" else {}
    plain = fstep.make_step(model, classify, fstep.sgd(0.1), **options)
    expected = [train(plain, data, plain.init(seed)) for seed in range(2)]
    model[1].recomputes = how == "torch"
    step = plain.replace(remat="1" if how == "remat" else ())
    if where == "sweep":
        states = train(route(fstep.sweep(step)), data, fstep.stack(map(step.init, range(2))))
        assert_close(states, fstep.stack(expected))
    else:
        assert_close(train(route(step), data), expected[0])


def test_a_sweep_holds_no_checkpointed_activation():
    model, hidden, alive = mlp(Block(), Block()), [], []

    def note(module, args, output):
        alive.append(sum(storage() is not None for storage in hidden))
        hidden.append(weakref.ref(torch.func.debug_unwrap(output).untyped_storage()))

    for block in model[1:3]:
        block[2].register_forward_hook(note)
    step = fstep.make_step(model, classify, fstep.sgd(0.1), remat=["1", "2"])
    fstep.sweep(step)(fstep.stack([step.init()] * 2), batch_of())
    assert alive[-4:] == [0, 0, 0, 0]


def tiny(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        name, intermediate_size=8, bos_token_id=0, eos_token_id=0, **sizes
    )
    model = transformers.AutoModel.from_config(config).double().train()
    assert model.config._attn_implementation == "sdpa"
    return model


def first_features(model, batch):
    return model(**batch).last_hidden_state[:, :2, 0].square().mean()


def padded():
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [1, 1, 1, 0]])
    return {"input_ids": torch.randint(1, 11, (3, 4)), "attention_mask": mask}


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama"])
def test_members_with_their_own_masks_equal_their_solo_runs(name):
    model, data = tiny(name), [padded(), padded() | {"attention_mask": torch.ones(3, 4).long()}]
    model.config.use_cache = False
    model.activation_checkpointing_enable()
    step = fstep.make_step(model, first_features, fstep.sgd(0.1))
    both = {key: torch.stack([batch[key] for batch in data]) for key in data[0]}
    states, _ = fstep.sweep(step, shared_batch=False)(fstep.stack(map(step.init, range(2))), both)
    for seed, batch in enumerate(data):
        assert_close(fstep.member(states, seed), step(step.init(seed), batch)[0], 1e-6)


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_each_examples_gradient_is_clipped(route, name):
    model, batch = tiny(name).eval(), padded()
    clip = fstep.clip_per_example(0.1)
    step = fstep.make_step(
        model, first_features, fstep.sgd(1.0), gradients=clip, allow_eval_mode=True
    )
    state, _ = route(step)(step.init(), batch)
    weights, expected = dict(model.named_parameters()), dict(step.init().params)
    for index in range(3):
        loss = first_features(model, {key: rows[index, None] for key, rows in batch.items()})
        grads = torch.autograd.grad(loss, weights.values(), materialize_grads=True)
        factor = min(1, 0.1 / (torch.cat([g.flatten() for g in grads]).norm() + 1e-6))
        for key, grad in zip(weights, grads, strict=True):
            expected[key] = expected[key] - factor * grad / 3
    torch.testing.assert_close(dict(state.params), expected, rtol=1e-6, atol=1e-6)
