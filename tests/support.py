"""Small models, and plain PyTorch as the reference."""

import contextlib
import copy
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import fstep
from fstep.compiler.backends.base import Lowered
from fstep.step.rng import seed_for


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 3)).double()


def batches(count=4, size=6):
    return [batch_of(size) for _ in range(count)]


def batch_of(size=6):
    return {"x": torch.randn(size, 4, dtype=torch.float64), "y": torch.randint(3, (size,))}


def poisoned(batch, value=float("nan")):
    x = batch["x"].clone()
    x[0, 0] = value
    return batch | {"x": x}


def classify(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"])


def full_chain():
    return fstep.chain(
        fstep.skip_nonfinite(),
        fstep.clip_by_global_norm(1.0),
        fstep.adamw(fstep.warmup_cosine(0.01, warmup_steps=2, total_steps=50, start=0.001)),
        fstep.ema(0.9),
    )


def train(step, data, state=None):
    state = step.init() if state is None else state
    for batch in data:
        state, _ = step(state, batch)
    return state


def torch_train(model, loss_fn, data, make_optimizer, *, before=None, after=None):
    """A trained copy of the model. Each step is seeded as fstep's is, so dropout agrees too."""
    model = copy.deepcopy(model)
    optimizer = make_optimizer(model)
    for number, batch in enumerate(data):
        torch.manual_seed(seed_for(0, number, 0))
        optimizer.zero_grad()
        loss_fn(model, copy.deepcopy(batch)).backward()
        for p in model.parameters():
            if p.grad is not None and p.grad.is_sparse:
                p.grad = p.grad.to_dense()
        if before:
            before(model)
        optimizer.step()
        if after:
            after(model)
    return model


def interpret(backend, module, context):
    """In place of a back end's `compile`: the graph as it is."""
    module.recompile()
    return Lowered("interpreter", lambda inputs: module.forward(*inputs))


@contextlib.contextmanager
def interpreted():
    """Inside, graphs run as they were traced and rewritten, without Inductor."""
    backends = "fstep.compiler.backends"
    with (
        mock.patch(f"{backends}.cpu.backend.ReplayBackend.compile", interpret),
        mock.patch(f"{backends}.inductor.backend.InductorBackend.compile", interpret),
        mock.patch("fstep.compiler.dynamo._compile", _run_as_it_is),
    ):
        yield


def _run_as_it_is(module, inputs):
    return module.forward


def named(tree):
    return dict(zip(fstep.tree.paths(tree), fstep.tree.leaves(tree), strict=True))


def snapshot(tree):
    return fstep.tree.map(torch.clone, tree)


def assert_close(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(
        named(actual), named(expected), rtol=tolerance, atol=tolerance, equal_nan=True
    )


def assert_same(actual, expected):
    assert_close(actual, expected, tolerance=0)


def assert_matches(model, state, reference, tolerance=1e-9):
    assert_close(dict(fstep.state_dict(model, state)), dict(reference.state_dict()), tolerance)


def assert_refused(after, before):
    """Only the counters have moved."""
    moved = {"step": before.step + 1, "skip_streak": before.skip_streak + 1}
    assert_same(after, before.replace(**moved, scaler=after.scaler))
