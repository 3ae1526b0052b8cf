import contextlib
import json
import math
import subprocess
import sys
import time

import numpy as np
import PIL.Image
import psutil
import pytest
import torch
import wandb

import fstep
from tests.loop.loggers.wandb_files import records, rows, run_files

QUIET = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}

pytestmark = pytest.mark.usefixtures("no_key_and_no_network")


def offline(**options):
    return fstep.WandbLogger(project="tests", mode="offline", **options)


def test_every_kind_of_value_is_read_back(tmp_path):
    pixels = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
    with offline(config={"lr": 0.1}) as logger:
        logger.log({"loss": torch.tensor(0.5), "eval": {"x": math.inf}, "note": "<b>"}, step=3)
        logger.log({"w": fstep.Histogram([0, 1, 4], bins=2), "i": fstep.Image(pixels)}, step=3)
    [file] = run_files(tmp_path)
    numbers, media = rows(file)
    assert numbers == {"step": 3, "loss": 0.5, "eval/x": math.inf, "note": "<b>"}
    assert (media["step"], media["w.values"], media["w.bins"]) == (3, [2, 1], [0, 2, 4])
    with PIL.Image.open(file.parent / "files" / media["i.path"]) as image:
        np.testing.assert_array_equal(image, pixels)
    [run] = records(file, "run")
    assert (run.project, run.config.update[-1].value_json) == ("tests", "0.1")
    assert records(file, "exit")[0].exit_code == 0


def test_a_step_that_goes_back_loses_no_row(tmp_path):
    with offline() as logger:
        for step in (100, 150, 100, 100, 50):
            logger.log({"loss": 1.0}, step=step)
    [file] = run_files(tmp_path)
    assert [row["step"] for row in rows(file)] == [100, 150, 100, 100, 50]
    assert ("*", "step") in [(m.glob_name, m.step_metric) for m in records(file, "metric")]


JOB = """
import json, sys, fstep
logger = fstep.WandbLogger(project="tests", mode="offline")
saved = logger.state_dict()
for step in (1, 2, 3):
    logger.log({"loss": 1 / step}, step=step)
print(json.dumps(saved), flush=True)
sys.stdin.read()
"""


def test_a_killed_job_loses_no_row_and_goes_on_as_the_same_run(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", JOB], **pipes) as job:
        saved = json.loads(job.stdout.readline())
        [file] = tmp_path.glob("wandb/offline-run-*/*.wandb")
        deadline = time.monotonic() + 12  # Left to itself, wandb holds rows back for 15 seconds.
        while len(rows(file)) < 3 and time.monotonic() < deadline:
            time.sleep(0.05)
        # As a scheduler does it: wandb's service dies too, and has no time to write.
        for process in [*psutil.Process(job.pid).children(recursive=True), job]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    with offline() as logger:
        logger.load_state_dict(saved)
        for step in (2, 3, 4):
            logger.log({"loss": 1 / step}, step=step)
    files = run_files(tmp_path)
    assert [[row["step"] for row in rows(file)] for file in files] == [[1, 2, 3], [2, 3, 4]]
    runs = [records(file, "run")[0] for file in files]
    assert [(run.run_id, run.resume) for run in runs] == [(saved["id"], True)] * 2


def test_rows_that_wait_for_a_burst_are_sent_before_a_checkpoint(monkeypatch):
    monkeypatch.setattr("fstep.loop.loggers.call_batcher.SECONDS", 30)
    with offline() as logger:
        sent = []
        monkeypatch.setattr(logger.run, "log", lambda row: sent.append(row["step"]))
        for step in (1, 2, 3):
            logger.log({"loss": 1.0}, step=step)
        assert sent == [1]
        logger.state_dict()
        assert sent == [1, 2, 3]


def test_a_job_that_exits_without_closing_loses_no_row(tmp_path):
    subprocess.run([sys.executable, "-c", JOB], input=b"", check=True, capture_output=True)
    assert [row["step"] for row in rows(*run_files(tmp_path))] == [1, 2, 3]


def test_closing_has_a_time_limit_unless_you_choose_another(monkeypatch):
    def limit(**options):
        with offline(**options) as logger:
            return logger.run.settings.finish_timeout, logger.run.settings.finish_timeout_raises

    assert limit() == (60, True)
    assert limit(settings={"finish_timeout": 0}) == (0, True)
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "90")
    wandb.teardown()
    assert limit() == (90, True)


def test_an_upload_that_times_out_warns_and_says_how_to_send_the_rest(tmp_path, monkeypatch):
    def finish(exit_code):
        real(exit_code)
        raise TimeoutError("Timed out finishing run.")

    logger = offline()
    logger.log({"loss": 1.0}, step=1)
    real = logger.run.finish
    monkeypatch.setattr(logger.run, "finish", finish)
    with pytest.warns(RuntimeWarning, match="more than 60 seconds") as caught:
        logger.close()
    [file] = run_files(tmp_path)
    assert f"`wandb sync {file.parent}`" in str(caught[0].message)


