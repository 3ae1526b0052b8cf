"""One live process saves in a directory, and one whose last save fails says so as it exits."""

import errno
import os
import shutil
import signal
import threading
import time
from contextlib import suppress

import psutil
import pytest
import torch

import fstep
from fstep.checkpoint import orbax_io
from tests.checkpoint.common import assert_same, run, save_all, tiny
from tests.loop.processes import Child, posix_only

pytestmark = posix_only

STEP = fstep.make_step({"w": torch.zeros(4)}, lambda model, _: model["w"].sum(), fstep.sgd())


def a_run_with_workers(pipe, directory):
    checkpoints = fstep.Checkpointer(directory)
    save_all(checkpoints, [1])
    for stays in (False, True):
        if (worker := os.fork()) == 0:
            checkpoints.close()
            time.sleep(600 * stays)
            os._exit(0)
        if not stays:
            os.waitpid(worker, 0)
    pipe.send(os.getpid())
    pipe.recv()


def test_a_second_writer_is_refused_until_the_first_is_killed(tmp_path):
    with Child(a_run_with_workers, tmp_path) as child:
        pid, checkpoints = child.read(), fstep.Checkpointer(tmp_path)
        assert_same(checkpoints.resume(tiny(0)), tiny(1))
        assert (checkpoints.steps(), checkpoints.extra()) == ([1], 1)
        with pytest.raises(fstep.CheckpointError, match=f"Another live process .* {tmp_path}"):
            checkpoints.save(tiny(2))
        with pytest.raises(fstep.CheckpointError, match="Another live process"):
            fstep.fit(
                lambda *_: pytest.fail("A step."), tiny(0), [0], steps=5, checkpoints=checkpoints
            )
        os.kill(pid, signal.SIGKILL)  # Its worker lives on.
        while psutil.pid_exists(pid):
            time.sleep(0.01)
        save_all(checkpoints, [2])
    assert checkpoints.steps() == [1, 2]


def answer_whether_it_is_free(pipe):
    while directory := pipe.recv():
        with suppress(fstep.CheckpointError), fstep.Checkpointer(directory) as checkpoints:
            checkpoints.lock()
            directory = None
        pipe.send(directory is None)


@pytest.fixture(scope="module")
def is_free():
    """Whether another process could save in a directory."""
    with Child(answer_whether_it_is_free) as child:
        yield lambda directory: child.write(directory) or child.read()


def test_a_reader_holds_no_lock_and_a_writer_holds_it_until_it_closes(tmp_path, is_free):
    save_all(fstep.Checkpointer(tmp_path), [1])
    with fstep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.resume(tiny(0))
        assert is_free(tmp_path)
        save_all(checkpoints, [2])
        shutil.copy(tmp_path / ".fstep.lock", tmp_path / "backup")  # This would end a POSIX lock.
        assert not is_free(tmp_path)
    assert is_free(tmp_path)


def test_checkpointers_of_one_process_share_the_lock(tmp_path, is_free):
    old, new = fstep.Checkpointer(tmp_path), fstep.Checkpointer(tmp_path)
    save_all(old, [1])
    save_all(new, [2])
    old.close()
    old.close()
    assert not is_free(tmp_path)
    del new
    assert is_free(tmp_path)


def test_a_directory_that_was_deleted_is_locked_anew(tmp_path, is_free):
    old, new = fstep.Checkpointer(tmp_path), fstep.Checkpointer(tmp_path)
    save_all(old, [1])
    shutil.rmtree(tmp_path)
    save_all(new, [1])
    assert not is_free(tmp_path)


def test_a_save_holds_the_lock_after_its_checkpointer_is_gone(tmp_path, is_free, monkeypatch):
    meeting, write = threading.Barrier(2, timeout=60), orbax_io.write
    monkeypatch.setattr(orbax_io, "write", lambda *a: (meeting.wait(), meeting.wait(), write(*a)))
    fstep.Checkpointer(tmp_path).save(tiny(1))
    meeting.wait()
    assert not is_free(tmp_path)
    meeting.wait()
    for thread in threading.enumerate():
        if thread.name == "fstep-save":
            thread.join()
    assert is_free(tmp_path)


def test_fit_holds_the_lock_from_its_first_step_to_its_end(tmp_path, is_free):
    seen, checkpoints = [], fstep.Checkpointer(tmp_path)
    options = {"checkpoints": checkpoints, "on_step": lambda *_: seen.append(is_free(tmp_path))}
    fstep.fit(STEP, STEP.init(), [None], steps=1, **options)
    assert (seen, is_free(tmp_path)) == ([False], True)


def test_a_file_system_without_locks_warns_and_saves(tmp_path, monkeypatch):
    def flock(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    checkpoints = fstep.Checkpointer(tmp_path)
    with pytest.warns(UserWarning, match="has no locks"):
        save_all(checkpoints, [1, 2])
    assert checkpoints.steps() == [1, 2]


def a_last_save(pipe, directory):
    fstep.Checkpointer(directory).save(tiny(1))


@pytest.mark.parametrize("fails", [False, True])
def test_the_exit_status_of_a_worker_process(tmp_path, fails):
    if fails:
        (tmp_path / ".fstep.lock").mkdir()
    with Child(a_last_save, tmp_path) as child:
        assert child.exit_code() == int(fails)


def test_a_save_that_fails_in_an_exit_handler(tmp_path):
    (tmp_path / ".fstep.lock").mkdir()
    script = """
        import atexit
        atexit.register(fstep.Checkpointer(sys.argv[1]).save, tiny(3))
    """
    assert "Saving step 3" in run(script, tmp_path, status=1)[1]
