import dataclasses
import math
from typing import Any

import pytest
import torch
from torch import nn

import fstep
from tests.loop.common import bits

GUARDED = fstep.chain(fstep.skip_nonfinite(), fstep.adamw(0.1))
GOOD, BAD = {"x": torch.ones(2, 2)}, {"x": torch.full((2, 2), math.nan), "file": "b.png"}


def make(loss_fn=lambda model, batch: model(batch["x"]).mean(), **options):
    return fstep.make_step(nn.Linear(2, 1), loss_fn, GUARDED, **options)


@pytest.mark.parametrize("donate", [False, True])
def test_fit_saves_what_the_bad_steps_were_given(donate, tmp_path, without_inductor):
    eager = make()
    step = fstep.compile(eager, donate=True) if donate else eager
    batches = [GOOD, GOOD, BAD, GOOD, BAD, BAD]
    fstep.fit(step, step.init(), batches, epochs=1, bad_steps=fstep.BadSteps(tmp_path, limit=2))

    saved = fstep.BadSteps(tmp_path)
    assert saved.steps() == [2, 4]
    state, batch = saved.load(like=step.init())
    assert bits(state) == bits(fstep.fit(step, step.init(), batches, steps=2))
    assert batch["file"] == "b.png"
    assert fstep.explain(step, state, batch).name == "batch['x']"
    assert saved.load(like=state, step=4)[0].step == 4


def test_a_restarted_run_adds_to_them_and_a_stuck_one_saves_first(tmp_path):
    step = make()
    for batches in [GOOD, GOOD, BAD], [BAD], [GOOD, GOOD, GOOD, BAD], [GOOD, BAD]:
        options = {"max_skip_streak": 1, "bad_steps": fstep.BadSteps(tmp_path)}
        with pytest.raises(FloatingPointError):
            fstep.fit(step, step.init(), batches, epochs=1, **options)
    assert fstep.BadSteps(tmp_path).steps() == [0, 2, 3]


def test_a_routine_overflow_of_fp16_is_not_saved(tmp_path):
    step, saved = make(precision="fp16"), fstep.BadSteps(tmp_path)
    state = fstep.fit(step, step.init(), [GOOD, GOOD, BAD], epochs=1, bad_steps=saved)
    assert state.applied == 1
    assert saved.steps() == [2]


@dataclasses.dataclass
class Example:
    x: torch.Tensor
    source: Any = None


def test_classes_come_from_another_batch_and_objects_are_left_out(tmp_path):
    step, saved = make(lambda model, batch: model(batch[1].x).mean()), fstep.BadSteps(tmp_path)
    batch = [Example(GOOD["x"]), Example(BAD["x"], object())]
    with pytest.warns(UserWarning, match=r"batch\[1\].source cannot be saved"):
        saved.check(*step(step.init(), batch), batch)
    assert saved.load(like=step.init())[1][1].keys() == {"x", "source"}
    state, batch = saved.load(like=step.init(), batch_like=[Example(GOOD["x"])])
    assert fstep.explain(step, state, batch).name == "batch[1].x"


def test_it_shares_a_folder_with_the_run(tmp_path):
    step, saved = make(), fstep.BadSteps(tmp_path)
    with pytest.raises(TypeError, match="BadSteps"):
        fstep.fit(step, step.init(), [GOOD], steps=1, bad_steps=tmp_path)
    with pytest.raises(FileNotFoundError, match="No bad step"):
        saved.load(like=step.init())
    with fstep.Checkpointer(tmp_path, keep=1) as checkpoints:
        fstep.fit(step, step.init(), [BAD, GOOD], steps=2, checkpoints=checkpoints, bad_steps=saved)
        assert (checkpoints.steps(), saved.steps()) == ([2], [0])
