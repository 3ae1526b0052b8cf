import logging
import os

# Test processes share the cores, and OpenMP's idle threads would spin on them.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def without_inductor(monkeypatch):
    """Run graphs as traced and rewritten. For what is decided before Inductor, which is slow."""
    from fstep.compiler import executable

    def interpret(module, *_):
        module.recompile()
        return lambda inputs: module.forward(*inputs)

    monkeypatch.setattr(executable, "lower", interpret)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    # With a handler there, such as pytest's, torch prints every graph that it compiles.
    logging.getLogger("torch.__trace").handlers.clear()
