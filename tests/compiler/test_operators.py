"""A seeded part of `make test-operators`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.compiler.operators.cases import Case, differences
from tests.compiler.operators.chains import chains


def test_some_of_torchs_own_samples_agree_with_autograd(tmp_path):
    results = tmp_path / "results.jsonl"
    command = [sys.executable, "-m", "tests.compiler.operators", results]
    options = ["--entries=8", "--samples=1", "--chains=0"]
    subprocess.run([*command, *options], cwd=Path(__file__).parents[2], check=True)
    outcomes = [json.loads(line)[1] for line in results.read_text().splitlines()]
    assert outcomes.count("right") >= 12


def test_random_chains_agree_with_autograd():
    cases = chains(12)
    assert len(cases) == 12
    messages = zip(cases, differences(cases)[0], strict=True)
    assert {case.name: message for case, message in messages if message} == {}


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("fault", ["output", "gradient", "buffer"])
def test_the_comparison_finds_a_small_fault(fault):
    def function(w, buffer):
        error = 1e-3 * torch._subclasses.fake_tensor.is_fake(w)
        buffer.add_(error * (fault == "buffer"))
        return w + error * {"output": 1, "gradient": w - w.detach(), "buffer": 0}[fault]

    tensors = [torch.ones(3, requires_grad=True), torch.ones(3)]
    messages, _ = differences([Case("sound", torch.mul, tensors), Case("not", function, tensors)])
    assert messages[0] is None
    assert messages[1].startswith(fault)
