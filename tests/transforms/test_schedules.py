"""Schedules against `torch.optim.lr_scheduler`, or their equations where it has none."""

import math

import pytest
import torch
from torch.optim import lr_scheduler as theirs

import fstep
from fstep.testing import check_transform
from tests.support import assert_close, assert_refused, train


def rates(make_scheduler, count, key="lr"):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5, momentum=0.9)
    scheduler, found = make_scheduler(optimizer), []
    for _ in range(count):
        found.append(optimizer.param_groups[0][key])
        optimizer.step()
        scheduler.step()
    return found


def assert_follows(schedule, expected):
    found = [float(schedule(torch.tensor(count))) for count in range(len(expected))]
    assert found == pytest.approx(expected, rel=1e-10, abs=1e-14)


def sequential(o):
    parts = [
        theirs.LinearLR(o, 0.2, total_iters=4),
        theirs.ConstantLR(o, 1),
        theirs.ExponentialLR(o, 0.9),
    ]
    return theirs.SequentialLR(o, parts, [4, 9])


FALLING = fstep.exponential_decay(0.5, gamma=0.9)
PAIRS = [
    (fstep.constant_schedule(0.5), lambda o: theirs.ConstantLR(o, 1)),
    (
        fstep.linear_schedule(0.1, final=0.4, total_steps=7),
        lambda o: theirs.LinearLR(o, 0.2, 0.8, 7),
    ),
    (
        fstep.cosine_decay(0.5, total_steps=40, final=0.1),
        lambda o: theirs.CosineAnnealingLR(o, 40, 0.1),
    ),
    (
        fstep.polynomial_decay(0.5, total_steps=9, power=0.7),
        lambda o: theirs.PolynomialLR(o, 9, 0.7),
    ),
    (fstep.step_decay(0.5, every=7), lambda o: theirs.StepLR(o, 7)),
    (
        fstep.step_decay(0.5, gamma=0.3, milestones=[2, 9, 9]),
        lambda o: theirs.MultiStepLR(o, [2, 9, 9], 0.3),
    ),
    (FALLING, lambda o: theirs.ExponentialLR(o, 0.9)),
    (fstep.one_cycle(2.0, total_steps=40), lambda o: theirs.OneCycleLR(o, 2.0, 40)),
    (
        fstep.one_cycle(
            2.0, total_steps=41, warmup_fraction=0.25, start=0.5, final=0.1, shape="linear"
        ),
        lambda o: theirs.OneCycleLR(
            o, 2.0, 41, pct_start=0.25, anneal_strategy="linear", div_factor=4, final_div_factor=5
        ),
    ),
    (fstep.cosine_restarts(0.5, period=7), lambda o: theirs.CosineAnnealingWarmRestarts(o, 7)),
    (
        fstep.cosine_restarts(0.5, period=2, growth=3, final=0.1),
        lambda o: theirs.CosineAnnealingWarmRestarts(o, 2, 3, 0.1),
    ),
    (
        fstep.join_schedules(
            fstep.linear_schedule(0.1, final=0.5, total_steps=4), 0.5, FALLING, boundaries=[4, 9]
        ),
        sequential,
    ),
    (
        fstep.warmup(fstep.join_schedules(0.5, FALLING, boundaries=[5]), steps=4, start=0.1),
        sequential,
    ),
]


@pytest.mark.parametrize(("schedule", "scheduler"), PAIRS)
def test_against_torch(schedule, scheduler):
    assert_follows(schedule, rates(scheduler, 40))
    assert schedule(torch.zeros((), dtype=torch.int64, device="meta")).is_meta
    assert_close(torch.func.vmap(schedule)(torch.tensor([3, 11]))[1], schedule(11))


def test_one_cycles_momentum():
    expected = rates(lambda o: theirs.OneCycleLR(o, 2.0, 20), 20, "momentum")
    assert_follows(fstep.one_cycle(0.85, start=0.95, final=0.95, total_steps=20), expected)


def test_the_transformers_schedule():
    schedule = fstep.warmup(fstep.inverse_sqrt_decay(4**-0.5, timescale=4), steps=4)
    assert_follows(schedule, [0] + [min(n**-0.5, n * 4**-1.5) for n in range(1, 20)])


@pytest.mark.parametrize(
    ("shape", "left"), [("linear", 0.75), ("sqrt", 0.5), ("cosine", math.cos(math.pi / 8) ** 2)]
)
def test_warmup_stable_decay(shape, left):
    schedule = fstep.warmup_stable_decay(
        3, warmup_steps=2, decay_steps=4, total_steps=8, start=2, final=1, shape=shape
    )
    assert_follows(schedule, [2, 2.5, 3, 3, 3, 1 + 2 * left])


