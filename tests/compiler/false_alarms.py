"""The whole zoo through Inductor, checked at every call. It is slow, so only `make` collects it."""

import logging
import warnings

import pytest
import torch

import fstep
from fstep.core import nest
from tests import zoo
from tests.support import full_chain, train


def in_fp32(tensor):
    is_double = tensor.dtype == torch.float64
    return tensor.detach().float().requires_grad_(tensor.requires_grad) if is_double else tensor


@pytest.mark.parametrize("case", zoo.ONE_GRAPH + zoo.ALSO_ONE_GRAPH)
@pytest.mark.parametrize("precision", ["bf16", "fp16", None])
def test_no_false_alarm(case, precision, caplog):
    model, loss_fn, make_batch = case()
    step = fstep.make_step(model.float(), loss_fn, full_chain(), precision=precision)
    data = [nest.map_tensors(in_fp32, make_batch()) for _ in range(30)]
    try:
        with warnings.catch_warnings(action="ignore"):
            step(step.init(), data[0])
    except RuntimeError as error:
        pytest.skip(f"torch cannot run it in this precision: {error}")
    with caplog.at_level(logging.WARNING, "fstep"):
        state = train(fstep.compile(step, donate=True, fullgraph=True, verify_every=1), data)
    assert state.applied > 0
    assert "was not compared" not in caplog.text
