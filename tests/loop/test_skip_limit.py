import math

import pytest
import torch
from torch import nn

import fstep

GUARDED = fstep.chain(fstep.skip_nonfinite(), fstep.sgd(0.1))
GOOD, BAD = {"x": torch.ones(2)}, {"x": torch.tensor([1.0, math.nan])}


def make(loss_fn, model=None, transform=GUARDED):
    return fstep.make_step(model or {"a": torch.ones(()), "b": torch.zeros(())}, loss_fn, transform)


def two_losses(model, batch):
    return {"fit": (model["a"] * batch["x"]).mean(), "size": model["b"].square()}


def error_of(step, batches, limit=3):
    with pytest.raises(FloatingPointError) as caught:
        fstep.fit(step, step.init(), batches, steps=50, max_skip_streak=limit)
    return str(caught.value)


@pytest.mark.parametrize("good", range(5))
@pytest.mark.parametrize("limit", [1, 3])
def test_it_stops_at_the_very_step(good, limit):
    batches = [BAD] * (limit - 1) + [GOOD] * (good + 1) + [BAD] * 9
    assert f"last {limit} steps were all skipped, up to step {2 * limit + good}," in error_of(
        make(two_losses), batches, limit
    )


def test_it_names_the_loss_and_the_leaf_of_the_batch():
    message = error_of(make(two_losses), [BAD])
    assert "loss/fit" in message
    assert "batch['x']" in message
    assert "loss/size" not in message


def test_it_names_a_gradient_under_a_finite_loss():
    message = error_of(make(lambda model, batch: model["a"] + model["b"].sqrt()), [GOOD])
    assert message.endswith("Not finite:\n  in the step: gradient of b")


def test_it_names_it_after_a_donating_call_too(without_inductor):
    step = fstep.compile(make(lambda model, batch: model["a"] + model["b"].sqrt()), donate=True)
    assert "gradient of b" in error_of(step, [GOOD])


def test_it_names_a_weight_and_a_new_buffer():
    model = {"a": torch.tensor(math.inf), "b": torch.zeros(())}
    assert "state.params['a']" in error_of(make(two_losses, model), [GOOD])
    step = make(lambda model, x: model(x).mean(), nn.BatchNorm1d(1))
    assert "new buffers['running_var']" in error_of(step, [torch.tensor([[1e30], [-1e30]])])


def test_it_says_so_when_another_guard_refuses():
    def refuse(flow, opt_state):
        return flow.replace(accept=torch.tensor(False)), opt_state

    transform = fstep.chain(fstep.Transform("refuse", lambda p, b: None, refuse), fstep.sgd(0.1))
    assert "another guard" in error_of(make(two_losses, transform=transform), [GOOD])


def test_it_works_alone_without_the_step_or_the_batch():
    step, limit = make(two_losses), fstep.SkipLimit(2)
    state, metrics = step(step.init(), BAD)
    limit.check(state, metrics)
    with pytest.raises(FloatingPointError, match="loss/fit"):
        limit.check(*step(state, BAD))


def test_the_limit_can_be_turned_off():
    step = make(two_losses)
    assert fstep.fit(step, step.init(), [BAD], steps=101, max_skip_streak=None).skip_streak == 101
