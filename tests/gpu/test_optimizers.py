"""A line search and rates by entry are one replay, with no wait. The mock has no cuSOLVER."""

import pytest
import torch

import fstep
from tests.gpu import mock
from tests.gpu.common import on_gpu, steady
from tests.support import assert_close, batch_of, classify, mlp

pytestmark = pytest.mark.gpu

RATES = {name: torch.full_like(p, 0.01) for name, p in mlp().named_parameters()}


@pytest.mark.parametrize(
    "transform",
    [
        fstep.lbfgs(history_size=2),
        fstep.adam(fstep.hyper("lr", RATES)),
        pytest.param(fstep.soap(), marks=pytest.mark.skipif(mock.IS_LOADED, reason="cuSOLVER")),
    ],
    ids=repr,
)
def test_a_graph_equals_eager_code(transform):
    step, data = fstep.make_step(mlp().cuda(), classify, transform), on_gpu([batch_of()] * 4)
    assert_close(steady(step, "graph", data), steady(step, "eager", data), 1e-6)
