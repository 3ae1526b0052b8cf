"""Context managers for what a thread or the process shares."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

_lock = threading.RLock()


@contextmanager
def set_variable(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """A context in which the variable has this value."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def exclusive() -> Iterator[None]:
    """A context that one thread at a time is in, to borrow a module, torch's generators or its
    settings, all of which threads share."""
    if threading.current_thread() is not threading.main_thread():
        torch.rand(0, device="cpu")  # A prefetching thread waits at a draw. It must not in here.
    with _lock:
        yield
