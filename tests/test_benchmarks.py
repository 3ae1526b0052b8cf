"""The benchmark's checks and its report. Nothing here looks at a time."""

import dataclasses
import json
import os
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch

from benchmarks import report
from benchmarks.comparison import CHECKED_STEPS, TOLERANCE, break_even, same_loss
from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import STREAMS, WORKLOADS
from tests.parallel.ranks import linux_only


def losses(loop, workload, *, drops=True, **changes):
    torch.manual_seed(0)
    work = dataclasses.replace(WORKLOADS[workload](), **changes)
    assert work.is_stream == (workload in STREAMS)
    work.model.train(drops)
    steps = work.period + CHECKED_STEPS
    return [float(loss) for loss in islice(CONTENDERS[loop].loop(work), steps)]


@pytest.mark.parametrize("workload", ["small", "deep"])
def test_the_loss_check_passes_equal_training_only(workload):
    def agrees(loop, **changes):
        return same_loss(losses(loop, workload, **changes), reference, TOLERANCE[None])

    reference = losses("fused", workload)
    assert agrees("fstep-eager")
    assert agrees("plain", microbatches=4)
    assert not agrees("plain", lr=0.0)
    assert not agrees("plain", lr=1.2e-3)
    assert not same_loss([*reference[:-1], float("nan")], reference, TOLERANCE[None])


@pytest.mark.parametrize("workload", ["bert", "small-sizes", "lstm", "gcn"])
def test_the_loss_check_passes_other_draws_and_no_other_training(workload):
    def agrees(loop, **changes):
        return same_loss(losses(loop, workload, **changes), reference, TOLERANCE[None])

    reference = losses("fused", workload)
    assert agrees("fstep-eager")
    assert not agrees("plain", **{"drops": False} if workload == "bert" else {"lr": 1.2e-3})


def test_the_steps_after_which_compiling_has_paid():
    eager = {"first_call_s": 1.0, "seconds": [0.5, 0.75, 0.5]}
    assert break_even(11.0, 4, [0.25, 0.5, 0.25], eager) == 4 + 40
    assert break_even(0.5, 4, [0.25, 0.5, 0.25], eager) == 4
    assert break_even(11.0, 4, [0.5, 1.0, 0.75], eager) is None


def test_a_run_joins_the_report_and_outlives_a_loop_that_fails(tmp_path):
    common = report.setting("cpu", None)
    report.write(tmp_path, common, {"wide": {"fused": {"failed": "took over 9 s"}}})
    (tmp_path / "torchopt.py").write_text("raise ImportError('not here')")
    command = [sys.executable, "-m", "benchmarks.speed", "small", "--rounds", "1", "--out", "."]
    paths = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[1])])
    threads = {"OMP_NUM_THREADS": str(common["threads"])}
    subprocess.run(
        [*command, "--loops", "torchopt", "fstep-eager"],
        cwd=tmp_path,
        env=os.environ | threads | {"PYTHONPATH": paths},
        check=True,
    )

    results = json.loads((tmp_path / "speed.json").read_text())["workloads"]
    assert list(results) == ["wide", "small"]
    ours, fused = results["small"]["fstep-eager"], results["small"]["fused"]
    assert ours["same_loss"]
    assert ours["speed_up"][1] == fused["seconds"][0] / ours["seconds"][0]
    assert "failed: ImportError: not here" in (tmp_path / "speed.md").read_text()
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match="another --out"):
        report.earlier(tmp_path, report.setting("cpu", "bf16"))


@linux_only
def test_the_peers_on_ranks_reach_the_same_losses():
    command = [sys.executable, "-m", "benchmarks.distributed", "small", "--rounds", "1"]
    output = subprocess.check_output(
        [*command, "--loops", "ddp", "fsdp2"], cwd=Path(__file__).parents[1], text=True
    )
    rows = [line.strip("| ").split(" | ") for line in output.splitlines()[2:]]
    assert [(row[1], row[6], row[-1]) for row in rows] == [
        ("ddp", "0.42", "same"),
        ("fsdp2", "0.21", "same"),
    ]
