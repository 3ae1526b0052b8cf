import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import swa_utils

import fstep
from tests.support import (
    assert_close,
    assert_matches,
    assert_same,
    batch_of,
    batches,
    classify,
    mlp,
    snapshot,
    torch_train,
    train,
)


def descend(model):
    return torch.optim.SGD(model.parameters(), 0.5)


def step_of(model, *averages, loss=classify):
    return fstep.make_step(model, loss, fstep.chain(fstep.sgd(0.5), *averages))


def averaged_by_torch(model, data, updates, **options):
    """Torch's average of the models after these numbers of updates."""
    models = [model]
    torch_train(model, classify, data, descend, after=lambda m: models.append(copy.deepcopy(m)))
    average = swa_utils.AveragedModel(model, **options)
    for number in updates:
        average.update_parameters(models[number])
    return average.module


def assert_weights(model, state, weights, reference):
    found = fstep.state_dict(model, state, weights=weights)
    assert_close(dict(found), dict(reference.state_dict()))


def exact_mean(average, new, count):
    return (average * count + new) / (count + 1)


@pytest.mark.parametrize(
    ("start", "every", "updates"),
    [(0, 1, range(1, 9)), (3, 2, [5, 7]), (7, 3, [8]), (20, 1, [8])],
)
def test_swa_equals_torchs(start, every, updates):
    model, data = mlp(), batches(8)
    state = train(step_of(model, fstep.swa(start=start, every=every)), data)
    assert_weights(model, state, "swa", averaged_by_torch(model, data, updates, avg_fn=exact_mean))


def test_several_emas_one_of_them_every_third_update():
    model, data = mlp(), batches(8)
    step = step_of(model, fstep.ema(0.5, name="fast"), fstep.ema(0.7, every=3, name="slow"))
    state = train(step, data)
    for name, decay, updates in [("fast", 0.5, range(9)), ("slow", 0.7, [0, 3, 6])]:
        rule = swa_utils.get_ema_avg_fn(decay)
        assert_weights(model, state, name, averaged_by_torch(model, data, updates, avg_fn=rule))


def test_the_warm_up_goes_by_the_updates_that_are_taken_in():
    model = {"w": torch.zeros((), dtype=torch.float64)}
    step = step_of(model, fstep.ema(every=2, warmup=True), loss=lambda m, x: -2 * m["w"])
    average = train(step, [None] * 5).opt_state["ema"]["params"]["w"]
    assert average.item() == pytest.approx(2 / 11 * (0.9 * 2) + 9 / 11 * 4)


STATISTICS = ("1.running_mean", "1.running_var")


def statistics(tensors):
    return {name: tensors[name] for name in STATISTICS}


@pytest.mark.parametrize("buffers", ["live", "average"])
def test_recomputed_statistics_equal_those_of_update_bn(buffers):
    model, data = mlp(nn.BatchNorm1d(8)), batches()
    step = step_of(model, fstep.ema(0.5, buffers=buffers))
    state = train(step, data)
    before, reference = snapshot(state), copy.deepcopy(model)
    reference.load_state_dict(fstep.state_dict(model, state, weights="ema"))
    swa_utils.update_bn([batch["x"] for batch in data], reference)

    final = fstep.recompute_batch_norm(step, state, iter(data), weights="ema")
    found = fstep.state_dict(model.eval(), final, weights="ema")
    assert_close(statistics(found), statistics(reference.state_dict()))
    assert_same(state, before)
    assert model[1].momentum == 0.1
    if buffers == "average":
        assert_same(final.buffers, state.buffers)
    step(final, data[0])


def test_recomputing_weighs_batches_and_calls_and_leaves_frozen_layers_alone():
    model = nn.ModuleList([nn.BatchNorm1d(4), nn.BatchNorm1d(4).eval(), nn.BatchNorm1d(4)]).double()
    step = step_of(model, loss=lambda m, x: (m[0](x) + m[0](x + 2) + m[1](x)).sum())
    data = [batch_of(size)["x"] for size in (2, 9)]
    final = fstep.recompute_batch_norm(step, step.init(), data, weights="params")
    assert_close(final.buffers["0.running_mean"], torch.cat(data).mean(0) + 1)
    for name in ("1.running_mean", "1.running_var", "2.running_var", "0.num_batches_tracked"):
        assert_same(final.buffers[name], model.get_buffer(name))


