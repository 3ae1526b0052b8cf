"""The Python blocks of each page run, top to bottom, as one script. Its commands must exist."""

import re
import shlex
import subprocess
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest

import fstep
from tests.parallel.ranks import linux_only, torchrun

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
ON_RANKS = ["distributed.md", "tensor-parallel.md"]


def blocks(language, page):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


@pytest.mark.usefixtures("no_key_and_no_network")
@pytest.mark.filterwarnings("ignore:::pytorch_lightning")  # Its advice on workers and devices.
@pytest.mark.parametrize(
    "page", sorted(p for p in PAGES if blocks("python", p) and p not in ON_RANKS)
)
def test_the_code_runs(page, tmp_path, monkeypatch, without_inductor):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "__main__"}
    exec("\n".join(blocks("python", page)), scope)
    assert scope["state"].applied > 0


@linux_only
@pytest.mark.parametrize("page", ON_RANKS)
def test_the_code_for_many_processes_runs_under_torchrun(page, tmp_path):
    (tmp_path / "train.py").write_text("\n".join(blocks("python", page)))
    torchrun("-m", "tests.parallel.quickly", "train.py", cwd=tmp_path)
    assert fstep.Checkpointer(tmp_path / "runs/a").metrics()["eval/loss"] < 0.3


def test_no_block_escapes_these_tests():
    for text in PAGES.values():
        assert set(re.findall(r"^ *```(.*)\n", text, re.M)[::2]) <= {"python", "sh", "text"}


def test_the_commands_name_what_exists():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    lines = [line for page in PAGES for block in blocks("sh", page) for line in block.splitlines()]
    assert lines
    for words in (shlex.split(line, comments=True) for line in lines):
        if words[0] == "make":
            subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
        elif words[0] == "pip":
            assert set(re.findall(r"\w+", words[-1])) <= set(extras)
        else:
            (script,) = [word for word in words if word.endswith(".py")]
            assert script == "train.py" or (ROOT / script).exists()
    for module in re.findall(r"python -m ([\w.]+)", "".join(PAGES.values())):
        assert find_spec(module)


def test_the_reference_has_every_public_name():
    reference = "".join(path.read_text() for path in ROOT.glob("docs/api/*.md"))
    assert set(re.findall(r"::: fstep\.(\w+)", reference)) - {"step", "compiler"} == set(
        fstep.__all__
    )
