"""What only a real process shows: kills, exits, forks, memory and global settings."""

import json
import signal
import sys
import time

import pytest

import fstep
from tests.checkpoint.common import assert_same, names, run, save_all, start, tiny


def test_kill_during_a_save(tmp_path):
    size = 1 << 22
    script = """
        checkpoints = fstep.Checkpointer(sys.argv[1], keep=1)
        for step in range(1, 1000):
            checkpoints.save(tiny(step, size=int(sys.argv[2])))
    """
    with start(script, tmp_path, size) as process:
        try:
            while process.poll() is None:
                if any(tmp_path.glob("step_*")):
                    process.send_signal(signal.SIGSTOP)
                    time.sleep(0.05)
                    if any(tmp_path.glob(".writing_*/*/state/*/d/*")):
                        break
                    process.send_signal(signal.SIGCONT)
                time.sleep(0.007)
        finally:
            process.kill()
        assert process.wait() == -signal.SIGKILL, process.stderr.read()

    before = [draft, finished] = names(tmp_path)
    step, checkpoints = int(finished.removeprefix("step_")), fstep.Checkpointer(tmp_path)
    with pytest.warns(UserWarning, match=f"{draft}, a half-written checkpoint of step {step + 1}"):
        assert_same(checkpoints.resume(tiny(0, size=size)), tiny(step, size=size))
    assert names(tmp_path) == before
    save_all(checkpoints, [step + 1])
    assert names(tmp_path) == [finished, f"step_{step + 1:08}"]


def test_a_kill_during_the_first_save_leaves_a_run_that_can_start(tmp_path):
    (tmp_path / f".writing_5_{'0' * 32}" / "shard_0").mkdir(parents=True)
    state = tiny(0)
    with pytest.warns(UserWarning, match="half-written checkpoint of step 5"):
        assert fstep.Checkpointer(tmp_path).resume(state) is state


def test_exit_without_closing(tmp_path):
    (tmp_path / "blocked/.fstep.lock").mkdir(parents=True)
    script = """
        import atexit
        os.chdir(sys.argv[1])
        (log := open("unflushed", "w")).write("kept")
        atexit.register(fstep.Checkpointer("late").save, tiny(3))
        fstep.Checkpointer("blocked").save(tiny(2))
        fstep.Checkpointer("dropped").save(tiny(1, size=1 << 22))
    """
    _, errors = run(script, tmp_path, status=1)
    assert (tmp_path / "unflushed").read_text() == "kept"
    like = tiny(0, size=1 << 22)
    assert_same(fstep.Checkpointer(tmp_path / "dropped").resume(like), tiny(1, size=1 << 22))
    assert fstep.Checkpointer(tmp_path / "late").steps() == [3]
    assert "CheckpointError: Saving step 2" in errors
    assert errors.count("CheckpointError:") == 1


GUEST = """
    import json, logging, multiprocessing
    from torch.utils.data import DataLoader

    os.chdir(sys.argv[1])
    seen = {"imported": sorted({"jax", "orbax", "absl"} & sys.modules.keys())}
    logging.root.setLevel(logging.INFO)
    checkpoints = fstep.Checkpointer("run", keep=None)
    checkpoints.save(tiny(1))
    checkpoints.resume(tiny(0))
    seen["handlers"] = len(logging.root.handlers)
    seen["platforms"] = sys.modules["jax"].config.jax_platforms
    logging.basicConfig()

    for step in (2, 3):
        checkpoints.save(tiny(step, size=1 << 22))
        loader = DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
        seen["batches"] = [int(batch) for batch in loader]

    def child(pipe):
        checkpoints.close()
        try:
            checkpoints.save(tiny(9))
        except fstep.CheckpointError as error:
            pipe.send(str(error))

    checkpoints.save(tiny(4))
    forks = multiprocessing.get_context("fork")
    ours, theirs = forks.Pipe()
    process = forks.Process(target=child, args=[theirs])
    process.start()
    process.join()
    seen["child"] = [process.exitcode, ours.poll() and ours.recv()]
    seen["steps"] = checkpoints.steps()

    def memory(kind):
        lines = open("/proc/self/status").read().split(kind + ":")
        return int(lines[1].split()[0]) * 1024

    carry = [torch.ones(1 << 23), torch.ones(1 << 12, 1 << 11).T, torch.ones(1 << 24)]
    size, before = sum(leaf.nbytes for leaf in carry), memory("VmRSS")
    with fstep.Checkpointer("large", keep=1) as large:
        for step in (1, 2, 3):
            large.save(tiny(step).replace(carry=carry))
    seen["copies"] = [(memory(kind) - before) / size for kind in ("VmHWM", "VmRSS")]
    print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    """What one process saw as it saved, forked and logged. Starting one takes seconds."""
    if sys.platform != "linux":
        pytest.skip("Reads its memory from /proc.")
    out, errors = run(GUEST, tmp_path_factory.mktemp("guest"))
    return json.loads(out) | {"errors": errors}


def test_orbax_is_imported_late_and_jax_stays_on_the_cpu(guest):
    assert (guest["imported"], guest["platforms"]) == ([], "cpu")


def test_logging_is_left_to_the_user_and_nothing_is_printed(guest):
    assert (guest["handlers"], guest["errors"]) == (0, "")


def test_forked_workers_come_and_go_during_saves(guest):
    assert (guest["batches"], guest["steps"]) == ([0, 1, 2, 3], [1, 2, 3, 4])


def test_a_forked_child_gets_an_error_where_orbax_would_abort(guest):
    code, message = guest["child"]
    assert code == 0
    assert "was forked" in message


def test_memory_holds_one_extra_copy_and_close_frees_it(guest):
    peak, after = guest["copies"]
    assert 0.9 < peak < 1.2
    assert after < 0.2
