"""The Python blocks of each page run, top to bottom, as one script."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TOPICS = (
    *("step", "transforms", "optimizers", "schedules", "gradients", "sweeps", "several-models"),
    *("evaluation", "debugging"),
)
PAGES = ["README.md", *(f"docs/{topic}.md" for topic in TOPICS)]


@pytest.mark.parametrize("page", PAGES)
def test_the_code_runs(page, tmp_path, monkeypatch, without_inductor):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "__main__"}
    exec("\n".join(blocks), scope)
    assert scope["state"].applied > 0
