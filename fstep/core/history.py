"""When a step keeps autograd history: only while something may differentiate through it.

That is under a `torch.func` transform, and inside the loss of another training step. Anywhere
else a loop would chain each state to all those before it.
"""

import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from fstep.core.internals import in_func_transform


class _Thread(threading.local):  # Dynamo can read this, and not a context variable.
    def __init__(self) -> None:
        self.in_loss = False


_thread = _Thread()


def keeps_history() -> bool:
    return in_func_transform() or in_differentiated_loss()


def in_differentiated_loss() -> bool:
    """Whether a training step's loss is running, and has not turned autograd off."""
    return _thread.in_loss and torch.is_grad_enabled()


def warn_if_cut(field: str, values: Any) -> None:
    """Warn if someone has asked autograd to follow a state's `params` or `hypers`, in vain.

    A module's parameters, and what is computed from them, require a gradient unasked.
    """
    is_cut = torch.is_grad_enabled() and not keeps_history()
    if not (is_cut and field in ("params", "hypers") and isinstance(values, Mapping)):
        return
    for name, value in values.items():
        leaves = value.values() if isinstance(value, Mapping) else [value]
        is_tracked = any(getattr(leaf, "requires_grad", False) for leaf in leaves)
        if is_tracked and (field == "hypers" or (type(value) is torch.Tensor and value.is_leaf)):
            warnings.warn(
                f"state.{field}[{name!r}] requires a gradient, but `.backward()` does not go "
                "through a step. Use torch.func.grad, or call the step inside another step's "
                "loss. If you want no gradient, `.detach()` it.",
                stacklevel=1,
            )
            return


@contextmanager
def differentiated_loss(is_running: bool) -> Iterator[None]:
    """A context in which a training step's loss is running, or counts as not running."""
    before, _thread.in_loss = _thread.in_loss, is_running
    try:
        yield
    finally:
        _thread.in_loss = before
