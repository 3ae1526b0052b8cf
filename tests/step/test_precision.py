import copy

import pytest
import torch
from torch import nn

import fstep
from tests.support import (
    assert_matches,
    assert_refused,
    batch_of,
    classify,
    mlp,
    poisoned,
    torch_train,
    train,
)


def single(batch):
    return batch | {"x": batch["x"].float()}


def test_bf16_is_autocast_around_the_loss():
    model, data = mlp().float(), [single(batch_of()) for _ in range(5)]
    loss = torch.autocast("cpu", torch.bfloat16)(classify)
    reference = torch_train(model, loss, data, lambda m: torch.optim.SGD(m.parameters(), 0.1))
    state = train(fstep.make_step(model, classify, fstep.sgd(0.1), precision="bf16"), data)
    assert_matches(model, state, reference, 1e-6)
    assert state.scaler is None


def test_fp16_follows_grad_scaler_and_clips_unscaled_gradients(monkeypatch):
    monkeypatch.setattr("fstep.step.model.precision.GROWTH_INTERVAL", 3)
    model = mlp().float()
    transform = fstep.chain(fstep.clip_by_global_norm(0.7), fstep.sgd(0.1))
    step = fstep.make_step(model, classify, transform, precision="fp16")
    state, reference, skips = step.init(), copy.deepcopy(model), 0
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    for _ in range(30):
        batch = single(batch_of())
        state, metrics = step(state, batch)
        assert metrics["loss_scale"] == scaler.get_scale()
        skips += metrics["skipped"]
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = classify(reference, batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(reference.parameters(), 0.7)
        scaler.step(optimizer)
        scaler.update()
        assert metrics["loss"].item() == pytest.approx(loss.item(), abs=1e-3)
    assert 0 < skips < 30
    assert_matches(model, state, reference, 1e-4)


def test_the_scale_grows_after_2000_good_steps():
    step = fstep.make_step(mlp().float(), classify, fstep.sgd(), precision="fp16")
    state = step.init().replace(scaler={"scale": 8, "growth_tracker": 1998})
    scales = [(state := step(state, single(batch_of()))[0]).scaler["scale"] for _ in range(3)]
    assert scales == [8, 16, 16]


def test_the_scale_has_a_floor_and_the_streak_shows():
    step = fstep.make_step(mlp(nn.BatchNorm1d(8)).float(), classify, fstep.adam(), precision="fp16")
    bad = single(poisoned(batch_of()))
    assert_refused(train(step, [bad]), step.init())
    state = train(step, [bad] * 40)
    assert (state.scaler["scale"], state.skip_streak) == (1, 40)
    assert step(state, single(batch_of()))[0].applied == 1
