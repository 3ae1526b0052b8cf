"""The last N and the best K stay, and nothing is deleted that is not ours and sound."""

import math
import warnings

import numpy as np
import pytest
import torch

import fstep
from tests.checkpoint.common import assert_same, contents, damage, folder, names, save_all, tiny


def save_losses(checkpoints, losses, first=1):
    for step, loss in enumerate(losses, first):
        checkpoints.save(tiny(step), {"loss": loss})
    checkpoints.wait()


@pytest.mark.parametrize(("keep", "kept"), [(1, [100]), (2, [10, 100]), (None, [0, 9, 10, 100])])
def test_the_last_stay(tmp_path, keep, kept):
    checkpoints = fstep.Checkpointer(tmp_path, keep=keep)
    save_all(checkpoints, [0, 9, 10, 100])
    assert checkpoints.steps() == kept
    assert names(tmp_path) == [folder(tmp_path, step).name for step in kept]


@pytest.mark.parametrize(("mode", "best", "kept"), [("min", 2, [2, 5, 7]), ("max", 3, [3, 6, 7])])
def test_the_best_stay_and_a_nan_is_never_one(tmp_path, mode, best, kept):
    checkpoints = fstep.Checkpointer(tmp_path, keep=1, best="loss", mode=mode, keep_best=2)
    save_losses(checkpoints, [math.nan, 1, 9, math.inf, 1, 8, math.nan])
    assert (checkpoints.best_step(), checkpoints.steps()) == (best, kept)
    assert math.isnan(checkpoints.metrics()["loss"])


def test_one_step_is_both_best_and_last(tmp_path):
    checkpoints = fstep.Checkpointer(tmp_path, keep=1, best="loss")
    save_losses(checkpoints, [math.nan])
    assert checkpoints.best_step() is None
    save_losses(checkpoints, [2, 1], first=2)
    assert (checkpoints.best_step(), names(tmp_path)) == (3, ["step_00000003"])


def test_the_best_value_survives_a_restart(tmp_path):
    save_losses(fstep.Checkpointer(tmp_path, keep=1, best="loss"), [0.1, 0.3])
    again = fstep.Checkpointer(tmp_path, keep=1, best="loss")
    save_losses(again, [0.2, 0.4], first=3)
    assert again.steps() == [1, 4]
    assert again.metrics(again.best_step()) == {"loss": 0.1}


def test_metrics_come_in_any_form(tmp_path):
    metrics = {
        "float": 0.5,
        "tensor": torch.tensor([0.5], requires_grad=True),
        "numpy": np.float32(0.5),
        "mean": fstep.Mean(torch.tensor(2.0), torch.tensor(4)),
        "max": fstep.Max(0.5),
    }
    others = {"predictions": fstep.Output([1]), "loss": fstep.Mean(torch.tensor(0.0), 0)}
    checkpoints = fstep.Checkpointer(tmp_path, best="loss")
    checkpoints.save(tiny(1), metrics | others)
    found = checkpoints.metrics()
    assert math.isnan(found.pop("loss"))
    assert found == dict.fromkeys(metrics, 0.5)
    assert checkpoints.best_step() is None


def test_a_misspelt_metric_is_reported_once_and_costs_no_save(tmp_path):
    checkpoints = fstep.Checkpointer(tmp_path, best="val_loss")
    with pytest.warns(UserWarning, match="lack 'val_loss'.* 'loss'") as caught:
        save_losses(checkpoints, [1, 2])
    assert (len(caught), checkpoints.steps()) == (1, [1, 2])


def test_a_damaged_checkpoint_is_neither_counted_nor_deleted(tmp_path):
    checkpoints = fstep.Checkpointer(tmp_path, keep=2)
    save_all(checkpoints, [1, 2])
    damage(folder(tmp_path, 2))
    save_all(checkpoints, [3])
    assert checkpoints.steps() == [1, 3]
    save_all(checkpoints, [4, 5])
    assert names(tmp_path) == ["step_00000002", "step_00000004", "step_00000005"]


def test_a_damaged_checkpoint_is_not_the_best(tmp_path):
    checkpoints = fstep.Checkpointer(tmp_path, keep=1, best="loss")
    save_losses(checkpoints, [1, 2])
    damage(folder(tmp_path, 1))
    save_losses(checkpoints, [3], first=3)
    assert (checkpoints.best_step(), checkpoints.steps()) == (2, [2, 3])


