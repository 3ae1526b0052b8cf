"""Optimizers that torch lacks, against their papers' algorithms, and what holds for them all."""

import numpy as np
import pytest
import torch
from numpy.linalg import norm

import fstep
from fstep.testing import check_transform
from tests.support import assert_close, batches, classify, train

START = np.array([[0.5, -1.0, 2.0], [0.25, 1.5, -0.75]])
UPDATES = range(1, 13)


def loss(model, t):
    return (model["w"] * t / 4).sin().sum()


def gradient(w, t):
    return np.cos(w * t / 4) * t / 4


def assert_ends_at(transform, expected, weights="params", start=START):
    model = {"w": torch.zeros(2, 3, dtype=torch.float64)}
    step = fstep.make_step(model, loss, transform)
    # Weights that are loaded after `init` must be the ones that training starts from.
    state = train(step, UPDATES, step.init().replace(params={"w": torch.tensor(start)}))
    assert_close(fstep.state_dict(model, state, weights=weights)["w"], torch.tensor(expected))


def test_lion():
    w, m = START, 0
    for t in UPDATES:
        g = gradient(w, t)
        w = w - 0.05 * (np.sign(0.6 * m + 0.4 * g) + 0.2 * w)
        m = 0.9 * m + 0.1 * g
    assert_ends_at(fstep.lion(0.05, betas=(0.6, 0.9), weight_decay=0.2), w)


@pytest.mark.parametrize("start", [START, 0 * START])
def test_lamb(start):
    w, m, v = start, 0, 0
    for t in UPDATES:
        g = gradient(w, t)
        m, v = 0.6 * m + 0.4 * g, 0.9 * v + 0.1 * g**2
        r = m / (1 - 0.6**t) / (np.sqrt(v / (1 - 0.9**t)) + 1e-3) + 0.2 * w
        w = w - 0.05 * (norm(w) / norm(r) or 1) * r
    assert_ends_at(fstep.lamb(0.05, betas=(0.6, 0.9), eps=1e-3, weight_decay=0.2), w, start=start)


def test_lars():
    w, v = START, 0
    for t in UPDATES:
        g = gradient(w, t)
        local = 0.02 * norm(w) / (norm(g) + 0.2 * norm(w))
        v = 0.7 * v + 2 * (1 - (t - 1) / 12) ** 2 * local * (g + 0.2 * w)
        w = w - v
    rate = fstep.polynomial_decay(2, total_steps=12, power=2)
    assert_ends_at(fstep.lars(rate, momentum=0.7, weight_decay=0.2, trust_coefficient=0.02), w)


def test_schedule_free_adamw():
    x, z, v, rates = START, START, 0, []
    for t in UPDATES:
        y = 0.2 * z + 0.8 * x
        g = gradient(y, t)
        v = 0.9 * v + 0.1 * g**2
        rates.append(rate := 0.05 * min(1, t / 4))
        z = z - rate * g / (np.sqrt(v / (1 - 0.9**t)) + 1e-3) - rate * 0.2 * y
        c = rate**2 / np.square(rates).sum()
        x = (1 - c) * x + c * z
    options = {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.2, "warmup_steps": 4}
    transform = fstep.schedule_free_adamw(0.05, **options, name="free")
    assert_ends_at(transform, 0.2 * z + 0.8 * x)
    assert_ends_at(transform, x, weights="free")


def test_schedule_free_adamw_weighs_by_the_highest_rate_so_far():
    x, z, v = START, START, 0
    for t in UPDATES:
        g = gradient(0.1 * z + 0.9 * x, t)
        v = 0.999 * v + 0.001 * g**2
        z = z - (0.1 if t <= 4 else 0.01) * g / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        x = x + (z - x) / t  # The first rate stays the highest, so all weigh alike.
    transform = fstep.schedule_free_adamw(fstep.step_decay(0.1, milestones=[4]), name="free")
    assert_ends_at(transform, x, weights="free")


def test_lookahead_refuses_an_optimizer_that_would_undo_it():
    with pytest.raises(ValueError, match="schedule_free_adamw makes the parameters"):
        fstep.lookahead(fstep.chain(fstep.clip_by_value(1.0), fstep.schedule_free_adamw()))


