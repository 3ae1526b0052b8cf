import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "fstep"
BELOW_THE_LOOP = {
    "core",
    "distributed",
    "transforms",
    "step",
    "parallel",
    "compiler",
    "checkpoint",
    "api",
}
MAY_IMPORT = {
    "core": set(),
    "distributed": {"core"},
    "transforms": {"core"},
    "step": {"core", "distributed"},
    "parallel": {"core", "distributed", "step"},
    "compiler": {"core", "distributed", "step"},
    "checkpoint": {"core", "distributed"},
    "inspection": {"core", "distributed", "step"},
    "loop": BELOW_THE_LOOP | {"inspection"},
    "testing": BELOW_THE_LOOP,
    "demo": set(),
}


def dotted_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and ast.unparse(node).startswith("torch."):
            yield ast.unparse(node)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_down(layer):
    names = [name for path in (PACKAGE / layer).rglob("*.py") for name in dotted_names(path)]
    imported = {name.split(".")[1] for name in names if name.startswith("fstep.")}
    assert imported - {layer} <= MAY_IMPORT[layer]


def test_private_torch_apis_stay_in_their_places():
    users = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        for name in dotted_names(path)
        if name.startswith("torch.") and "._" in name.replace(".__", "")
    }
    assert {user for user in users if not user.startswith("compiler/")} == {"core/internals.py"}


def test_importing_fstep_loads_nothing_heavy():
    script = "import sys, fstep; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "fstep" in loaded
    assert not {"jax", "orbax", "wandb", "tensorboard", "pytest", "torch._dynamo"} & set(loaded)