def test_recomputing_refuses_bad_input():
    model = mlp(nn.BatchNorm1d(8))
    step = step_of(model, fstep.swa())
    with pytest.raises(ValueError, match="no batch"):
        fstep.recompute_batch_norm(step, step.init(), [], weights="swa")
    with pytest.raises(ValueError, match="no weights called 'ema'"):
        fstep.recompute_batch_norm(step, step.init(), batches(), weights="ema")
    with pytest.raises(TypeError, match="training step first"):
        fstep.recompute_batch_norm(model, step.init(), batches(), weights="swa")


def consistency(student, target, batch):
    return F.cross_entropy(student, batch["y"]) + (student - target).square().mean()


def mean_teacher(model, batch, *, state):
    with fstep.bind(model, state, weights="ema") as teacher:
        target = teacher.eval()(batch["x"] + 1)
    return consistency(model(batch["x"]), target, batch)


def side_by_side(step):
    def call(state, batch):
        pair = fstep.tree.map(lambda leaf: torch.stack([leaf, leaf]), state)
        both = torch.func.vmap(step, in_dims=(0, None))(pair, batch)
        return fstep.tree.map(lambda leaf: leaf[1], both)

    return call


ROUTES = {
    "eager": lambda step: step,
    "compiled": lambda step: fstep.compile(step, donate=True, fullgraph=True),
    "torch.compile": lambda step: torch.compile(step, backend="eager"),
    "vmap": side_by_side,
}


# Dynamo causes this warning itself at a graph break, and hides it unless it is an error.
AT_A_BREAK = "ignore" if torch.__version__ < "2.13" else "error"


@pytest.mark.filterwarnings(f"{AT_A_BREAK}:The .grad attribute of a Tensor")
@pytest.mark.parametrize("route", ROUTES)
def test_an_average_as_the_teacher(route, without_inductor):
    model, data = mlp(nn.BatchNorm1d(8)), batches()
    own, teacher = list(model.parameters()), copy.deepcopy(model).eval().requires_grad_(False)

    def loss(model, batch):
        target = teacher(batch["x"] + 1)
        return consistency(model(batch["x"]), target, batch)

    def follow(model):
        for average, p in zip(teacher.parameters(), model.parameters(), strict=True):
            average.lerp_(p.detach(), 0.25)
        for old, new in zip(teacher.buffers(), model.buffers(), strict=True):
            old.copy_(new)

    step = step_of(model, fstep.ema(0.75), loss=mean_teacher)
    state = train(ROUTES[route](step), data, step.init())
    assert_matches(model, state, torch_train(model, loss, data, descend, after=follow))
    assert all(a is b for a, b in zip(own, model.parameters(), strict=True))
    assert model.training


def test_no_gradient_reaches_a_teachers_weights_that_are_not_averaged():
    def loss(model, batch, *, state):
        with fstep.bind(model, state, weights="ema") as teacher:
            return model["a"] * teacher["b"] + model["b"] * teacher["a"]

    groups = {"a": ("a", fstep.chain(fstep.sgd(1.0), fstep.ema())), "b": ("b", fstep.sgd(1.0))}
    model = {"a": torch.tensor(2.0), "b": torch.tensor(5.0)}
    params = train(fstep.make_step(model, loss, fstep.partition(**groups)), [None]).params
    assert (params["a"], params["b"]) == (-3, 3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fstep.ema(every=0), "every must be a whole number, 1 or more"),
        (lambda: fstep.swa(start=0.75), "start must be a whole number, 0 or more"),
        (lambda: fstep.swa(buffers="both"), 'buffers must be "live" or "average"'),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
