"""A sweep whose members draw from the GPU's generator."""

import pytest
import torch
import torch.nn.functional as F

import fstep
from tests.gpu.common import ROUTES, floats, no_wait, routed
from tests.support import assert_close, classify, mlp, train

pytestmark = pytest.mark.gpu


def with_noise(model, batch):
    x = F.dropout(batch["x"], 0.2) + torch.randn(4, device="cuda")
    return classify(model, batch | {"x": x})


def with_a_shuffle(model, batch):
    order = torch.randperm(len(batch["x"]), device="cuda")
    return classify(model, batch | {"x": batch["x"][order]})


def with_attention(model, batch):
    x = model[0](batch["x"]).half().view(1, 1, -1, 8)
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.2).float().mean()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("loss", [with_noise, with_a_shuffle, with_attention])
def test_members_equal_their_solo_runs(route, loss):
    step, data = fstep.make_step(mlp().float().cuda(), loss, fstep.sgd(0.1)), floats()
    sweep, before = routed(fstep.sweep(step), route), torch.cuda.get_rng_state()
    states = train(sweep, data[:-1], fstep.stack(step.init(seed) for seed in (0, 7)))
    with no_wait() as counts:
        states = train(sweep, data[-1:], states)
    assert counts is None or counts.replays == (route == "graph")
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert_close(fstep.member(states, 1), train(step, data, step.init(7)), 1e-3)
