"""Damage is found, named and skipped, and nothing is deleted."""

import json
import re
import shutil

import numpy as np
import pytest

import fstep
from fstep.checkpoint import orbax_io
from tests.checkpoint.common import (
    assert_same,
    contents,
    damage,
    flip,
    folder,
    names,
    save_all,
    tiny,
)


@pytest.fixture
def checkpoints(tmp_path):
    checkpoints = fstep.Checkpointer(tmp_path)
    save_all(checkpoints, [1, 2])
    return checkpoints


def assert_falls_back(checkpoints, skipped="step_00000002"):
    before = contents(checkpoints.directory)
    with pytest.warns(UserWarning, match=re.escape(skipped)):
        assert_same(checkpoints.resume(tiny(0)), tiny(1))
    assert checkpoints.extra() == 1
    assert contents(checkpoints.directory) == before


@pytest.mark.parametrize(
    "harm",
    [flip, lambda path: path.write_bytes(path.read_bytes()[:-2]), lambda path: path.unlink()],
    ids=["flipped", "truncated", "lost"],
)
def test_harm_to_any_file(checkpoints, tmp_path, harm):
    files = {path: data for path, data in contents(folder(tmp_path, 2)).items() if data}
    assert len(files) > 5
    for path, data in files.items():
        harm(path)
        assert_falls_back(checkpoints)
        assert checkpoints.steps() == [1]
        path.write_bytes(data)
    assert checkpoints.steps() == [1, 2]


def test_a_flipped_bit_in_any_part_of_the_manifest(checkpoints, tmp_path):
    manifest = folder(tmp_path, 2) / "fstep.json"
    for position in range(0, len(manifest.read_bytes()), 3):
        flip(manifest, position)
        with pytest.raises(fstep.CheckpointError, match="damaged"):
            checkpoints.extra(2)
        flip(manifest, position)


@pytest.mark.parametrize("text", ["", "null", "[]", "{}", '{"format": "1"}', "\0" * 99])
def test_a_manifest_that_is_something_else(checkpoints, tmp_path, text):
    (folder(tmp_path, 2) / "fstep.json").write_text(text)
    assert_falls_back(checkpoints)


def test_a_leaf_that_was_wrong_before_it_reached_the_disk(tmp_path, monkeypatch):
    checkpoints, write = fstep.Checkpointer(tmp_path), orbax_io.write
    save_all(checkpoints, [1])
    wrong = {"params/w": np.zeros(4, np.float32)}
    monkeypatch.setattr(orbax_io, "write", lambda path, arrays: write(path, arrays | wrong))
    save_all(checkpoints, [2])
    with pytest.raises(fstep.CheckpointError, match="params/w does not match its checksum"):
        checkpoints.restore(like=tiny(0), step=2)
    assert_falls_back(checkpoints)
    assert checkpoints.steps() == [1]


def test_a_large_file_is_checked_again_once_it_has_changed(tmp_path):
    with fstep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(tiny(1, size=500_000))
        checkpoints.save(tiny(2, size=500_000))
    assert checkpoints.steps() == [1, 2]
    damage(folder(tmp_path, 1))
    assert checkpoints.steps() == [2]


def test_an_empty_folder_is_no_step(tmp_path):
    checkpoints = fstep.Checkpointer(tmp_path)
    save_all(checkpoints, [1])
    (tmp_path / "7").mkdir()
    folder(tmp_path, 8).mkdir()
    assert checkpoints.steps() == [1]
    assert_falls_back(checkpoints, "step_00000008")


def test_a_folder_under_the_name_of_another_step(checkpoints, tmp_path):
    folder(tmp_path, 2).rename(folder(tmp_path, 9))
    assert_falls_back(checkpoints, "step_00000009 is damaged: it holds step 2")


def test_if_none_is_sound_resume_never_starts_over(checkpoints, tmp_path):
    damage(folder(tmp_path, 1))
    shutil.rmtree(folder(tmp_path, 2) / "shard_0")
    before = contents(tmp_path)
    with pytest.raises(fstep.CheckpointError, match=r"(?s)is sound.*_00000002.*_00000001"):
        checkpoints.resume(tiny(0))
    assert contents(tmp_path) == before


def test_a_step_that_was_asked_for_has_no_stand_in(checkpoints, tmp_path):
    damage(folder(tmp_path, 2))
    with pytest.raises(fstep.CheckpointError, match="of step 2"):
        checkpoints.restore(like=tiny(0), step=2)


def test_a_failure_that_is_not_damage_skips_nothing(checkpoints, monkeypatch):
    def read(*arguments):
        raise MemoryError

    monkeypatch.setattr(orbax_io, "read", read)
    with pytest.raises(MemoryError):
        checkpoints.resume(tiny(0))


def test_a_newer_format_is_refused_and_kept(checkpoints, tmp_path):
    (folder(tmp_path, 2) / "fstep.json").write_text(json.dumps({"format": 4, "all": "new"}))
    with pytest.raises(fstep.CheckpointError, match=r"format 4, .* Upgrade fstep"):
        checkpoints.resume(tiny(0))
    before = contents(folder(tmp_path, 2))
    save_all(fstep.Checkpointer(tmp_path, keep=1), [2, 3])
    assert names(tmp_path) == ["step_00000002", "step_00000003"]
    assert contents(folder(tmp_path, 2)) == before


def test_weights_outlive_damage_elsewhere(tmp_path):
    state = tiny(1).replace(carry=tiny(1, 7.25, size=5000).params["w"])
    with fstep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(state)
    damage(folder(tmp_path, 1))
    with pytest.raises(fstep.CheckpointError, match="carry does not match"):
        checkpoints.restore_partial(like=state, only="carry")
    found, _ = checkpoints.restore_partial(like=tiny(0), only="params")
    assert_same(found.params, state.params)
