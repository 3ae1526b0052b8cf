"""What a step tells the compiler while it is being traced. In eager code it has no effect."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor


class Tracer(Protocol):
    """The interface through which a step talks to the compiler that is tracing it."""

    def scope(self, *, is_update: bool) -> AbstractContextManager[None]:
        """Label the operations that run inside."""

    def map(self, function: Callable[..., Any], rows: Sequence[Sequence[Tensor]]) -> list[Any]:
        """`[function(*row) for row in rows]`, for a function that does not look at shapes."""

    def written_among(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Those of the tensors whose memory an operation has written into."""

    def loop(
        self, body: Callable[..., Any], state: Any, scanned: Sequence[Tensor], length: int
    ) -> tuple[Any, Any]:
        """The last state and the stacked outputs of `body(state, entries)`, which it calls once."""

    def watch(self, read: Callable[[], Any], overridden: Iterable[tuple[Any, Any]]) -> None:
        """See the function of this name."""


tracer: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


# In a check of a graph, a loop within it and its eager counterpart both stop after one iteration,
# and repeat its outputs. Over many, rounding would grow until nothing could be compared.
loops_cut_short = ContextVar("loops_cut_short", default=False)


def current_tracer() -> Tracer | None:
    return None if torch.compiler.is_dynamo_compiling() else tracer.get()


def watch(read: Callable[[], Any], overridden: Iterable[tuple[Any, Any]] = ()) -> None:
    """Use the graph that is being traced only while `read()` gives what it does now.

    Args:
        overridden: Dicts and keys that the step sets itself, so that their values do not matter.
    """
    if (active := current_tracer()) is not None:
        active.watch(read, overridden)


Gradients = dict[str, Tensor]

gradient_observer: ContextVar[Callable[[Gradients], Gradients] | None] = ContextVar(
    "gradient_observer", default=None
)


def observed(gradients: Gradients) -> Gradients:
    """Show a backward pass's gradients to a check of a graph, which may give others back."""
    observer = None if torch.compiler.is_dynamo_compiling() else gradient_observer.get()
    return gradients if observer is None else observer(gradients)


class Changes(dict[str, Tensor]):
    """The tensors that a traced function may have changed, with their `old` values. A compiled
    function returns a plain dict in its place, without those that its graph shows to be unchanged.
    """

    old: dict[str, Tensor]


def changes(new: Mapping[str, Tensor], old: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The entries of `new`, without those that are known to be the same as in `old`."""
    found = {name: tensor for name, tensor in new.items() if tensor is not old[name]}
    if current_tracer() is not None:
        found = Changes(found)
        found.old = {name: old[name] for name in found}
    return found


def update_scope() -> AbstractContextManager[None]:
    """A context for work that is done leaf by leaf, which a GPU does for all in one launch."""
    active = current_tracer()
    return nullcontext() if active is None else active.scope(is_update=True)


def model_scope() -> AbstractContextManager[None]:
    """A context for the model's forward and backward pass, within an `update_scope`."""
    active = current_tracer()
    return nullcontext() if active is None else active.scope(is_update=False)