def test_a_run_that_breaks_midway_warns(tmp_path):
    with offline() as logger:
        logger.run.finish()
        with pytest.warns(RuntimeWarning, match="WandbLogger could not write"):
            logger.log({"loss": 1.0}, step=1)


def test_an_id_of_your_own_wins_over_the_saved_one(tmp_path):
    with offline(id="branch", resume="never") as logger:
        logger.load_state_dict({"id": "trunk"})
        logger.log({"loss": 1.0}, step=1)
        assert logger.state_dict() == {"id": "branch"}
    [run] = records(*run_files(tmp_path), "run")
    assert (run.run_id, run.resume) == ("branch", False)


def test_with_no_key_it_says_so_and_logs_offline(tmp_path, monkeypatch):
    monkeypatch.setattr("wandb.errors.term.can_use_terminput", lambda: True)
    monkeypatch.setattr("wandb.errors.term.terminput", lambda *_, **__: pytest.fail("a prompt"))
    with fstep.WandbLogger(project="tests") as logger:
        with pytest.warns(RuntimeWarning, match="no API key.*offline.*wandb sync") as caught:
            logger.log({"loss": 1.0}, step=1)
        logger.log({"loss": 2.0}, step=2)
    assert caught[0].filename == __file__
    assert [row["loss"] for row in rows(*run_files(tmp_path))] == [1.0, 2.0]


def test_with_a_key_it_goes_online_and_a_server_that_is_down_costs_no_row(tmp_path, monkeypatch):
    def init(*, mode=None, real=wandb.init, **options):
        if mode != "offline":
            raise wandb.errors.CommError("timed out")
        return real(mode=mode, **options)

    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setenv("WANDB_SILENT", "true")  # Or it would ask the server whom to greet.
    monkeypatch.setattr(wandb, "init", init)
    logger = fstep.WandbLogger(project="tests")
    with logger, pytest.warns(RuntimeWarning, match=r"could not start online \(timed out\)"):
        logger.log({"loss": 1.0}, step=1)
    assert rows(*run_files(tmp_path)) == [{"step": 1, "loss": 1.0}]


def test_a_client_that_cannot_start_warns_and_is_not_tried_again(monkeypatch):
    def init(**options):
        tries.append(options)
        raise OSError("no service")

    tries = []
    monkeypatch.setattr(wandb, "init", init)
    with offline() as logger:
        with pytest.warns(RuntimeWarning, match="WandbLogger could not write.*no service"):
            logger.log({"loss": 1.0}, step=1)
        logger.log({"loss": 2.0}, step=2)
        assert logger.state_dict() == {}
    assert len(tries) == 1


@pytest.mark.parametrize("kind", [dict, wandb.Settings])
def test_offline_switches_off_what_would_use_the_network(monkeypatch, kind):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.delenv("WANDB_ERROR_REPORTING")
    seen = {}

    def init(**options):
        seen.update(options["settings"], reporting=wandb.env.error_reporting_enabled())
        raise OSError("only looking")

    # Nothing real starts, so that a broken guard fails here and does not reach the network.
    monkeypatch.setattr(wandb, "setup", lambda: wandb.sdk.wandb_setup.singleton())
    monkeypatch.setattr(wandb, "init", init)
    with pytest.raises(OSError, match="only looking"):
        _ = fstep.WandbLogger(settings=kind(silent=True)).run
    assert seen.items() >= {**QUIET, "silent": True, "reporting": False}.items()


def test_two_loggers_are_two_runs_and_a_crash_is_recorded(tmp_path):
    def train():
        with fstep.Loggers(offline(), offline()) as loggers:
            loggers.log({"loss": 1.0}, step=1)
            raise MemoryError

    with pytest.raises(MemoryError):
        train()
    files = run_files(tmp_path)
    assert len({file.name for file in files}) == 2
    assert [(len(rows(f)), records(f, "exit")[0].exit_code) for f in files] == [(1, 1)] * 2


def test_a_run_of_your_own_is_used_and_left_open(tmp_path):
    with wandb.init(project="tests", mode="offline", settings=QUIET) as run:
        with fstep.WandbLogger() as logger:
            logger.log({"loss": 1.0}, step=1)
        run.log({"after": 2.0})
    assert [row.keys() - {"step"} for row in rows(*run_files(tmp_path))] == [{"loss"}, {"after"}]


def test_disabled_writes_nothing(tmp_path):
    with fstep.WandbLogger(mode="disabled") as logger:
        logger.log({"loss": 1.0, "w": fstep.Histogram([1])}, step=1)
    assert not list(tmp_path.rglob("*.wandb"))


def test_a_mistyped_option_is_refused_before_the_run():
    with pytest.raises(TypeError, match=r"options of wandb\.init.*'projcet'"):
        fstep.WandbLogger(projcet="tests")
    with pytest.raises(ValueError, match="mode"):
        fstep.WandbLogger(mode="ofline")
