"""A run that is killed again and again ends on the same bits as one that never was.

FSTEP_KILLS=20 runs the long form, in which every restart is a new interpreter too.
"""

import json
import os
import random
import signal
import sys
import threading
import warnings

import pytest

import fstep
from tests.loop.common import Augmented, bits, loss_fn, make_model, make_step, seed_everything
from tests.loop.processes import Child, posix_only

IS_LONG = "FSTEP_KILLS" in os.environ
KILLS = int(os.environ.get("FSTEP_KILLS", 3))
STEPS = 14 * KILLS + 28


def die():
    os.killpg(os.getpid(), signal.SIGKILL)


def die_in_a_save(folder, operations):
    """At the nth change of a name since a save began to write. It may be publishing or pruning."""
    paths = []

    def hook(event, args):
        if event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir"):
            path = str(args[0])
            if path.startswith(str(folder if paths else folder / ".writing")):
                paths.append(path)
            if len(paths) > operations:
                die()

    sys.addaudithook(hook)


def train(pipe, folder, compiled, fate):
    warnings.filterwarnings("ignore", "Skipping .* half-written")
    seed_everything(os.getpid())
    step = make_step(precision="fp16")
    state = step.init(seed=5)
    state = state.replace(scaler=state.scaler | {"scale": 2.0**22})  # It starts with overflows.
    eval_step = fstep.make_eval_step(make_model(), loss_fn, weights="ema")
    validation = fstep.StepLoader(Augmented(), 4, stop=3)

    taken = []

    def meet_fate(state, metrics):
        taken.append(n := int(state.step))
        if n % 7 == 2:
            checkpoints.wait()  # Or these tiny steps would always be overlapped by a save.
        if n >= fate.get("step", STEPS + 1):
            del fate["step"]
            if "operations" in fate:
                die_in_a_save(folder, fate["operations"])
            else:
                threading.Timer(fate["seconds"], die).start()
        if n == STEPS and fate:
            signal.pause()

    with fstep.Checkpointer(folder, keep=2, best="eval/loss") as checkpoints:
        state = fstep.fit(
            fstep.compile(step, donate=True, fullgraph=True) if compiled else step,
            state,
            fstep.StepLoader(Augmented(44), 8, seed=2, drop_last=True, num_workers=1),
            steps=STEPS,
            checkpoints=checkpoints,
            save_every=7,
            loggers=[fstep.JsonLinesLogger(folder / "log.jsonl")],
            log_every=5,
            evaluate=lambda state: fstep.evaluate(eval_step, state, validation),
            evaluate_every=20,
            on_step=meet_fate,
        )
        pipe.send(taken[0])
        pipe.send((bits(state), int(state.applied), checkpoints.steps(), checkpoints.best_step()))


def finish(folder, compiled):
    with Child(train, folder, compiled, {}, fresh=IS_LONG) as child:
        first_step, result = child.read(), child.read()
        assert child.exit_code() == 0
    rows = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    # A step that was done twice is logged twice, and must be the same both times.
    log = {json.dumps({k: v for k, v in row.items() if "time" not in k}) for row in rows}
    return first_step, result, log


def leaves_half_a_checkpoint(folder, compiled, fate):
    old = set(folder.glob(".writing_*"))
    with Child(train, folder, compiled, fate, fresh=IS_LONG) as child:
        assert child.exit_code() == -signal.SIGKILL
    return bool(set(folder.glob(".writing_*")) - old)


def fates(moments):
    for n in range(KILLS):
        fate = {"step": 14 * n + moments.randint(1, 14)}
        if n % 2:
            yield fate | {"operations": 2 if n == 1 else moments.randrange(12)}
        else:
            yield fate | {"seconds": moments.uniform(0, 0.005)}


@posix_only
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_kills_cost_nothing_but_time(compiled, tmp_path):
    _, expected, expected_log = finish(tmp_path / "calm", compiled)
    assert 0 < STEPS - expected[1] < 20  # The scaler has refused some steps.

    folder = tmp_path.resolve() / "killed"
    torn = [leaves_half_a_checkpoint(folder, compiled, f) for f in fates(random.Random(compiled))]
    first_step, result, log = finish(folder, compiled)
    print(f"{KILLS} kills left {sum(torn)} saves half-written. Resumed last at step {first_step}.")
    assert any(torn)
    assert first_step > 14 * (KILLS - 2)
    assert result == expected
    assert log == expected_log
