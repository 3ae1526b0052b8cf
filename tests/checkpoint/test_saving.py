"""A save runs in the background, and is whole or absent whatever stops it."""

import asyncio
import os
import re
import resource
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import fstep
from fstep.checkpoint import orbax_io
from tests.checkpoint.common import assert_same, contents, folder, names, save_all, tiny


@pytest.fixture
def slow_disk(monkeypatch):
    """Writing waits until this event is set."""
    opened, write = threading.Event(), orbax_io.write
    monkeypatch.setattr(orbax_io, "write", lambda *given: opened.wait(60) and write(*given))
    yield opened
    opened.set()


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_save_returns_first_and_the_state_may_be_overwritten(tmp_path, slow_disk):
    state = tiny(1)
    with fstep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(state)
        for leaf in fstep.tree.leaves(state):
            leaf.fill_(99)
        assert not folder(tmp_path, 1).exists()
        slow_disk.set()
    assert_same(checkpoints.restore(like=state), tiny(1))


def test_a_save_during_another_waits_its_turn(tmp_path, slow_disk):
    with fstep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(tiny(1))
        threading.Timer(0.2, slow_disk.set).start()
        checkpoints.save(tiny(2))
        checkpoints.save(tiny(3))
    for step in (1, 2, 3):
        assert_same(checkpoints.restore(like=tiny(0), step=step), tiny(step))


@pytest.mark.parametrize("has_begun", [False, True])
def test_ctrl_c_as_a_save_begins_mixes_no_two_states(tmp_path, monkeypatch, slow_disk, has_begun):
    checkpoints, start = fstep.Checkpointer(tmp_path), threading.Thread.start

    def interrupted(thread):
        if has_begun:
            start(thread)
            while not any(tmp_path.glob(".writing_1_*")):
                thread.join(0.01)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(threading.Thread, "start", interrupted)
        checkpoints.save(tiny(1))
    threading.Timer(0.1, slow_disk.set).start()
    checkpoints.save(tiny(2))
    assert checkpoints.steps() == ([1, 2] if has_begun else [2])
    for step in checkpoints.steps():
        assert_same(checkpoints.restore(like=tiny(0), step=step), tiny(step))


def test_a_reader_follows_a_run_that_deletes_what_it_was_reading(tmp_path, monkeypatch):
    writer, read = fstep.Checkpointer(tmp_path, keep=1), orbax_io.read
    save_all(writer, [1])

    def overtaken(*arguments):
        monkeypatch.undo()
        save_all(writer, [2])
        return read(*arguments)

    monkeypatch.setattr(orbax_io, "read", overtaken)
    assert_same(fstep.Checkpointer(tmp_path).restore(like=tiny(0)), tiny(2))


def test_several_checkpointers_at_once(tmp_path):
    several = [fstep.Checkpointer(tmp_path / name, keep=None) for name in "abb"]
    for step in (1, 2):
        for checkpoints in several:
            checkpoints.save(tiny(step))
        for checkpoints in several:
            checkpoints.wait()
    assert [checkpoints.steps() for checkpoints in several] == [[1, 2]] * 3


def test_inside_an_event_loop_as_in_a_notebook(tmp_path):
    async def cell():
        checkpoints = fstep.Checkpointer(tmp_path)
        checkpoints.save(tiny(1))
        return checkpoints.resume(tiny(0))

    assert_same(asyncio.run(cell()), tiny(1))


def test_an_error_in_the_loop_still_lets_the_save_finish(tmp_path):
    def loop():
        with fstep.Checkpointer(tmp_path) as checkpoints:
            checkpoints.save(tiny(1))
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        loop()
    assert names(tmp_path) == ["step_00000001"]


@pytest.mark.parametrize("step", [1, 2], ids=["the same step", "the next step"])
@pytest.mark.parametrize("call", [lambda c: c.close(), lambda c: c.save(tiny(3))])
def test_a_full_disk_raises_at_the_next_call_and_harms_nothing(tmp_path, caplog, step, call):
    checkpoints, large = fstep.Checkpointer(tmp_path, keep=1), tiny(step, size=1 << 22)
    save_all(checkpoints, [1])
    before = contents(tmp_path)
    with files_limited_to(1 << 23):
        checkpoints.save(large)
        with pytest.raises(fstep.CheckpointError, match=f"step {step} .*File too large"):
            call(checkpoints)
    assert contents(tmp_path) == before
    assert caplog.text == ""
    save_all(checkpoints, [4])
    assert names(tmp_path) == ["step_00000004"]


def test_what_orbax_cannot_open_is_a_failed_save(tmp_path, monkeypatch):
    checkpoints = fstep.Checkpointer(tmp_path / "[a]")
    monkeypatch.setattr(orbax_io, "_MISREAD", re.compile("^$"))
    with pytest.raises(fstep.CheckpointError, match="Saving step 1"):
        save_all(checkpoints, [1])
    assert names(tmp_path / "[a]") == []


