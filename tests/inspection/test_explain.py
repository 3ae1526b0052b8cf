import inspect
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fstep
from tests.loop.common import bits

GUARDED = fstep.chain(fstep.skip_nonfinite(), fstep.adamw(0.1))
X = torch.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0], [7.0, 8.0]])


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def mean_loss(model, x):
    return model(x).mean()


def around(*middle, transform=GUARDED, loss_fn=mean_loss, **options):
    """A step whose model has `middle` between two layers, the first of which is the identity."""
    layers = [layer if isinstance(layer, nn.Module) else Apply(layer) for layer in middle]
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(*layers), nn.Linear(2, 1))
    nn.init.eye_(model[0].weight), nn.init.zeros_(model[0].bias)
    return fstep.make_step(model, loss_fn, transform, **options)


def explained(step, batch=X):
    state = step.init()
    found = fstep.explain(step, state, batch)
    assert found.skipped == bool(step(state, batch)[1]["skipped"])
    return found


def where(found):
    return found.place, found.name, found.operation


def transform(name, change, stage=None):
    return fstep.Transform(
        name, lambda p, b: None, lambda flow, opt_state: (change(flow), opt_state), stage
    )


def poison(name="poison"):
    return transform(name, lambda f: f.replace(grads={k: g / 0 for k, g in f.grads.items()}))


def test_a_sound_step():
    found = explained(around(torch.tanh))
    assert (found.place, found.skipped) == (None, False)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_it_names_the_leaf_that_matters(value):
    both = torch.stack([X, X])
    both[:, 1, 1] = value
    batch = {"unused": both[0], "x": [both[1]], "file": "a.png"}
    found = explained(around(loss_fn=lambda model, batch: mean_loss(model, batch["x"][0])), batch)
    assert where(found) == ("batch", "batch['x'][0]", None)


@pytest.mark.parametrize("weight", [math.nan, np.full(4, np.nan, np.float32)])
def test_it_names_a_number_or_an_array(weight):
    step = around(loss_fn=lambda model, b: (model(b["x"]) * torch.as_tensor(b["w"])).mean())
    assert explained(step, {"x": X, "w": weight}).name == "batch['w']"


def test_it_names_a_leaf_of_the_state():
    step = around()
    state = step.init()
    state = state.replace(params=state.params | {"2.bias": torch.tensor([math.nan])})
    assert where(fstep.explain(step, state, X)) == ("state", "state.params['2.bias']", None)


def test_it_names_the_module_the_operation_and_the_line():
    line, step = inspect.currentframe().f_lineno, around(nn.Tanh(), lambda x: (x - 2).log())
    found = explained(step)
    assert where(found) == ("forward", "1.1", "log")
    assert found.line == f"{__file__}:{line}"
    assert "nan from log in the forward pass of 1.1 (Apply)" in str(found)


def test_it_follows_a_write_into_a_view():
    def spoil(x):
        x = x.clone()
        x[:, 0].div_(0)
        x[0, 1] = -math.inf
        return x

    assert where(explained(around(spoil))) == ("forward", "1.0", "div_")


def test_it_names_an_operation_of_the_loss():
    step = around(loss_fn=lambda model, x: model(x).mean() / (x < 0).sum())
    assert where(explained(step)) == ("forward", None, "div")


class Faulty(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad / 0)


def root(x):
    return (x - 1).sqrt()


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize(
    ("layer", "operation"), [(root, "SqrtBackward0"), (Faulty.apply, "FaultyBackward")]
)
def test_it_names_the_module_of_a_backward_operation(layer, operation):
    found = explained(around(nn.ReLU(), layer, nn.Tanh()))
    assert where(found) == ("backward", "1.1", operation)
    assert "the gradient of 0." in str(found)


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_sees_into_an_activation_checkpoint(reentrant):
    block = Recomputed(nn.ReLU(), Apply(root), nn.Tanh())
    block.reentrant = reentrant
    assert where(explained(around(block))) == ("backward", "1.0.1", "SqrtBackward0")


def test_a_nan_that_where_hides_is_blamed_when_it_spoils_a_gradient():
    found = explained(around(lambda x: torch.where(x > 4.5, (x - 4.5).sqrt(), 0)))
    assert where(found) == ("forward", "1.0", "sqrt")


HIDDEN = torch.ones(4, 4, dtype=torch.bool).triu(1)
ADDED = torch.zeros(4, 4).masked_fill(HIDDEN, -math.inf)
ATTENTIONS = {
    "filled": lambda x: (x @ x.T).masked_fill(HIDDEN, -math.inf).softmax(-1) @ x,
    "closed over": lambda x: (x @ x.T + ADDED).softmax(-1) @ x,
    "a logarithm": lambda x: ((~HIDDEN).float().log() + x @ x.T).softmax(-1) @ x,
    "fused": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, ADDED)[0, 0],
    "uninitialised": lambda x: torch.empty_like(x).copy_(x),
}


@pytest.mark.parametrize("attention", ATTENTIONS.values(), ids=ATTENTIONS)
def test_a_mask_is_not_blamed(attention):
    assert explained(around(attention)).place is None
    assert where(explained(around(attention, lambda x: (-x).log()))) == ("forward", "1.1", "log")


@pytest.mark.parametrize("mask", ["filled", "closed over", "a logarithm"])
def test_nor_when_an_overflow_meets_it(mask):
    assert where(explained(around(ATTENTIONS[mask]), X * 1e20)) == ("forward", "1.0", "mm")