@pytest.mark.parametrize("growth", [2, 3, 10])
def test_late_restarts_are_on_time_and_lower(growth):
    schedule, begin = fstep.cosine_restarts(1, period=7, growth=growth, gamma=0.5), 0
    for cycle in range(1, 8):
        begin += 7 * growth ** (cycle - 1)
        assert schedule(begin) == pytest.approx(0.5**cycle)
        assert schedule(begin - 1) < 0.5**cycle / 4


@pytest.mark.parametrize(
    "schedule",
    [
        fstep.linear_schedule(1, total_steps=9, final=0.1),
        fstep.cosine_decay(1, total_steps=9, final=0.1),
        fstep.polynomial_decay(1, total_steps=9, power=0.5, final=0.1),
        fstep.exponential_decay(1, gamma=0.5, every=2, final=0.1),
        fstep.inverse_sqrt_decay(0.2, timescale=3, final=0.1),
        fstep.warmup_cosine(1, warmup_steps=2, total_steps=9, final=0.1),
        fstep.warmup_stable_decay(1, warmup_steps=2, decay_steps=2, total_steps=9, final=0.1),
        fstep.one_cycle(1, total_steps=10, final=0.1),
        fstep.cosine_restarts(1, period=3, growth=2, cycles=2, final=0.1),
    ],
)
def test_the_last_value_is_held(schedule):
    assert schedule(6) > 0.1
    assert [float(schedule(count)) for count in (9, 10, 14, 10**12)] == [0.1] * 4


def test_a_fractional_boundary_loses_no_digits():
    joined = fstep.join_schedules(1, lambda count: count, boundaries=[0.1])
    assert joined(torch.tensor(10**9 + 1)) == 10**9 + 1 - 0.1


def test_epochs():
    cosine = fstep.warmup_cosine(0.5, warmup_steps=0.5, total_steps=3)
    by_update = fstep.warmup_cosine(0.5, warmup_steps=3, total_steps=18)
    assert_follows(
        fstep.in_epochs(cosine, steps_per_epoch=6), [float(by_update(n)) for n in range(22)]
    )
    by_epoch = rates(lambda o: theirs.ExponentialLR(o, 0.9), 4)
    stairs = fstep.in_epochs(FALLING, steps_per_epoch=3, staircase=True)
    assert_follows(stairs, [rate for rate in by_epoch for _ in range(3)])


def step_with(transform):
    """Its batch is the total and the count of a named loss, whose gradient is 1."""

    def loss(m, batch):
        return {"main": fstep.Mean(batch[0] + m["w"] - m["w"].detach(), batch[1])}

    return fstep.make_step({"w": torch.zeros((), dtype=torch.float64)}, loss, transform)


ONE = torch.ones(2, dtype=torch.float64)


def test_hypers_deep_inside_a_schedule_are_read_from_the_state():
    tail = fstep.one_cycle(fstep.hyper("peak", 1.0), total_steps=10)
    joined = fstep.join_schedules(fstep.hyper("flat", 1.0), tail, boundaries=[1])
    step = step_with(fstep.sgd(fstep.in_epochs(fstep.warmup(joined, steps=1), steps_per_epoch=2)))

    def moved(hypers):  # The rates are 0, flat / 2, flat, flat, and peak / 25.
        return -train(step, [ONE] * 5, step.init().replace(hypers=hypers)).params["w"]

    hypers = {"flat": torch.tensor(2.0).double(), "peak": torch.tensor(50.0).double()}
    slopes, total = torch.func.grad_and_value(moved)(hypers)
    assert [total, slopes["flat"], slopes["peak"]] == pytest.approx([7, 2.5, 0.04])


def plateau(**options):
    return fstep.reduce_on_plateau(fstep.sgd(fstep.hyper("lr", 0.5)), **options)


