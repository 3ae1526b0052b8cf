"""The contract, over all that is not an optimizer."""

import pytest
import torch
from torch import nn

import fstep
from fstep.testing import check_transform
from tests.support import assert_close, batches, classify, mlp, train
from tests.transforms.library import OTHERS


@pytest.mark.parametrize("transform", OTHERS, ids=repr)
def test_the_contract(transform, without_inductor):
    check_transform(transform)


def everything(rate):
    inner = fstep.chain(
        fstep.clip_adaptive(fstep.hyper("ratio", 0.1)),
        fstep.monitor("grads"),
        fstep.sgd(rate),
        fstep.ema(0.5, every=2),
        fstep.swa(start=1),
    )
    return fstep.chain(
        fstep.zero_nonfinite(keep_nan=True),
        fstep.skip_spikes(warmup_steps=2),
        fstep.scale_grads(fstep.hyper("factor", 0.5)),
        fstep.add_noise(fstep.hyper("std", 0.01)),
        fstep.accumulate(2, inner),
    )


def test_gradients_through_them_match_finite_differences():
    step = fstep.make_step(mlp(), classify, everything(fstep.hyper("lr", 0.5)))
    data, first = batches(4), step.init()

    def outcome(hypers):
        state = train(step, data, first.replace(hypers=hypers))
        return sum(state.opt_state[name]["params"]["0.weight"].sum() for name in ("ema", "swa"))

    for name, slope in torch.func.grad(outcome)(first.hypers).items():
        above, below = (first.hypers | {name: first.hypers[name] + d} for d in (1e-6, -1e-6))
        assert slope != 0
        assert_close(slope, (outcome(above) - outcome(below)) / 2e-6, 1e-6)


def test_inductor_computes_what_eager_code_does():
    model = nn.Linear(4, 3, bias=False).double()
    step, data = fstep.make_step(model, classify, everything(0.5)), batches(6)
    compiled = fstep.compile(step, donate=True, fullgraph=True)
    assert_close(train(compiled, data), train(step, data))
    assert compiled.compilations == 1
