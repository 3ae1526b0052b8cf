"""Other people's models, unedited: each takes the rung in the manual, and has torch's gradients.

`make test-survey` compiles them all with Inductor, and has torchvision.
"""

import contextlib
import os
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import fstep
from benchmarks.architectures import ARCHITECTURES, rung_of
from tests.support import assert_close, interpreted, torch_train, train

IS_FULL = bool(os.environ.get("FSTEP_FULL_SURVEY"))
ONLY_IN_FULL = ("qwen2_moe", "wav2vec2", "detr", "layer_drop", "ode_dopri5")  # They take long.
PAGE = (Path(__file__).parents[1] / "docs/models.md").read_text()
RUNGS = dict(re.findall(r"^\| `(\w+)` \|[^|]*\| (\w+) \|", PAGE, re.M))


def test_the_manual_lists_every_model():
    assert RUNGS.keys() == ARCHITECTURES.keys()


@pytest.mark.filterwarnings("ignore:::torch", "ignore::FutureWarning")  # Of other libraries' calls.
@pytest.mark.parametrize("name", [k for k in ARCHITECTURES if IS_FULL or k not in ONLY_IN_FULL])
def test_rung_and_gradients(name):
    try:
        model, loss_fn, make_batch = ARCHITECTURES[name]()
    except ModuleNotFoundError as error:
        if IS_FULL:
            raise
        pytest.skip(f"needs {error.name}")
    data = [make_batch() for _ in range(3)]
    # At a rate of zero the weights stay, and the momentum is a sum of the gradients.
    optimizers, options = [], {"lr": 0.0, "momentum": 0.5}

    def make_optimizer(model):
        optimizers.append(torch.optim.SGD(model.parameters(), **options))
        return optimizers[0]

    np.random.seed(0)
    reference = torch_train(model, loss_fn, data, make_optimizer)
    step = fstep.make_step(model, loss_fn, fstep.sgd(**options))
    step = fstep.compile(step, donate=True, verify=IS_FULL)
    np.random.seed(0)
    with warnings.catch_warnings(), contextlib.nullcontext() if IS_FULL else interpreted():
        warnings.filterwarnings(
            "error" if RUNGS[name] == "graph" else "ignore", "fstep.compile can"
        )
        state = train(step, data)
    assert rung_of(step) == RUNGS[name]
    assert RUNGS[name] != "graph" or step.compilations == 1
    expected = {
        name: optimizers[0].state[p].get("momentum_buffer", torch.zeros_like(p))
        for name, p in reference.named_parameters()
        if p.requires_grad
    }
    assert_close(dict(state.opt_state["sgd"]["momentum_buffer"]), expected, 1e-4)
