"""Trying the ways to run a function, from the fastest down."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fstep.compiler.errors import CheckFailed, CompileError, NotCompiled
from fstep.compiler.runtime.jit import Jitted
from fstep.core import TrainState


@dataclass
class Rung:
    """A way to run a function that cannot be one graph. `run` may raise `NotCompiled` too."""

    name: str
    run: Callable[..., Any]

    def objection(self, failure: NotCompiled, state: TrainState) -> str | None:
        """The reason not to try this rung for a call whose graph has failed, if there is one."""
        return None

    def forget_failure(self) -> None:
        """The last failure was the caller's mistake, and says nothing about later calls."""


@dataclass
class Ladder:
    """A function that runs as one graph if it can, and otherwise on the first rung that can.

    Attributes:
        note: Is told which rung a new kind of batch takes, and why.
        warn: Is told why too, once a rung has run the call.
        warn_of_mismatch: Is told of a graph that has failed its check, before another rung runs.
        fullgraph: Raise `CompileError` and take no rung.
        checks_eagerly: Before any rung, see whether eager code raises what the trace did.
    """

    graph: Jitted
    note: Callable[..., None]
    warn: Callable[[str], None] | None
    warn_of_mismatch: Callable[[NotCompiled], None]
    fullgraph: bool
    checks_eagerly: bool = False
    rungs: Sequence[Rung] = ()

    def __call__(self, state: TrainState, batch: Any, **options: Any) -> Any:
        try:
            return self.graph(state, batch, **options)
        except (NotCompiled, CheckFailed) as error:
            failure = error.with_traceback(None)
        if isinstance(failure, NotCompiled) and failure.is_mismatch:
            if self.fullgraph:
                raise CompileError(f"fstep.compile has found a wrong graph: {failure}.")
            self.warn_of_mismatch(failure)
        try:
            if isinstance(failure, CheckFailed):  # Eager code has the right error for it.
                return self.graph.function(state, batch, **options)
            if self.fullgraph or (self.checks_eagerly and failure.may_be_mistake):
                self.graph.function(state, batch, **options)
            result = None if self.fullgraph else self._descend(failure, state, batch, options)
        except BaseException as error:
            if isinstance(failure, CheckFailed):
                error.add_note(str(failure))
            else:  # A mistake in the call makes a trace fail too. Later calls may be sound.
                self.graph.forget_failure()
            raise
        problem = (
            f"fstep.compile cannot make one graph of this call: {failure}. {failure.fix}".strip()
        )
        if self.fullgraph:
            raise CompileError(problem)
        if self.warn is not None:
            self.warn(problem)
        return result

    def _descend(self, failure: NotCompiled, state: TrainState, batch: Any, options: Any) -> Any:
        reasons, failed = [str(failure)], list[Rung]()
        for rung in self.rungs:
            if objection := rung.objection(failure, state):
                reasons.append(objection)
                continue
            try:
                result = rung.run(state, batch, **options)
                break
            except NotCompiled as error:
                if error.is_mismatch:
                    self.warn_of_mismatch(error)
                reasons.append(str(error))
                failed.append(rung)
            except BaseException:
                for earlier in failed:
                    earlier.forget_failure()
                raise
        if failure.is_new or failed:
            self.note(batch, rung=rung.name, reason=", and ".join(reasons))
        return result
