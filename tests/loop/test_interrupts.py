import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from torch.utils.data import DataLoader

import fstep
from tests.loop.common import Augmented, Rows, bits, make_step
from tests.loop.processes import PATIENCE, Child, posix_only

pytestmark = posix_only
SIGNALS = (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGCHLD", None))


@pytest.fixture(autouse=True)
def handlers():
    """Python's own, whatever the test runner was started with."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    ("number", "effect"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_takes_effect_after_the_block(number, effect, capfd):
    before, seen = list(map(signal.getsignal, SIGNALS)), []

    def run():
        with fstep.Interrupts() as interrupts:
            seen.append(interrupts.received)
            signal.raise_signal(number)
            seen.append(interrupts.received)

    with pytest.raises(effect) as caught:
        run()
    assert seen == [None, number]
    assert effect is KeyboardInterrupt or caught.value.code == 143
    assert list(map(signal.getsignal, SIGNALS)) == before
    assert f"{number.name}: stopping" in capfd.readouterr().err


def test_repeated_sigterms_wait_too_and_the_earlier_handler_is_called():
    calls = []
    before = signal.signal(signal.SIGTERM, lambda *_: calls.append("handler"))

    def run():
        with fstep.Interrupts():
            for _ in range(3):
                signal.raise_signal(signal.SIGTERM)
            calls.append("saved")

    try:
        with pytest.raises(SystemExit):
            run()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert calls == ["saved", "handler"]


def test_an_ignored_signal_stays_ignored():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with fstep.Interrupts() as interrupts:
        signal.raise_signal(signal.SIGINT)
    assert interrupts.received is None


def test_a_failed_save_is_not_hidden_by_the_signal():
    def run():
        with fstep.Interrupts():
            signal.raise_signal(signal.SIGTERM)
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        run()


def test_in_a_notebook_the_second_ctrl_c_raises_and_spares_the_kernel(monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    survived = []

    def run():
        with fstep.Interrupts():
            for n in range(3):
                signal.raise_signal(signal.SIGINT)
                survived.append(n)

    with pytest.raises(KeyboardInterrupt):
        run()
    assert survived == [0]


def test_fit_runs_outside_the_main_thread():
    step, loader = make_step(), fstep.StepLoader(Augmented(), 4)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(fstep.fit, step, step.init(), loader, steps=2).result().step == 2


def test_an_evaluation_is_abandoned_and_made_up_for_after_the_restart(tmp_path):
    step, rows, finished = make_step(), Rows(), []

    def run(is_interrupted):
        def evaluate(state):
            if is_interrupted:
                signal.raise_signal(signal.SIGTERM)
            finished.append(int(state.step))
            return {"loss": float(state.step)}

        checkpoints = fstep.Checkpointer(tmp_path, best="eval/loss")
        loader = fstep.StepLoader(Augmented(), 4)
        options = {"evaluate": evaluate, "evaluate_every": 3, "loggers": [rows]}
        fstep.fit(step, step.init(), loader, steps=4, checkpoints=checkpoints, **options)
        return checkpoints

    with pytest.raises(SystemExit):
        run(True)
    assert (finished, fstep.Checkpointer(tmp_path).steps()) == ([], [3])
    assert (run(False).best_step(), finished) == (3, [3, 4])
    assert [row["step"] for row in rows.rows] == [3, 3, 4, 4]


class Stalling(Augmented):
    """Tells the test when a worker is asked for its fifth batch, and never delivers it."""

    def __init__(self, pipe):
        super().__init__()
        self.pipe, self.reads = pipe, 0

    def __getitem__(self, index):
        self.reads += 1
        if self.reads > 8:
            self.pipe.send("stalled")
            time.sleep(PATIENCE)
        return super().__getitem__(index)


def loader_of(dataset, workers):
    return fstep.StepLoader(dataset, 2, num_workers=workers)


def train_with_workers(pipe, folder, are_older):
    step, loader = make_step(), loader_of(Augmented(), 2)
    if are_older:  # They lack fit's handlers, as spawned workers do, and so Ctrl-C ends them.
        loader = fstep.StepLoader(Augmented(), 2, num_workers=2, persistent_workers=True)
        next(iter(loader))

    def wait_for_the_signal(state, metrics):
        if state.step == 4:
            pipe.send("training")
            pipe.recv()

    checkpoints = fstep.Checkpointer(folder)
    fstep.fit(
        step, step.init(), loader, steps=9, checkpoints=checkpoints, on_step=wait_for_the_signal
    )


def assert_saved_step_4(folder):
    step = make_step()
    expected = fstep.fit(step, step.init(), loader_of(Augmented(), 0), steps=4)
    assert bits(fstep.Checkpointer(folder).resume(step.init())) == bits(expected)


@pytest.mark.parametrize(
    ("number", "are_older"),
    [(signal.SIGINT, False), (signal.SIGINT, True), (signal.SIGTERM, False)],
)
def test_a_signal_to_the_workers_too_still_saves(number, are_older, tmp_path):
    with Child(train_with_workers, tmp_path, are_older) as child:
        child.read_until("training")
        child.signal(number)
        time.sleep(0.2)  # For the workers to die.
        child.write("go on")
        assert child.exit_code() == 128 + number
    assert_saved_step_4(tmp_path)


def train_until_stalled(pipe, folder):
    step, checkpoints = make_step(), fstep.Checkpointer(folder)
    loader = fstep.StepLoader(Stalling(pipe), 2, num_workers=1, prefetch_factor=1)

    def report(state, metrics):
        pipe.send(int(state.step))

    fstep.fit(step, step.init(), loader, steps=9, checkpoints=checkpoints, on_step=report)


def test_a_sigterm_that_kills_the_worker_being_waited_for_still_saves(tmp_path):
    with Child(train_until_stalled, tmp_path) as child:
        assert {child.read() for _ in range(5)} == {1, 2, 3, 4, "stalled"}
        time.sleep(0.1)
        child.signal(signal.SIGTERM)
        assert child.exit_code() == 143
    assert_saved_step_4(tmp_path)


def ignore_the_request(pipe):
    with fstep.Interrupts() as interrupts:
        pipe.send("running")
        while not interrupts.received:
            time.sleep(0.01)
        pipe.send("noticed")
        threading.Thread(target=time.sleep, args=[10 * PATIENCE]).start()  # As a slow save would.
        time.sleep(10 * PATIENCE)


def test_a_second_ctrl_c_exits_at_once():
    with Child(ignore_the_request) as child:
        for message in ("running", "noticed"):
            child.read_until(message)
            child.signal(signal.SIGINT)
        assert child.exit_code() == -signal.SIGINT


def terminate_a_fork(pipe):
    with fstep.Interrupts() as interrupts:
        started = multiprocessing.Event()
        fork = multiprocessing.Process(target=lambda: (started.set(), time.sleep(PATIENCE)))
        fork.start()
        started.wait()
        fork.terminate()
        fork.join()
    pipe.send((fork.exitcode, interrupts.received))


def test_a_process_forked_inside_can_be_terminated():
    with Child(terminate_a_fork) as child:
        assert child.read() == (-signal.SIGTERM, None)


def test_fit_leaves_no_worker_behind():
    step, before = make_step(), set(psutil.Process(os.getpid()).children())
    for loader in (loader_of(Augmented(), 1), DataLoader(Augmented(), 2, num_workers=1)):
        fstep.fit(step, step.init(), loader, steps=2)
        assert set(psutil.Process(os.getpid()).children()) <= before
