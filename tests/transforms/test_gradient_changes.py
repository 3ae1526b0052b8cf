"""Adaptive clipping, zeroing, scaling, noise, and the monitors that watch them."""

import copy
import math

import pytest
import torch
from torch import nn

import fstep
from tests.support import (
    assert_close,
    assert_matches,
    assert_same,
    batch_of,
    batches,
    classify,
    mlp,
    torch_train,
    train,
)


def descend(model):
    return torch.optim.SGD(model.parameters(), 0.5)


def trained(model, data, transform):
    return train(fstep.make_step(model, classify, fstep.chain(transform, fstep.sgd(0.5))), data)


def test_adaptive_clipping_follows_the_paper_unit_by_unit():
    model = nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv1d(2, 4, 2), nn.Flatten(), mlp()).double()
    nn.init.zeros_(model[1].bias)
    outcomes = set()

    def clip(model):
        for name, p in model.named_parameters():
            units = zip(p, p.grad, strict=True) if p.ndim > 1 else [(p, p.grad)]
            for weights, g in units if not name.startswith("3.2") else ():
                limit = 0.05 * max(weights.norm().item(), 1e-3)
                outcomes.add(is_above := g.norm().item() > limit)
                g *= limit / g.norm() if is_above else 1

    data = batches()
    state = trained(model, data, fstep.clip_adaptive(0.05, select=["1.*", "3.0.*"]))
    assert_matches(model, state, torch_train(model, classify, data, descend, before=clip))
    assert outcomes == {True, False}


def test_adaptive_clipping_of_a_scalar_and_of_a_zero_gradient():
    model = {"a": torch.tensor(2.0), "b": torch.zeros(2, 2)}
    transform = fstep.chain(fstep.clip_adaptive(0.25), fstep.sgd(1.0))
    step = fstep.make_step(model, lambda m, x: m["a"] + 0 * m["b"].sum(), transform)
    assert_same({**train(step, [None]).params}, {"a": torch.tensor(1.5), "b": model["b"]})


@pytest.mark.parametrize(("keep_nan", "last", "entries"), [(False, 0, 3), (True, math.nan, 2)])
def test_zeroing(keep_nan, last, entries):
    transform = fstep.chain(fstep.zero_nonfinite(keep_nan=keep_nan), fstep.sgd(1.0))
    step = fstep.make_step({"w": torch.zeros(4)}, lambda m, x: m["w"] @ x, transform)
    state, metrics = step(step.init(), torch.tensor([2, math.inf, -math.inf, math.nan]))
    assert_same(state.params["w"], torch.tensor([-2.0, 0, 0, last]))
    assert metrics["zero_nonfinite/entries"].item() == entries


def test_scaling_by_selector_and_schedule():
    model, data, factors = mlp(), batches(3), iter([-1, 0, 1])

    def scale(model):
        factor = next(factors)
        for p in model[0].parameters():
            p.grad *= factor

    state = trained(model, data, fstep.scale_grads(lambda count: count - 1, select="0.*"))
    assert_matches(model, state, torch_train(model, classify, data, descend, before=scale))


def test_noise_is_normal_independent_and_repeatable():
    model = {key: torch.zeros(20_000, dtype=torch.float64) for key in "abc"}
    transform = fstep.chain(fstep.add_noise(3.0, select=["a", "b"]), fstep.sgd(1.0))
    step = fstep.make_step(model, lambda m, x: sum(p.sum() for p in m.values()), transform)
    starts = [step.init(), step.init().replace(step=1), step.init(seed=1)]
    ends = [step(state, None)[0].params for state in starts]
    draws = torch.stack([params[key] + 1 for params in ends for key in "ab"]) / 3
    assert_close(draws.cov(), torch.eye(6, dtype=torch.float64), 0.03)
    assert abs(draws.mean()) < 0.01
    assert draws.pow(4).mean().item() == pytest.approx(3, abs=0.1)
    assert (ends[0]["c"] == -1).all()
    assert_same(step(step.init(), None)[0].params, ends[0])


def test_monitors_measure_what_torch_does_at_their_places():
    model, batch = mlp(), batch_of()
    transform = fstep.chain(
        fstep.monitor("grads"),
        fstep.monitor("params", select="0.*", name="body"),
        fstep.clip_by_global_norm(0.1),
        fstep.monitor("grads", select="*.weight", each=True, name="clipped"),
        fstep.adam(0.1),
        fstep.monitor("updates"),
        fstep.monitor("params"),
    )
    step = fstep.make_step(model, classify, transform)
    metrics, expected = step(step.init(), batch)[1], {}

    def note(name, tensors, suffix=""):
        x = torch.cat([tensor.detach().flatten() for tensor in tensors])
        expected[f"{name}/norm{suffix}"] = x.norm()
        expected[f"{name}/rms{suffix}"] = x.square().mean().sqrt()

    new = copy.deepcopy(model)
    classify(new, batch).backward()
    note("grads", [p.grad for p in new.parameters()])
    note("body", new[0].parameters())
    nn.utils.clip_grad_norm_(new.parameters(), 0.1)
    for name in ("0.weight", "2.weight"):
        note("clipped", [new.get_parameter(name).grad], f"/{name}")
    torch.optim.Adam(new.parameters(), 0.1).step()
    note("updates", [a - b for a, b in zip(new.parameters(), model.parameters(), strict=True)])
    note("params", new.parameters())
    assert_close({key: value for key, value in metrics.items() if "/" in key}, expected)


def test_an_unreached_parameter_is_monitored_as_zeros():
    model = {"a": torch.ones(1), "b": torch.ones(3)}
    transform = fstep.chain(fstep.monitor("grads"), fstep.monitor("grads", each=True, name="own"))
    step = fstep.make_step(model, lambda m, x: 2 * m["a"].sum(), transform)
    metrics = step(step.init(), None)[1]
    assert (metrics["grads/rms"], metrics["own/rms/a"], metrics["own/norm/b"]) == (1, 2, 0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fstep.chain(fstep.monitor("updates"), fstep.sgd()), "sgd comes after updates"),
        (lambda: fstep.monitor("gradients"), 'of must be "grads", "updates" or "params"'),
        (lambda: fstep.monitor("grads", select="head.*"), "matches nothing"),
        (lambda: fstep.scale_grads(2, select="head.*"), "scale_grads: 'head.*' matches nothing"),
        (lambda: fstep.scale_grads(math.nan), "factor must be finite"),
        (lambda: fstep.add_noise(-1), "std must be finite and not negative"),
        (lambda: fstep.clip_adaptive(0), "max_ratio must be above 0"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message.replace(".*", r"\.\*")):
        train(fstep.make_step(mlp(), classify, make()), batches(1))