def test_a_row_that_is_all_masked_is_the_fault_of_the_softmax():
    def loss_fn(model, batch):
        return (model(batch["x"]) + batch["mask"]).softmax(-1).square().mean()

    step = around(loss_fn=loss_fn)
    assert explained(step, {"x": X, "mask": ADDED}).place is None
    found = explained(step, {"x": X, "mask": ADDED + ADDED.T.roll(-1, 0)})
    assert where(found) == ("forward", None, "_softmax")
    assert "-inf, harmless so far, by batch['mask']" in str(found)


def test_it_names_a_buffer_under_a_finite_loss():
    norm = nn.BatchNorm1d(2)
    found = explained(around(lambda x: x.detach(), norm), X * 1e30)
    assert found.name == "1.1"
    assert "batch_norm" in found.operation
    assert "running_var" in str(found)


def test_it_names_the_transform():
    groups = fstep.partition(head=("2.*", fstep.chain(poison(), GUARDED)), rest=("*", GUARDED))
    found = explained(around(transform=groups))
    assert where(found) == ("transform", "head/poison", "div")
    assert "refused by head/skip_nonfinite" in str(found)


def test_it_names_an_optimizer_that_no_guard_follows():
    found = explained(around(transform=fstep.sgd(1e38)))
    assert (found.place, found.name, found.skipped) == ("transform", "sgd", False)


def test_what_when_discards_is_not_blamed():
    idle = fstep.when(lambda flow: flow.state.step > 0, fstep.chain(poison(), GUARDED))
    assert explained(around(transform=idle)).place is None


def test_it_names_a_guard_that_refuses_finite_values():
    never = transform("never", lambda flow: flow.replace(accept=torch.tensor(False)))
    found = explained(around(transform=fstep.chain(never, poison(), GUARDED)))
    assert where(found) == ("guard", "never", None)
    found = explained(around(), X * 1e25)
    assert where(found) == ("guard", "skip_nonfinite", None)
    assert "overflows" in str(found)


def test_it_names_the_microbatch():
    found = explained(around(lambda x: (6.5 - x).log(), microbatches=4))
    assert (found.operation, found.microbatch) == ("log", 3)


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("compiled", [False, True])
def test_it_draws_what_the_step_drew(microbatches, compiled, without_inductor):
    step = around(nn.Dropout(0.1), torch.reciprocal, microbatches=microbatches)
    step = fstep.compile(step, donate=True) if compiled else step
    state, outcomes = step.init(), []
    for _ in range(10):
        before, generator = bits(state), torch.get_rng_state()
        ahead = fstep.explain(step, state, X)
        assert bits(state) == before
        assert torch.equal(generator, torch.get_rng_state())
        state, metrics = step(state, X)
        outcomes.append(bool(metrics["skipped"]))
        assert ahead.operation == ("reciprocal" if outcomes[-1] else None)
        if outcomes[-1]:
            assert bits(fstep.rewind(state, metrics)) == before
        else:
            with pytest.raises(ValueError, match="Only a skipped call"):
                fstep.rewind(state, metrics)
    assert set(outcomes) == {False, True}


def test_an_overflow_of_the_loss_scale_is_replayed_at_that_scale():
    step = around(precision="fp16")
    state, metrics = step(step.init(), X / 16)
    found = fstep.explain(step, fstep.rewind(state, metrics), X / 16)
    assert found.place == "backward"
    assert "loss scale was 65536" in str(found)
    assert "refused by the loss scaler" in str(found)
    assert fstep.explain(step, state, X / 16).place is None


def test_it_leaves_no_hooks_after_an_error():
    step, updates = around(), [part.update for part in GUARDED.parts]
    with pytest.raises(RuntimeError, match="shapes"):
        fstep.explain(step, step.init(), torch.ones(4, 3))
    assert [part.update for part in GUARDED.parts] == updates
    assert not nn.modules.module._global_forward_hooks
    assert not nn.modules.module._global_forward_pre_hooks


def test_it_takes_sparse_gradients_and_recurrent_layers():
    model = nn.Sequential(nn.Embedding(5, 2, sparse=True), Apply(Faulty.apply), nn.LSTM(2, 2))
    step = fstep.make_step(model, lambda model, x: model(x)[0].mean(), GUARDED)
    assert where(explained(step, torch.tensor([[1, 2]]))) == ("backward", "1", "FaultyBackward")


@pytest.mark.parametrize("method", ["sam", "clip_per_example"])
def test_it_follows_other_gradients(method):
    step = around(nn.ReLU(), lambda x: (x - 2).log(), gradients=getattr(fstep, method)(0.05))
    assert where(explained(step)) == ("forward", "1.1", "log")
    assert fstep.profile(step, step.init(), X, repeats=1).parts.keys() > {"forward", "backward"}


def test_it_refuses_what_is_no_step():
    with pytest.raises(TypeError, match="one step at a time"):
        fstep.explain(lambda state, batch: state, around().init(), X)


def test_a_refusal_by_accumulate_has_its_name():
    inner = fstep.chain(fstep.clip_by_value(1.0), fstep.skip_above_norm(10.0), fstep.sgd())
    model, transform = {"w": torch.zeros(())}, fstep.accumulate(2, inner)
    step = fstep.make_step(model, lambda m, _: m["w"].sqrt(), transform)
    assert "refused by accumulate." in str(explained(step))
