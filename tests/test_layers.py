import ast
import re
import subprocess
import sys
from collections import defaultdict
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


def private_names(tree):
    """The underscored names that a module defines, and those that it takes from elsewhere."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            is_its_own = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
            (defined if is_its_own else used).add(node.attr)
        elif isinstance(node, ast.Subscript) and ast.unparse(node.value) == "vars(self)":
            defined.add(ast.literal_eval(node.slice))
        elif isinstance(node, ast.ImportFrom):
            used.update(alias.name for alias in node.names)
    return [{name for name in names if re.match("_[^_]", name)} for names in (defined, used)]


def test_no_module_uses_another_folders_underscored_name():
    defined, used = defaultdict(set), defaultdict(set)
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "core/internals.py"}:  # Its are torch's.
        own, taken = private_names(ast.parse(path.read_text()))
        defined[path.parent] |= own
        used[path.parent] |= taken
    in_fstep = set().union(*defined.values())
    foreign = {folder.name: (used[folder] - defined[folder]) & in_fstep for folder in used}
    assert {folder: names for folder, names in foreign.items() if names} == {}


def test_a_step_has_no_branch_on_a_mesh():
    for path in (PACKAGE / "step").rglob("*.py"):
        attributes = [
            n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Attribute)
        ]
        assert "mesh" not in {node.attr for node in attributes}, path


def test_the_product_imports_no_mock():
    names = {name for path in PACKAGE.rglob("*.py") for name in dotted_names(path)}
    assert not [name for name in names if name.startswith("unittest")]
