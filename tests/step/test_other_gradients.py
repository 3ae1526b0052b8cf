"""SAM against its paper's two passes, and per-example clipping against Opacus."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fstep
from fstep.step.rng import seed_for
from tests.support import (
    assert_close,
    assert_matches,
    assert_refused,
    assert_same,
    batch_of,
    batches,
    classify,
    mlp,
    poisoned,
    snapshot,
    train,
)


def masked(model, batch):
    """Examples of class 0 do not count."""
    losses = F.cross_entropy(model(batch["x"]), batch["y"], reduction="none")
    return fstep.Mean((losses * batch["y"]).sum(), batch["y"].sum())


def update_of(step, batch, state=None):
    """The gradients, read off a step whose optimizer is `sgd(1.0)`."""
    state = step.init() if state is None else state
    before = snapshot(state.params)
    return fstep.tree.map(torch.sub, before, step(state, batch)[0].params)


def torch_sam(model, loss_fn, data, rho, adaptive=False):
    model = copy.deepcopy(model)
    params = [p for p in model.parameters() if p.requires_grad]
    for number, batch in enumerate(data):
        twin = copy.deepcopy(model)
        moved = [p for p in twin.parameters() if p.requires_grad]
        torch.manual_seed(seed_for(0, number, 0))
        grads = torch.autograd.grad(loss_fn(model, batch), params)
        with torch.no_grad():
            scales = [p.abs() if adaptive else 1 for p in params]
            norm = torch.cat([(s * g).flatten() for s, g in zip(scales, grads, strict=True)]).norm()
            for p, s, g in zip(moved, scales, grads, strict=True):
                p += rho * s**2 * g / norm
        torch.manual_seed(seed_for(0, number, 0))
        grads = torch.autograd.grad(loss_fn(twin, batch), moved)
        for p, g in zip(params, grads, strict=True):
            p.data -= 0.1 * g
    return model


@pytest.mark.parametrize("adaptive", [False, True])
def test_sam_moves_statistics_once_and_repeats_its_dropout(route, adaptive):
    model, data = mlp(nn.BatchNorm1d(8), nn.Dropout(0.3)), batches(3)
    gradients = fstep.sam(fstep.hyper("rho", 0.2), adaptive=adaptive)
    step = route(fstep.make_step(model, classify, fstep.sgd(0.1), gradients=gradients))
    assert_matches(model, train(step, data), torch_sam(model, classify, data, 0.2, adaptive))
    assert getattr(step, "compilations", 1) == 1


def test_sam_climbs_the_whole_batch_in_the_trained_weights_only(route):
    model, data = mlp(), batches(3, size=7)
    data[0]["y"][:3] = 0
    options = {"gradients": fstep.sam(0.2), "microbatches": 3, "freeze": "0.weight"}
    state = train(route(fstep.make_step(model, masked, fstep.sgd(0.1), **options)), data)
    reference = copy.deepcopy(model)
    reference[0].weight.requires_grad_(False)
    assert_matches(model, state, torch_sam(reference, lambda m, b: masked(m, b).value, data, 0.2))


def test_sam_stays_put_where_the_gradient_is_zero():
    step = fstep.make_step(mlp(), masked, fstep.sgd(0.1), gradients=fstep.sam())
    state, metrics = step(step.init(), batch_of() | {"y": torch.zeros(6, dtype=torch.long)})
    assert_same(state.params, step.init().params)
    assert metrics["sharpness"] == 0


METHODS = {"sam": lambda: fstep.sam(0.5), "clip": lambda: fstep.clip_per_example(1.0)}


@pytest.mark.parametrize("method", METHODS)
def test_fp16_is_unscaled_first_and_an_overflow_skips(method, route):
    exact = fstep.make_step(mlp().float(), classify, fstep.sgd(1.0), gradients=METHODS[method]())
    step, batch = route(exact.replace(precision="fp16")), batch_of()
    batch["x"] = batch["x"].float()
    low, high = (
        step.init().replace(scaler={"scale": scale, "growth_tracker": 0}) for scale in (256, 2**30)
    )
    assert_close(update_of(step, batch, low), update_of(exact, batch), 2e-3)
    after, _ = step(snapshot(high), batch)
    assert_refused(after, high)
    assert after.scaler["scale"] == 2**29


@pytest.mark.parametrize("method", METHODS)
def test_methods_skip_sweep_and_read_no_value(method):
    transform = fstep.chain(fstep.skip_nonfinite(), fstep.adam())
    step = fstep.make_step(mlp(), classify, transform, gradients=METHODS[method]())
    state, batch = step.init(), batch_of()
    assert_refused(step(state, poisoned(batch))[0], state)
    states, _ = fstep.sweep(step)(fstep.stack([state] * 2), batch)
    assert_close(fstep.member(states, 1), step(state, batch)[0])
    hollow = fstep.make_step(mlp().to("meta"), classify, transform, gradients=METHODS[method]())
    hollow(hollow.init(), fstep.tree.map(lambda leaf: leaf.to("meta"), batch))


def test_plain_torch_compile_says_that_it_falls_back_and_stays_right():
    step = fstep.make_step(mlp(nn.Dropout()), classify, fstep.sgd(0.1), gradients=fstep.sam())
    batch = batch_of()
    with pytest.warns(UserWarning, match="runs eagerly"):
        result = torch.compile(step, backend="eager")(step.init(), batch)
    assert_close(result, step(step.init(), batch))


def test_a_function_of_ones_own_takes_the_gradients(route):
    def mirrored(differentiate, state, batch):
        one, other = differentiate(state, batch), differentiate(state, batch | {"x": -batch["x"]})
        grads = fstep.tree.map(torch.add, one.grads, other.grads)
        return one.replace(grads=grads, metrics={"mirrored": other.loss})

    def both(model, batch):
        return classify(model, batch) + classify(model, batch | {"x": -batch["x"]})

    model, data = mlp(), batches(2)
    step = fstep.make_step(model, classify, fstep.adam(), gradients=mirrored, microbatches=2)
    assert_close(train(route(step), data), train(fstep.make_step(model, both, fstep.adam()), data))


def opacus_train(model, data, *, expected_batch_size, noise_multiplier=0.0):
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    model = copy.deepcopy(model)
    wrapped = GradSampleModule(model)
    optimizer = DPOptimizer(
        torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1.0),
        noise_multiplier=noise_multiplier,
        max_grad_norm=2.1,
        expected_batch_size=expected_batch_size,
    )
    for batch in data:
        optimizer.zero_grad()
        classify(wrapped, batch).backward()
        optimizer.step()
    return model


opacus_warnings = pytest.mark.filterwarnings("ignore:Full backward hook is firing")


@opacus_warnings
@pytest.mark.parametrize("microbatches", [1, 3])
def test_clipping_equals_opacus(route, microbatches):
    model, data = mlp(nn.LayerNorm(8)), batches(3, size=7)
    gradients = fstep.clip_per_example(2.1, expected_batch_size=5)
    options = {"gradients": gradients, "microbatches": microbatches, "freeze": "0.bias"}
    step = fstep.make_step(model, classify, fstep.sgd(1.0), **options)
    assert 0 < step(step.init(), data[0])[1]["clipped"] < 1
    reference = copy.deepcopy(model)
    reference[0].bias.requires_grad_(False)
    reference = opacus_train(reference, data, expected_batch_size=5)
    assert_matches(model, train(route(step), data), reference)


@opacus_warnings
def test_noise_is_as_large_as_opacus_makes_it_and_added_once(route):
    model, batch = nn.Sequential(nn.Linear(4, 5000)).double(), batch_of()
    quiet, noisy = (
        opacus_train(model, [batch], expected_batch_size=8, noise_multiplier=noise)[0].weight
        for noise in (0.0, 2.0)
    )
    gradients = fstep.clip_per_example(2.1, noise_multiplier=2.0, expected_batch_size=8)
    eager = fstep.make_step(model, classify, fstep.sgd(1.0), gradients=gradients, microbatches=2)
    step = route(eager)

    def noise(state):
        return (step(state, batch)[0].params["0.weight"] - quiet).flatten()

    first, *others = map(noise, [step.init(), step.init(seed=1), step.init().replace(step=1)])
    assert_close(first.std() / (noisy - quiet).std(), torch.tensor(1.0).double(), 0.015)
    assert first.mean().abs() < 0.01
    assert torch.equal(first, noise(step.init()))
    for other in others:
        assert torch.corrcoef(torch.stack([first, other]))[0, 1].abs() < 0.03


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_count_gives_no_example_more_weight_and_metrics_merge(route, microbatches):
    def loss(model, batch):
        logits = model(batch["x"])
        aux = {"out": fstep.Output(logits), "top": fstep.Max(logits.max()), "mean": logits.mean()}
        aux |= {"low": fstep.Min(logits.min()), "tokens": fstep.Sum(batch["y"].sum())}
        return {"a": masked(model, batch), "b": fstep.Mean(logits.sum(), logits.numel())}, aux

    plain = fstep.make_step(mlp(), loss, fstep.sgd(1.0))
    batch = batch_of(5) | {"y": torch.tensor([0, 1, 2, 2, 1])}
    expected = dict.fromkeys(plain.init().params, 0)
    for row in range(5):
        grads = update_of(plain, {name: leaf[row : row + 1] for name, leaf in batch.items()})
        norm = torch.cat([g.flatten() for g in grads.values()]).norm()
        expected = {k: expected[k] + g * min(1, 1 / (norm + 1e-6)) / 5 for k, g in grads.items()}
    step = route(plain.replace(gradients=fstep.clip_per_example(1.0), microbatches=microbatches))
    assert_close(update_of(step, batch), expected)
    metrics, reported = plain(plain.init(), batch)[1], step(step.init(), batch)[1]
    assert_close({name: reported[name] for name in metrics}, metrics)


def test_an_empty_batch_gets_noise_alone_and_compiled_noise_is_the_same(without_inductor):
    gradients = fstep.clip_per_example(1.0, noise_multiplier=1.0, expected_batch_size=4)
    step = fstep.make_step(mlp(nn.Dropout()), classify, fstep.sgd(1.0), gradients=gradients)
    batch, quiet = batch_of(), step.replace(gradients=fstep.clip_per_example(1.0))
    noise = fstep.tree.map(
        lambda a, b: a - b * 6 / 4, update_of(step, batch), update_of(quiet, batch)
    )
    assert_close(update_of(step, batch_of(0)), noise)
    assert_close(update_of(fstep.compile(step, fullgraph=True), batch), update_of(step, batch))


class Remembers(nn.Linear):
    def __init__(self, in_place):
        super().__init__(4, 3, dtype=torch.float64)
        self.in_place = in_place
        self.register_buffer("seen", torch.zeros(4, dtype=torch.float64))

    def forward(self, x):
        self.seen = self.seen.add_(x[0]) if self.in_place else self.seen + x[0]
        return super().forward(x)


def test_what_would_leak_an_example_is_refused():
    def run(model, loss=classify, batch=None, **options):
        gradients = fstep.clip_per_example(1.0, noise_multiplier=1.0)
        step = fstep.make_step(model, loss, fstep.sgd(), gradients=gradients, **options)
        step(step.init(), batch_of() | (batch or {}))

    run(mlp(nn.BatchNorm1d(8).eval()))
    with pytest.raises(ValueError, match="1 is a BatchNorm1d"):
        run(mlp(nn.BatchNorm1d(8)))
    with pytest.raises(ValueError, match="bf16"):
        run(mlp(), precision="fp16")
    with pytest.raises(ValueError, match="returns a carry"):
        run(mlp(), lambda m, b: (classify(m, b), {"carry": b["x"]}))
    with pytest.raises(TypeError, match=r"batch\['weights'\]"):
        run(mlp(), batch={"weights": [1.0] * 6})
    with pytest.raises(ValueError, match=r"batch\['table'\] is \[2\]"):
        run(mlp(), batch={"table": torch.ones(2)})
    for in_place in (False, True):
        with pytest.raises((ValueError, RuntimeError), match="an example into"):
            run(Remembers(in_place))


def test_mistakes_are_named():
    for wrong in (fstep.sam, fstep.sgd(), "sam"):
        with pytest.raises(TypeError, match=r"fstep\.sam\(\.\.\.\)"):
            fstep.make_step(mlp(), classify, fstep.sgd(), gradients=wrong)
    step = fstep.make_step(mlp(), classify, fstep.sgd(), gradients=lambda f, s, b: f(s, b).grads)
    with pytest.raises(TypeError, match="replace"):
        step(step.init(), batch_of())
    with pytest.raises(ValueError, match="rho"):
        fstep.sam(-1.0)