def test_schedule_free_adamw_survives_a_rate_of_zero():
    assert_ends_at(fstep.schedule_free_adamw(0.0), START, weights="schedule_free_adamw")


def test_lookahead():
    slow, fast, b = START, START, 0
    for t in UPDATES:
        b = 0.5 * b + gradient(fast, t)
        fast = fast - 0.1 * b
        if t % 5 == 0:
            slow = fast = slow + 0.3 * (fast - slow)
    transform = fstep.lookahead(fstep.sgd(0.1, momentum=0.5), alpha=0.3)
    assert_ends_at(transform, fast)
    assert_ends_at(transform, slow, weights="lookahead")


def test_muon_in_full_precision_maps_the_singular_values():
    w, m = START, 0
    for t in UPDATES:
        m = 0.95 * m + gradient(w, t)
        u, s, vt = np.linalg.svd(0.95 * m + gradient(w, t), full_matrices=False)
        s = s / norm(s)
        for _ in range(5):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        w = w - 0.01 * (u * s @ vt + 0.1 * w)
    assert_ends_at(fstep.muon(0.01, ns_dtype=None), w)


def is_matrix(name, p):
    return p.ndim == 2


def adams(n):
    return {"betas": (n(0.6), n(0.9)), "eps": n(0.01), "weight_decay": n(0.2)}


# Each optimizer, with `n` around every number that it has.
FACTORIES = {
    "sgd": lambda n: fstep.sgd(
        fstep.layerwise_decay(n(0.05), decay=n(0.7), layers=[is_matrix]),
        momentum=n(0.5),
        weight_decay=n(0.2),
        weight_decay_on=is_matrix,
    ),
    "adamw": lambda n: fstep.adamw(n(0.05), **adams(n)),
    "radam": lambda n: fstep.radam(n(0.05), **adams(n)),
    "nadam": lambda n: fstep.nadam(n(0.05), **adams(n), momentum_decay=n(0.3)),
    "rmsprop": lambda n: fstep.rmsprop(
        n(0.05), alpha=n(0.9), eps=n(0.01), weight_decay=n(0.2), momentum=n(0.5), centered=True
    ),
    "adagrad": lambda n: fstep.adagrad(
        n(0.05), lr_decay=n(0.1), weight_decay=n(0.2), initial_accumulator_value=n(0.3), eps=n(0.01)
    ),
    "adafactor": lambda n: fstep.adafactor(
        n(0.05), beta2_decay=n(-0.5), eps=(n(0.01), n(0.4)), d=n(1.1), weight_decay=n(0.2)
    ),
    "muon": lambda n: fstep.partition(
        matrices=(
            is_matrix,
            fstep.muon(
                n(0.05),
                weight_decay=n(0.2),
                momentum=n(0.5),
                ns_coefficients=(n(1.5), n(-0.5), n(0.1)),
                eps=n(0.01),
                ns_steps=2,
                ns_dtype=None,
            ),
        ),
        rest=("*", fstep.sgd()),
    ),
    "lion": lambda n: fstep.lion(n(0.05), betas=(n(0.6), n(0.9)), weight_decay=n(0.2)),
    "lamb": lambda n: fstep.lamb(n(0.05), **adams(n)),
    "lars": lambda n: fstep.lars(
        n(0.5), momentum=n(0.6), weight_decay=n(0.2), trust_coefficient=n(0.1)
    ),
    "schedule_free": lambda n: fstep.schedule_free_adamw(n(0.05), **adams(n), warmup_steps=n(2.5)),
    "lookahead": lambda n: fstep.lookahead(fstep.sgd(n(0.05)), every=2, alpha=n(0.3)),
}


def as_hyper(value):
    return fstep.hyper(str(value), value)


def as_schedule(value):
    return lambda count: value + 0 * count.double()


