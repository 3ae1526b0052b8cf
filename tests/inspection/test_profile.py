"""Structure and memory only: times vary."""

import json

import pytest
import torch
from torch import nn

import fstep
from tests.loop.common import bits

WIDTH = 256
WEIGHT = 4 * WIDTH * WIDTH
X = torch.ones(4, WIDTH)


def make(transform=None, loss_fn=lambda model, x: model(x).mean(), **options):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Dropout(), nn.Linear(WIDTH, 1))
    return fstep.make_step(model, loss_fn, transform or fstep.sgd(0.1), **options)


def test_parts_are_named_by_path_and_the_trace_has_them(tmp_path):
    groups = fstep.partition(body=("0.*", fstep.adamw(0.1)), head=("*", fstep.sgd(0.1)))
    step = make(fstep.chain(fstep.skip_nonfinite(), groups), microbatches=2)
    found = fstep.profile(step, step.init(), X, repeats=1, trace=tmp_path / "new" / "trace.json")
    transforms = ["skip_nonfinite", "body", "body/adamw", "head", "head/sgd"]
    assert list(found.parts) == ["forward", "backward", *transforms, "commit", "other"]
    assert len(str(found).splitlines()) == len(found.parts) + 2

    events = json.loads((tmp_path / "new" / "trace.json").read_text())["traceEvents"]

    def inside(part):
        spans = [(e["ts"], e["ts"] + e["dur"]) for e in events if e["name"] == f"fstep: {part}"]
        return [e["name"] for e in events if any(a <= e.get("ts", -1) < b for a, b in spans)]

    assert inside("forward").count("aten::linear") == 4
    assert "MeanBackward0" in inside("backward")
    assert "MeanBackward0" not in inside("forward")
    assert "aten::linear" not in inside("backward")


def test_memory_goes_to_the_part_that_allocates_it():
    def update(flow, opt_state):
        for _ in range(3):
            torch.zeros(10 * WEIGHT, dtype=torch.uint8)
        return flow, opt_state

    step = make(fstep.chain(fstep.Transform("hog", lambda p, b: None, update), fstep.sgd(0.1)))
    found = fstep.profile(step, step.init(), X, repeats=1)
    peaks = {name: cost.peak_bytes for name, cost in found.parts.items()}
    assert peaks["hog"] == 10 * WEIGHT
    # The backward pass makes a gradient for the weight, having freed a few activations.
    assert peaks["backward"] == pytest.approx(WEIGHT, abs=4 * X.nbytes)
    assert X.nbytes <= peaks["forward"] <= 6 * X.nbytes
    assert found.total.peak_bytes > 11 * WEIGHT


def test_a_donating_step_is_called_whole_and_the_state_survives(without_inductor):
    eager = make(loss_fn=lambda model, x, state: model(x).mean() * state.step)
    step = fstep.compile(eager, donate=True)
    state = step.init()
    before = bits(state)
    fstep.profile(step, state, X, repeats=1)
    assert bits(state) == before
    assert step(state, X)[0].step == 1
    assert step.compilations == 1


def test_bad_arguments():
    step = make()
    with pytest.raises(ValueError, match="repeats"):
        fstep.profile(step, step.init(), X, repeats=0)
    with pytest.raises(TypeError, match="make_step"):
        fstep.profile(nn.Linear(1, 1), step.init(), X)