def test_what_is_not_ours_is_left_alone(tmp_path):
    run, archive = tmp_path / "run", tmp_path / "archive"
    save_all(fstep.Checkpointer(archive), [0])
    checkpoints = fstep.Checkpointer(run, keep=1)
    save_all(checkpoints, [1])
    folder(run, 0).symlink_to(folder(archive, 0))
    for name in ["notes.txt", "7/a", "step_2_copy/a", ".writing_notes/a", "step_00000001/a.onnx"]:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("mine")
    before = contents(tmp_path)
    save_all(checkpoints, [2, 3])
    assert contents(tmp_path).items() >= before.items()
    assert checkpoints.steps() == [0, 1, 3]


def test_the_same_state_saved_again_keeps_what_is_not_given_again(tmp_path):
    checkpoints = fstep.Checkpointer(tmp_path, keep=1, best="loss")
    checkpoints.save(tiny(1), extra="position")
    checkpoints.save(tiny(1), {"loss": 0.5})
    checkpoints.save(tiny(1))
    save_losses(checkpoints, [0.9], first=2)
    assert (checkpoints.extra(1), checkpoints.metrics(1)) == ("position", {"loss": 0.5})
    assert names(tmp_path) == ["step_00000001", "step_00000002"]


def test_another_state_at_the_same_step_inherits_nothing(tmp_path):
    checkpoints = fstep.Checkpointer(tmp_path)
    checkpoints.save(tiny(1), {"loss": 0.5}, extra="old")
    checkpoints.save(tiny(1).replace(rng=7))
    assert (checkpoints.extra(1), checkpoints.metrics(1)) == (None, {})
    assert_same(checkpoints.resume(tiny(0)), tiny(1).replace(rng=7))
    assert names(tmp_path) == ["step_00000001"]


@pytest.mark.parametrize(
    ("best", "other"), [("loss", tiny(1).replace(rng=7)), (None, tiny(1, value=7))]
)
def test_the_best_or_other_weights_are_set_aside_when_replaced(tmp_path, best, other):
    checkpoints = fstep.Checkpointer(tmp_path, best=best)
    save_losses(checkpoints, [0.1])
    checkpoints.save(other, {"loss": 0.9})
    with pytest.warns(UserWarning, match="among the best, and is now in .*replaced_"):
        checkpoints.wait()
    [aside] = tmp_path.glob("replaced_*")
    assert_same(fstep.Checkpointer(aside).restore(like=tiny(0)), tiny(1))
    assert_same(checkpoints.restore(like=tiny(0)), other)


def test_a_run_passes_the_damaged_checkpoint_that_it_skipped(tmp_path):
    checkpoints = fstep.Checkpointer(tmp_path)
    save_all(checkpoints, [1, 2])
    damage(folder(tmp_path, 2))
    evidence = contents(folder(tmp_path, 2))
    save_all(checkpoints, [2, 2])
    assert_same(checkpoints.resume(tiny(0)), tiny(2))
    assert checkpoints.steps() == [1, 2]
    assert contents(folder(tmp_path, 2)) == evidence


def test_a_run_behind_later_checkpoints_loses_neither_them_nor_its_own(tmp_path):
    checkpoints = fstep.Checkpointer(tmp_path, keep=2)
    save_all(checkpoints, [5, 20])
    checkpoints.restore(like=tiny(0), step=5)
    with pytest.warns(UserWarning, match="behind .*step_00000020") as caught:
        save_all(checkpoints, [6, 7, 8])
    assert (len(caught), checkpoints.steps()) == (1, [7, 8, 20])


@pytest.mark.parametrize(
    ("steps", "is_new_process"), [([3, 4, 6], False), ([1, 5, 6], False), ([7, 8, 9], True)]
)
def test_a_run_that_forgets_to_resume_loses_nothing(tmp_path, steps, is_new_process):
    run = tmp_path / "run"
    save_losses(fstep.Checkpointer(run, best="loss"), [0.1, 0.2], first=3)
    if is_new_process:
        run = run.rename(tmp_path / "never used here")
    checkpoints = fstep.Checkpointer(run, keep=1, best="loss")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for step in steps:
            checkpoints.save(tiny(step, value=-1), {"loss": step})
        checkpoints.wait()
    [aside] = run.glob("replaced_*")
    [note] = [str(each.message) for each in caught if "did not resume" in str(each.message)]
    assert str(aside) in note
    moved = fstep.Checkpointer(aside)
    for step in (3, 4):
        holder = moved if step in moved.steps() else checkpoints
        assert_same(holder.restore(like=tiny(0), step=step), tiny(step))
    assert {steps[0], steps[-1]} <= set(checkpoints.steps())  # Its own best and last.
    assert steps[1] not in checkpoints.steps()