def awkward_step(transform, dtype=torch.float64):
    """A scalar, a row whose gradient is exactly 0, and a tensor that is 0 and stays 0."""
    model = {"w": torch.tensor(START), "s": torch.tensor(0.7), "idle": torch.zeros(2, 2)}

    def loss(m, t):
        return (m["w"][0] * m["s"] * t / 4).sin().sum() + 0 * m["idle"].sum()

    return fstep.make_step({k: p.to(dtype) for k, p in model.items()}, loss, transform)


@pytest.mark.parametrize("name", FACTORIES)
def test_the_contract(name, without_inductor):
    model, data = torch.nn.Linear(4, 3).double(), batches(3)
    check_transform(FACTORIES[name](as_hyper), model=model, loss_fn=classify, batches=data)


@pytest.mark.parametrize("name", FACTORIES)
def test_any_number_may_be_a_hyper_or_a_schedule_also_in_float32_under_vmap(name):
    plain, scheduled, swept = (
        awkward_step(FACTORIES[name](n), torch.float32) for n in (float, as_schedule, as_hyper)
    )
    expected = train(plain, range(1, 4)).params
    assert_close(train(scheduled, range(1, 4)).params, expected, 1e-5)
    both = fstep.tree.map(lambda leaf: torch.stack([leaf, leaf]), swept.init())
    both = train(torch.func.vmap(swept, in_dims=(0, None)), range(1, 4), both)
    assert_close({key: p[1] for key, p in both.params.items()}, expected, 1e-5)


@pytest.mark.parametrize("name", FACTORIES)
def test_meta_gradients_match_finite_differences(name):
    step = awkward_step(FACTORIES[name](as_hyper))
    start = step.init()

    def outcome(values):
        state = start.replace(hypers=values["hypers"], params=start.params | values["params"])
        return train(step, range(1, 8), state).params["w"].square().sum()

    point = {"hypers": dict(start.hypers), "params": {k: start.params[k] for k in ("w", "s")}}
    direction = fstep.tree.map(torch.randn_like, point)
    slopes = fstep.tree.map(torch.mul, torch.func.grad(outcome)(point), direction)
    ahead, behind = (
        outcome(fstep.tree.map(lambda x, d, h=h: x + h * d, point, direction))
        for h in (1e-7, -1e-7)
    )
    assert_close(sum(s.sum() for s in fstep.tree.leaves(slopes)), (ahead - behind) / 2e-7, 1e-6)


@pytest.mark.parametrize(
    "name",
    [
        "adam",
        "radam",
        "nadam",
        "rmsprop",
        "adagrad",
        "adafactor",
        "lamb",
        "lars",
        "schedule_free_adamw",
    ],
)
def test_meta_gradients_are_finite_at_zero_gradients_with_default_options(name):
    step = awkward_step(getattr(fstep, name)(), torch.float32)
    start = step.init()

    def outcome(params):
        return sum(
            p.sum() for p in train(step, [1, 2], start.replace(params=params)).params.values()
        )

    assert all(g.isfinite().all() for g in torch.func.grad(outcome)(start.params).values())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fstep.adamw(weight_decay_on="*.weigth"), "weight_decay_on: .* matches nothing"),
        (lambda: fstep.sgd(fstep.layerwise_decay(1, decay=0.5, layers=["*", "w"])), "earlier"),
        (lambda: fstep.layerwise_decay(1, decay=0.5, layers="blocks.*"), "layers is a list"),
        (lambda: fstep.layerwise_decay(1, decay=2, layers=["w"]), "decay must be from 0 to 1"),
        (lambda: fstep.muon(), r"matrices only, not s \(float64\[\]\).*partition"),
        (lambda: fstep.muon(adjust_lr_fn="rms"), "adjust_lr_fn must be"),
        (lambda: fstep.adafactor(eps=1e-3), "eps must be a pair"),
        (lambda: fstep.adafactor(beta2_decay=0.8), "beta2_decay must be 0 or less"),
        (lambda: fstep.lion(betas=0.9), "betas must be a pair"),
        (lambda: fstep.lookahead(fstep.adam), "Call the factory"),
        (lambda: fstep.lookahead(fstep.adam(), every=0), "every must be a whole number"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        awkward_step(make())
