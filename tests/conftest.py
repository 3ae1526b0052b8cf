import gc
import logging
import os
import select
import socket

# Test processes share the cores, and OpenMP's idle threads would spin on them.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

from tests import heap

# isort: split
import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.gpu import mock
from tests.support import interpreted

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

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


def pytest_runtest_logstart():
    heap.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # pytest then looks in the garbage for what was left open.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("mock_gpu") and not mock.IS_LOADED:
        pytest.skip("needs the mock: make test-mock-gpu")


@pytest.fixture
def without_inductor():
    """Run graphs as traced and rewritten. For what is decided before Inductor, which is slow."""
    with interpreted():
        yield


@pytest.fixture
def no_key_and_no_network(tmp_path, monkeypatch):
    """wandb finds no key, and its server is a socket of ours that nothing may connect to."""
    import wandb

    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        wandb.teardown()
        yield
        wandb.teardown()
        assert select.select([server], [], [], 0)[0] == []


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    # With a handler there, such as pytest's, torch prints every graph that it compiles.
    logging.getLogger("torch.__trace").handlers.clear()
