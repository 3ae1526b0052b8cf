import pytest
import torch
from torch.utils import _pytree as pytree

from tests.gpu import mock

pytest.register_assert_rewrite("tests.gpu.common")


@pytest.fixture(autouse=True)
def _device(monkeypatch):
    if mock.IS_LOADED:
        monkeypatch.setattr(torch.testing, "assert_close", _assert_same_forms)
    else:  # So that float32 can be held to float32's tolerance.
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def _assert_same_forms(actual, expected, **tolerances):
    """The mock computes nothing, so only what is on the host can be compared by value."""

    def form(x):
        if not isinstance(x, torch.Tensor):
            return x
        return x.tolist() if x.is_cpu else (x.shape, x.dtype, x.device)

    assert pytree.tree_map(form, actual) == pytree.tree_map(form, expected)
