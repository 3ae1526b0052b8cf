"""Taps against autograd on the unsplit batch, and a printed step."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fstep
from tests.support import assert_close, batch_of, classify, mlp


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.stem = nn.Linear(4, 8)
        self.block = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 3))
        self.reentrant = reentrant

    def forward(self, x):
        if self.reentrant is None:
            return self.block(self.stem(x))
        return checkpoint(self.block, self.stem(x), use_reentrant=self.reentrant)


def weighted(logits, labels):
    losses = F.cross_entropy(logits, labels, reduction="none")
    return fstep.Mean((losses * labels).sum(), labels.sum())


def loss_fn(model, batch):
    return weighted(model(batch["x"]), batch["y"])


def expected(model, batch):
    stem = model.stem(batch["x"])
    hidden = model.block[0](stem)
    loss = weighted(model.block[2](hidden.relu()), batch["y"]).value
    grads = torch.autograd.grad(loss, [stem, hidden])
    names = [f"{of}/{path}" for of in ("activations", "grads") for path in ("stem", "block.0")]
    return dict(zip(names, [stem.detach(), hidden.detach(), *grads], strict=True))


TAPS = [fstep.tap(["stem", "*.0"], fstep.Output, of=of) for of in ("activations", "grads")]


def tapped(metrics):
    return {name: metric.tree for name, metric in metrics.items() if "/" in name}


@pytest.mark.parametrize(
    ("reentrant", "options"),
    [(None, {"freeze": "stem.*"}), (False, {"microbatches": 2}), (True, {})],
    ids=["frozen stem", "checkpoint and microbatches", "reentrant checkpoint"],
)
def test_taps_see_the_whole_batch_once_and_change_nothing(route, reentrant, options):
    model, batch = Net(reentrant).double(), batch_of() | {"y": torch.tensor([0, 1, 0, 2, 2, 1])}
    plain = fstep.make_step(model, loss_fn, fstep.adam(), **options)
    state, metrics = route(plain.replace(taps=TAPS))(plain.init(), batch)
    assert_close(tapped(metrics), expected(model, batch))
    assert_close(state, plain(plain.init(), batch)[0])
    assert not any(module._forward_hooks for module in model.modules())


def test_the_default_is_the_mean_magnitude_also_of_uneven_parts():
    model, batch = Net().double(), batch_of(7)
    taps = [fstep.tap("stem"), fstep.tap(lambda name, _: name == "stem", of="grads")]
    step = fstep.make_step(model, loss_fn, fstep.sgd(), taps=taps, microbatches=3)
    state, reference = step.init(), expected(model, batch)
    with torch.inference_mode():
        _, metrics = step(state, batch)
    for name in ("activations/stem", "grads/stem"):
        assert_close(metrics[name].value, reference[name].abs().mean())


def test_gradients_are_unscaled_under_fp16():
    model, batch = Net(), batch_of()
    batch["x"] = batch["x"].float()
    step = fstep.make_step(model, loss_fn, fstep.sgd(), taps=TAPS, precision="fp16")
    assert_close(tapped(step(step.init(), batch)[1]), expected(model, batch), 2e-3)


def test_taps_in_a_sweep_and_with_other_gradients(route):
    model, batch = Net().double(), batch_of()
    step = fstep.make_step(model, loss_fn, fstep.sgd(), taps=TAPS, gradients=fstep.sam())
    _, metrics = route(fstep.sweep(step))(fstep.stack([step.init()] * 2), batch)
    assert_close(tapped(fstep.member(metrics, 1)), expected(model, batch))
    _, metrics = route(step.replace(gradients=fstep.clip_per_example(1.0)))(step.init(), batch)
    own = [expected(model, {k: v[row : row + 1] for k, v in batch.items()}) for row in range(6)]
    assert_close(tapped(metrics), fstep.tree.map(lambda *rows: torch.cat(rows), *own))


def test_a_module_that_runs_twice_and_returns_a_tuple():
    def loss(model, x):
        return model(x)[0].sum() + model(2 * x)[0].sum()

    model, x = nn.GRU(2, 3).double(), torch.randn(5, 2, dtype=torch.float64)
    taps = [fstep.tap("", lambda h: fstep.Max(h.max()), name="top"), fstep.tap("", of="grads")]
    step = fstep.make_step(model, loss, fstep.sgd(), taps=taps)
    _, metrics = step(step.init(), x)
    assert_close(metrics["top"].value, torch.maximum(model(x)[0].max(), model(2 * x)[0].max()))
    assert (float(metrics["grads"]), metrics["grads"].count) == (1, 30)


def test_mistakes_are_named():
    def run(*taps):
        model = nn.ModuleDict({"net": mlp()})
        step = fstep.make_step(model, lambda m, b: classify(m["net"], b), fstep.sgd(), taps=taps)
        step(step.init(), batch_of())

    with pytest.raises(ValueError, match=r"matches nothing.*net\.0"):
        run(fstep.tap("head"))
    with pytest.raises(ValueError, match="Two taps"):
        run(fstep.tap("net"), fstep.tap("net", torch.std))
    with pytest.raises(ValueError, match="activations/net must be a scalar"):
        run(fstep.tap("net", torch.abs))
    with pytest.raises(TypeError, match="takes a list"):
        run("net")
    with pytest.warns(UserWarning, match="saw nothing"):
        run(fstep.tap(""))


def test_a_step_prints_as_the_calls_that_made_it():
    schedule = fstep.warmup_cosine(fstep.hyper("lr", 0.01), warmup_steps=2, total_steps=50)
    by_hand = fstep.Transform(
        "mine", lambda params, buffers: None, lambda flow, opt_state: (flow, opt_state)
    )
    groups = fstep.partition(
        body=("0.*", fstep.adamw(schedule, betas=(0.9, 0.95))),
        head=("*", fstep.sgd(0.1)),
    )
    transform = fstep.chain(by_hand, fstep.clip_by_global_norm(1.0), groups)
    step = fstep.make_step(mlp(), classify, transform, microbatches=2, gradients=fstep.sam(0.1))
    assert repr(step) == PRINTED


PRINTED = """\
Step(
    <Sequential, training 67 values>,
    classify,
    chain(
        mine(),
        clip_by_global_norm(max_norm=1.0),
        partition(
            body=(
                '0.*',
                adamw(
                    lr=warmup_cosine(
                        peak=hyper('lr', 0.01),
                        warmup_steps=2,
                        total_steps=50,
                    ),
                    betas=(0.9, 0.95),
                ),
            ),
            head=('*', sgd(lr=0.1)),
        ),
    ),
    microbatches=2,
    gradients=sam(rho=0.1),
)"""
