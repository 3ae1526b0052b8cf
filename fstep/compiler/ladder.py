"""Trying the ways to run a function, from the fastest down."""

from collections.abc import Callable, Sequence
from typing import Any

from fstep.compiler.errors import CheckFailed, CompileError, NotCompiled
from fstep.compiler.runtime.jit import Jitted
from fstep.core.state import TrainState

# Called like the function. It is also told why the rung above has failed, and may raise
# `NotCompiled` itself.
Rung = Callable[[NotCompiled, TrainState, Any, dict[str, Any]], Any]


class Ladder:
    """A function that runs as one graph if it can, and otherwise on the first lower rung that can.

    Args:
        eager: The function as it is. It gives the error if a call is at fault.
        note: Is told why a kind of batch is not one graph.
        warn: Is told too, once a lower rung has run the call.
        fullgraph: Raise `CompileError` and take no lower rung.
    """

    def __init__(
        self,
        graph: Jitted,
        lower_rungs: Sequence[Rung],
        *,
        eager: Callable[..., Any],
        note: Callable[..., None],
        warn: Callable[[str], None],
        fullgraph: bool,
    ) -> None:
        self._graph, self._lower_rungs, self._eager = graph, lower_rungs, eager
        self._note, self._warn, self._fullgraph = note, warn, fullgraph

    def __call__(self, state: TrainState, batch: Any, **options: Any) -> Any:
        try:
            return self._graph(state, batch, **options)
        except (NotCompiled, CheckFailed) as error:
            reason = error.with_traceback(None)
        try:
            if isinstance(reason, CheckFailed):
                return self._eager(state, batch, **options)
            if self._fullgraph:
                self._eager(state, batch, **options)
            else:
                result = self._descend(reason, state, batch, options)
        except BaseException as error:
            if isinstance(reason, CheckFailed):
                error.add_note(str(reason))
            else:  # A mistake in the call makes a trace fail too. Later calls may be sound.
                self._graph.forget_failure()
            raise
        problem = f"fstep.compile cannot make one graph of this call: {reason}."
        if self._fullgraph:
            raise CompileError(problem)
        self._warn(problem)
        return result

    def _descend(self, reason: NotCompiled, state: TrainState, batch: Any, options: Any) -> Any:
        *rungs, last = self._lower_rungs
        text = reason.reason
        for rung in rungs:
            try:
                result = rung(reason, state, batch, options)
                break
            except NotCompiled as error:
                text = f"{text}, and {error}"
        else:
            result = last(reason, state, batch, options)
        if reason.is_new:
            self._note(batch, reason=text)
        return result