def torchs_plateau(values, **options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler = theirs.ReduceLROnPlateau(optimizer, eps=0, **options)
    found = [scheduler.step(value) or optimizer.param_groups[0]["lr"] for value in values]
    assert len(set(found)) > 2
    return [0.5, *found[:-1]]


@pytest.mark.parametrize(
    "options",
    [
        {"patience": 3},
        {"patience": 0, "factor": 0.5, "cooldown": 2, "min_lr": 0.01},
        {"patience": 2, "mode": "max", "threshold": 0.2},
        {"patience": 1, "threshold": 0.2, "threshold_mode": "abs"},
    ],
)
def test_plateau_of_values_from_the_loop(options):
    values = (
        (1 + torch.rand(30) * torch.linspace(0.2, 1, 30) + torch.linspace(0, 6, 30).cos())
        .add(1)
        .tolist()
    )
    values[4] = math.nan
    transform = plateau(metric=None, **options)
    step = step_with(fstep.partition(everything=("*", transform)))
    state, found = step.init(), []
    for value in values:
        state, metrics = step(state, ONE)
        state = transform.observe(state, value)
        found.append(float(metrics["lr/everything"]))
    assert found == pytest.approx(torchs_plateau(values, **options), rel=1e-12, abs=0)
    assert float(state.params["w"]) == pytest.approx(-sum(found))


def test_plateau_of_a_named_loss_weighs_its_mean_and_ignores_refused_calls(without_inductor):
    counts = torch.randint(1, 20, (12, 3)).double()
    totals = torch.rand(12, 3).double() * counts
    transform = plateau(metric="loss/main", every=3, patience=0)
    step = fstep.compile(step_with(fstep.chain(fstep.skip_nonfinite(), transform)), fullgraph=True)
    state, found = step.init(), []
    for batch in torch.stack([totals, counts], -1).flatten(0, 1):
        assert_refused(step(state, ONE * math.nan)[0], state)
        state, metrics = step(state, batch.clone())
        found.append(float(metrics["lr"]))
    expected = torchs_plateau((totals.sum(1) / counts.sum(1)).tolist(), patience=0)
    assert found == pytest.approx([rate for rate in expected for _ in range(3)], rel=1e-12, abs=0)
    assert step.compilations == 1


def best_of(transform, data):
    step = fstep.make_step({"w": torch.ones(())}, lambda m, x: 0 * m["w"] + x.mean(), transform)
    return train(step, data).opt_state["plateau"]["best"]


def test_plateau_weighs_a_plain_loss_by_its_examples():
    assert best_of(plateau(metric="loss", every=2), [torch.ones(3), torch.tensor([5.0])]) == 2


def test_plateau_sees_every_accumulated_call_or_is_refused():
    with pytest.raises(ValueError, match="only one call in 2"):
        fstep.accumulate(2, plateau(metric="loss", every=1))
    fstep.accumulate(2, plateau(metric=None))
    inner = fstep.accumulate(2, fstep.sgd(fstep.hyper("lr", 0.5)))
    outside = fstep.reduce_on_plateau(inner, metric="loss", every=2)
    assert best_of(outside, [torch.ones(1), torch.tensor([5.0])]) == 3


def test_plateau_in_fit_with_donation(without_inductor):
    transform = plateau(metric=None, patience=0, factor=0.5)
    step = fstep.compile(step_with(transform), donate=True)
    state = fstep.fit(
        step,
        step.init(),
        [ONE],
        epochs=4,
        evaluate=lambda state: {"loss": 1.0},
        evaluate_every=1,
        on_evaluation=lambda state, scores: transform.observe(state, scores["eval/loss"]),
    )
    assert (state.params["w"], step.compilations) == (-(0.5 + 0.5 + 0.25 + 0.125), 1)


def test_stacked_states_reach_their_plateaus_alone():
    transform = plateau(metric=None, patience=0)
    both = fstep.tree.map(lambda leaf: torch.stack([leaf, leaf]), step_with(transform).init())
    for values in ([2.0, 2.0], [1.0, 3.0]):
        both = transform.observe(both, torch.tensor(values))
    assert both.opt_state["plateau"]["scale"].tolist() == [1, 0.1]


def test_the_contract(without_inductor):
    cycles = fstep.cosine_restarts(fstep.hyper("lr", 0.1), period=1, growth=2)
    rate = fstep.warmup(fstep.in_epochs(cycles, steps_per_epoch=2), steps=1, start=0.01)
    check_transform(
        fstep.reduce_on_plateau(fstep.sgd(rate), metric="loss", every=2, patience=0, threshold=0.5),
        model=torch.nn.Linear(4, 3).double(),
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fstep.cosine_decay(1, total_steps=0), "total_steps must be .* above 0"),
        (lambda: fstep.cosine_decay(FALLING, total_steps=9), "combined with fstep.warmup"),
        (lambda: fstep.step_decay(1), "either every"),
        (lambda: fstep.step_decay(1, milestones=30), "must be a list"),
        (lambda: fstep.join_schedules(1, 2, 3, boundaries=[5, 2]), "must rise"),
        (lambda: fstep.join_schedules(1, 2, boundaries=[]), "a boundary between each two"),
        (lambda: fstep.join_schedules([1, 2], boundaries=[1]), "argument 1 must be a number"),
        (lambda: fstep.one_cycle(1, total_steps=9, shape="cos"), "shape must be"),
        (
            lambda: fstep.warmup_stable_decay(1, warmup_steps=5, decay_steps=5, total_steps=9),
            "includes warmup_steps and decay_steps",
        ),
        (lambda: fstep.reduce_on_plateau(fstep.sgd(0.1), metric=None), r"fstep.hyper\('lr'"),
        (lambda: plateau(metric="loss"), "goes with every="),
        (lambda: train(step_with(plateau(metric="main", every=1)), [ONE]), "only .*'loss/main'"),
        (lambda: plateau(metric=None).observe(step_with(fstep.sgd()).init(), 1), "has 0 entries"),
        (lambda: plateau(metric=None).observe(step_with(fstep.sgd()).init(), {}), "one number"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
