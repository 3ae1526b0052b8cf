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
from benchmarks.comparison import CHECKED_STEPS, TOLERANCE, same_loss
from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import WORKLOADS
from tests.parallel.ranks import linux_only


def losses(loop, workload, **changes):
    torch.manual_seed(0)
    work = dataclasses.replace(WORKLOADS[workload](), **changes)
    return [float(loss) for loss in islice(CONTENDERS[loop].loop(work), CHECKED_STEPS + 1)]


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
