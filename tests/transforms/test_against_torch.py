"""Float64 parity with torch.optim and torch.nn.utils."""

import inspect
import math

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fstep
from tests.support import assert_close, assert_matches, batches, classify, mlp, torch_train, train

OPTIMIZERS = [
    ("sgd", {}),
    ("sgd", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01}),
    ("sgd", {"lr": 0.01, "momentum": 0.8, "nesterov": True, "maximize": True}),
    ("adam", {}),
    ("adam", {"lr": 0.02, "betas": (0.3, 0.7), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}),
    ("adamw", {}),
    ("adamw", {"lr": 0.02, "weight_decay": 0.3, "maximize": True}),
    (
        "rmsprop",
        {"alpha": 0.9, "eps": 1e-3, "weight_decay": 0.1, "momentum": 0.5, "centered": True},
    ),
    (
        "adagrad",
        {
            "lr": 0.1,
            "lr_decay": 0.1,
            "weight_decay": 0.1,
            "initial_accumulator_value": 0.3,
            "eps": 1e-3,
        },
    ),
    ("radam", {"lr": 0.02, "betas": (0.5, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
    ("nadam", {"betas": (0.5, 0.9), "eps": 1e-3, "weight_decay": 0.1, "momentum_decay": 0.3}),
    ("rmsprop", {}),
    ("rmsprop", {"lr": 0.001, "momentum": 0.9, "maximize": True}),
    ("adagrad", {}),
    ("radam", {}),
    ("radam", {"betas": (0.5, 0.6), "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("nadam", {}),
    ("nadam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True}),
    ("adafactor", {}),
    (
        "adafactor",
        {
            "lr": 0.3,
            "beta2_decay": -0.5,
            "eps": (0.01, 0.4),
            "d": 1.2,
            "weight_decay": 0.1,
            "maximize": True,
        },
    ),
]
CLASSES = {name.lower(): getattr(torch.optim, name) for name in torch.optim.__all__}


@pytest.fixture
def _float64_by_default():
    """torch keeps NAdam's product of momenta in the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", [*dict(OPTIMIZERS), "muon"])
def test_options_have_torchs_names_and_defaults(name):
    ours, theirs = (inspect.signature(f).parameters for f in (getattr(fstep, name), CLASSES[name]))
    for option in theirs.keys() - {"params", "foreach", "fused", "capturable", "differentiable"}:
        assert ours[option].default == theirs[option].default, option


@pytest.mark.usefixtures("_float64_by_default")
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_optimizers(name, options):
    model, data = mlp(), batches(60)
    reference = torch_train(
        model, classify, data, lambda m: CLASSES[name](m.parameters(), **options)
    )
    state = train(fstep.make_step(model, classify, getattr(fstep, name)(**options)), data)
    assert_matches(model, state, reference)


@pytest.mark.usefixtures("_float64_by_default")
@pytest.mark.parametrize(("name", "options"), [OPTIMIZERS[i] for i in (1, 4, 7, 8, 9, 10)])
def test_complex_and_scalar_parameters_that_are_reached_late(name, options):
    model = nn.ParameterDict(
        {"z": torch.randn(3, dtype=torch.complex128), "s": torch.ones(()).double()}
    )

    def loss(m, number):
        return (m["z"] - 1j).abs().sum() * (m["s"].square() if number % 3 == 2 else 1)

    reference = torch_train(
        model, loss, range(12), lambda m: CLASSES[name](m.parameters(), **options)
    )
    state = train(fstep.make_step(model, loss, getattr(fstep, name)(**options)), range(12))
    assert_matches(model, state, reference)


@pytest.mark.parametrize("shapes", [[(2, 3, 4), ()], [(3,)], [(1, 5)]])
def test_adafactor_factors_the_last_two_dimensions(shapes):
    model = nn.ParameterList(torch.randn(shape, dtype=torch.float64) for shape in shapes)

    def loss(m, number):
        return sum((p * (number + 1)).sin().sum() for p in m)

    reference = torch_train(model, loss, range(5), lambda m: torch.optim.Adafactor(m.parameters()))
    assert_matches(
        model, train(fstep.make_step(model, loss, fstep.adafactor()), range(5)), reference
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.02, "momentum": 0.5, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"},
        {"weight_decay": 0, "ns_coefficients": (1.5, -0.5, 0.01), "ns_steps": 3, "eps": 0.3},
    ],
)
def test_muon(options):
    model, data = mlp(), batches(20)
    model[0].bias = model[2].bias = None
    reference = torch_train(
        model, classify, data, lambda m: torch.optim.Muon(m.parameters(), **options)
    )
    state = train(fstep.make_step(model, classify, fstep.muon(**options)), data)
    assert_matches(model, state, reference)


@pytest.mark.parametrize("name", ["sgd", "adamw", "rmsprop", "adafactor"])
def test_decay_by_selector_and_a_rate_by_layer_are_parameter_groups(name):
    model, data = mlp(nn.Linear(8, 8)), batches(8)
    rates = {"0": 0.04 * 0.5**2, "1": 0.04 * 0.5, "3": 0.04}

    def groups(m):
        return CLASSES[name](
            {"params": p, "lr": rates[key[0]], "weight_decay": 0.3 if p.ndim > 1 else 0}
            for key, p in m.named_parameters()
        )

    transform = getattr(fstep, name)(
        fstep.layerwise_decay(fstep.hyper("lr", 0.04), decay=0.5, layers=["0.*", "[01].*"]),
        weight_decay=0.3,
        weight_decay_on="*.weight",
    )
    step = fstep.make_step(model, classify, transform)
    assert_matches(model, train(step, data), torch_train(model, classify, data, groups))
    assert step(step.init(), data[0])[1]["lr"] == 0.04


@pytest.mark.parametrize("norm_type", [1, 2, 3.5, math.inf, "inf"])
def test_clip_by_global_norm(norm_type):
    model, data, norms = mlp(), batches(10), []
    reference = torch_train(
        model,
        classify,
        data,
        lambda m: torch.optim.SGD(m.parameters(), 0.5),
        before=lambda m: norms.append(nn.utils.clip_grad_norm_(m.parameters(), 0.3, norm_type)),
    )
    transform = fstep.chain(fstep.clip_by_global_norm(0.3, norm_type), fstep.sgd(0.5))
    step = fstep.make_step(model, classify, transform)
    assert max(norms) > 0.3
    assert_matches(model, train(step, data), reference)
    assert_close(step(step.init(), data[0])[1]["grad_norm"], norms[0])


def test_clip_by_value():
    model, data = mlp(), batches(10)
    reference = torch_train(
        model,
        classify,
        data,
        lambda m: torch.optim.SGD(m.parameters(), 0.5),
        before=lambda m: nn.utils.clip_grad_value_(m.parameters(), 0.02),
    )
    step = fstep.make_step(model, classify, fstep.chain(fstep.clip_by_value(0.02), fstep.sgd(0.5)))
    assert_matches(model, train(step, data), reference)


@pytest.mark.parametrize("buffers", ["live", "average"])
def test_ema(buffers):
    model, data = mlp(nn.BatchNorm1d(8)), batches(10)
    average = AveragedModel(
        model, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=buffers == "average"
    )
    average.update_parameters(model)
    torch_train(
        model,
        classify,
        data,
        lambda m: torch.optim.SGD(m.parameters(), 0.1),
        after=average.update_parameters,
    )
    transform = fstep.chain(fstep.sgd(0.1), fstep.ema(0.8, buffers=buffers))
    weights = fstep.state_dict(
        model, train(fstep.make_step(model, classify, transform), data), weights="ema"
    )
    expected = average.module.state_dict()
    assert weights.pop("1.num_batches_tracked") == 10
    del expected["1.num_batches_tracked"]
    assert_close(dict(weights), dict(expected))


def test_partition_is_parameter_groups():
    model, data = mlp(), batches(20)

    def groups(m):
        rest = {"params": m[2].parameters(), "lr": 0.1, "weight_decay": 0}
        return torch.optim.AdamW([{"params": m[0].parameters(), "lr": 0.001}, rest])

    transform = fstep.partition(
        body=("0.*", fstep.adamw(0.001)), head=("*", fstep.adamw(0.1, weight_decay=0))
    )
    state = train(fstep.make_step(model, classify, transform), data)
    assert_matches(model, state, torch_train(model, classify, data, groups))


@pytest.mark.parametrize("route", ["eager", "compiled"])
def test_the_whole_loop_over_many_steps(route):
    model, data = mlp(nn.LayerNorm(8), nn.Dropout(0.1)), batches(300)
    optimizer = torch.optim.AdamW(model.parameters())
    average = {name: p.detach().clone() for name, p in model.named_parameters()}
    counts = iter(range(300))

    def make_optimizer(m):
        optimizer.param_groups[0]["params"] = list(m.parameters())
        return optimizer

    def clip_and_schedule(m):
        nn.utils.clip_grad_norm_(m.parameters(), 1.0)
        n = next(counts)
        cosine = (1 + math.cos(math.pi * min(1, (n - 20) / 230))) / 2
        optimizer.param_groups[0]["lr"] = 0.01 * n / 20 if n < 20 else 0.001 + 0.009 * cosine

    def follow(m):
        for name, p in m.named_parameters():
            average[name] = 0.99 * average[name] + 0.01 * p.detach()

    reference = torch_train(
        model, classify, data, make_optimizer, before=clip_and_schedule, after=follow
    )
    schedule = fstep.warmup_cosine(0.01, warmup_steps=20, total_steps=250, final=0.001)
    transform = fstep.chain(
        fstep.skip_nonfinite(),
        fstep.clip_by_global_norm(1.0),
        fstep.adamw(schedule),
        fstep.ema(0.99),
    )
    step = fstep.make_step(model, classify, transform)
    if route == "compiled":
        step = fstep.compile(step, donate=True, fullgraph=True)
    state = train(step, data)
    assert_matches(model, state, reference, 1e-7)
    assert_close(state.opt_state["ema"]["params"], average, 1e-7)
    assert getattr(step, "compilations", 1) == 1
