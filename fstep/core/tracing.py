"""What a step tells the compiler while it is being traced. In eager code it has no effect."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor


class Tracer(Protocol):
    def scope(self, *, is_update: bool) -> AbstractContextManager[None]:
        """Label the operations that run inside."""

    def map(self, function: Callable[..., Any], rows: Sequence[Sequence[Tensor]]) -> list[Any]:
        """`[function(*row) for row in rows]`, for a function that does not look at shapes."""


tracer: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


def current_tracer() -> Tracer | None:
    return None if torch.compiler.is_dynamo_compiling() else tracer.get()


def update_scope() -> AbstractContextManager[None]:
    """Around work that is done leaf by leaf, which a GPU does for all leaves in one launch."""
    own = current_tracer()
    return nullcontext() if own is None else own.scope(is_update=True)


def model_scope() -> AbstractContextManager[None]:
    """Around the model's forward and backward pass, within an `update_scope`."""
    own = current_tracer()
    return nullcontext() if own is None else own.scope(is_update=False)