def test_everything_is_on_the_disk_before_anything_is_deleted(tmp_path, monkeypatch):
    checkpoints, events = fstep.Checkpointer(tmp_path, keep=1), []
    save_all(checkpoints, [1])
    fsync, rename = os.fsync, os.rename
    monkeypatch.setattr(os, "fsync", lambda fd: events.append(os.fstat(fd).st_ino) or fsync(fd))
    monkeypatch.setattr(Path, "rename", lambda a, b: events.append((a, b)) or rename(a, b))
    save_all(checkpoints, [2])

    new = folder(tmp_path, 2)
    published, retired = (i for i, event in enumerate(events) if isinstance(event, tuple))
    assert (events[published][1], events[retired][0]) == (new, folder(tmp_path, 1))
    assert {path.stat().st_ino for path in (new, *new.rglob("*"))} <= set(events[:published])
    assert tmp_path.stat().st_ino in events[published:retired]


@pytest.mark.filterwarnings("ignore:Skipping .* a half-written checkpoint")
@pytest.mark.parametrize("step", [1, 2], ids=["the same step", "the next step"])
def test_a_crash_around_any_rename_leaves_the_old_state_or_the_new(tmp_path, monkeypatch, step):
    run, moments = tmp_path / "run", []
    checkpoints = fstep.Checkpointer(run, keep=1)
    save_all(checkpoints, [1])

    def rename(source, target):
        moments.append(shutil.copytree(run, tmp_path / str(len(moments))))
        os.rename(source, target)
        moments.append(shutil.copytree(run, tmp_path / str(len(moments))))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename)
        checkpoints.save(new := tiny(step).replace(rng=7))  # Other weights would be set aside.
        checkpoints.wait()
    assert len(moments) >= 4
    for moment in moments:
        after = fstep.Checkpointer(moment, keep=1)
        assert_same(after.resume(tiny(0)), tiny(1) if moment == moments[0] else new)
        save_all(after, [3])
        assert names(moment) == ["step_00000003"]


def test_a_state_may_be_donated_at_once_but_not_before(tmp_path, slow_disk):
    step = fstep.make_step({"w": torch.zeros(4)}, lambda model, _: -model["w"].sum(), fstep.sgd(1))
    step = fstep.compile(step, donate=True)
    state, _ = step(step.init(), None)
    with fstep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(state)
        later, _ = step(state, None)
        slow_disk.set()
        with pytest.raises(fstep.DonatedError):
            checkpoints.save(state)
    again, _ = step(checkpoints.resume(later), None)
    assert again.params["w"].tolist() == [2.0] * 4
    assert_same(again, later)
    assert step.compilations == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 0}, "keep must be a whole number, 1 or more"),
        ({"keep": True}, "keep must be a whole number, 1 or more"),
        ({"best": "loss", "keep_best": 1.5}, "keep_best must be"),
        ({"best": "loss", "mode": "maximum"}, "mode must be"),
        ({"best": min}, "name of a metric"),
        ({"mode": "max"}, "need a metric"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fstep.Checkpointer(tmp_path, **options)


def test_bad_directories(tmp_path):
    save_all(fstep.Checkpointer(tmp_path), [1])
    with pytest.raises(ValueError, match="is a single checkpoint"):
        fstep.Checkpointer(folder(tmp_path, 1))
    with pytest.raises(NotADirectoryError, match=r"fstep\.json is a file"):
        fstep.Checkpointer(folder(tmp_path, 1) / "fstep.json" / "run")
    for text in ("", tmp_path.as_uri()):
        with pytest.raises(ValueError, match="local or mounted folder"):
            fstep.Checkpointer(text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([(tiny(1), {})], "Expected a fstep.TrainState"),
        ([tiny(1), 0.5], "metrics must be a dict"),
        ([tiny(1), {"loss": "0.5"}], r"metrics\['loss'\] is a str"),
        ([tiny(1), {"loss": torch.ones(2)}], r"metrics\['loss'\] is float32\[2\]"),
        ([tiny(1).replace(step=-1)], "step is -1"),
        ([tiny(1).replace(carry=torch.ones(1, device="meta"))], "carry is on the meta device"),
        ([tiny(1).replace(carry={0: 1.0, "0": 2.0})], "both be named 'carry/0'"),
    ],
)
def test_bad_arguments_to_save(tmp_path, arguments, message):
    checkpoints = fstep.Checkpointer(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        checkpoints.save(*arguments)
    checkpoints.close()
    assert names(tmp_path) == []


def test_a_save_right_after_resume_is_whole_while_its_memory_is_being_prepared(tmp_path):
    step = fstep.make_step({"w": torch.randn(17_000_000)}, lambda m, _: m["w"].sum(), fstep.sgd())
    with fstep.Checkpointer(tmp_path) as checkpoints:
        state = checkpoints.resume(step.init())
        checkpoints.save(state)
        assert_same(checkpoints.restore(like=fstep.tree.map(torch.zeros_like, state)), state)
