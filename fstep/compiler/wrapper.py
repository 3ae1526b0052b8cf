"""The object that `fstep.compile` returns, apart from its graphs."""

import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from fstep.compiler.options import Options
from fstep.compiler.report import Report
from fstep.compiler.verification.requests import Request, current_request
from fstep.core import nest
from fstep.core.contexts import set_variable
from fstep.core.history import keeps_history
from fstep.core.messages import FallbackWarning
from fstep.core.state import TrainState, require_state, store_of
from fstep.core.tracing import gradient_observer
from fstep.step.scan import Scan


class Wrapper:
    """A compiled function. It has the attributes of the one that it was made from, such as `init`.

    This base class runs eagerly, and serves where the installation cannot compile.
    """

    def __init__(self, function: Callable[..., Any], options: Options, obstacle: str = "") -> None:
        self.__wrapped__ = function
        self.donate = options.donate
        self._options, self._obstacle = options, obstacle
        self._report = Report()
        self._has_warned = self._has_differed = False
        self._calls, self._every = 0, options.verify_every
        self._call: Callable[..., Any] = self._run_eagerly

    def __call__(self, state: TrainState, batch: Any, **options: Any) -> Any:
        """Call the function. The first call with a new kind of batch compiles.

        Args:
            state: The state. With `donate=True`, it cannot be used afterwards.
            batch: The batch.
            **options: The function's other arguments, such as an evaluation step's `seed`.

        Returns:
            What the function returns.

        Raises:
            CompileError: With `fullgraph=True`, the call cannot be compiled as a whole.
            DonatedError: The state has been donated before.
        """
        require_state(state)
        if torch.compiler.is_dynamo_compiling() or keeps_history() or gradient_observer.get():
            return self.__wrapped__(state, batch, **options)  # Part of a larger function.
        self._calls += 1
        if self._every and self._calls % self._every == 0 and current_request.get() is None:
            with set_variable(current_request, Request(only_reports=False)):
                result = self._call(state, batch, **options)
        else:
            result = self._call(state, batch, **options)
        if self.donate and not store_of(state).donated:
            # The state is gone on every rung, so that no program comes to rely on a slow one.
            states = [x for _, x in nest.named_leaves(result) if isinstance(x, TrainState)]
            if states and not any(new is state for new in states):
                store_of(state).give_up()
        return result

    @property
    def compilations(self) -> int:
        """The number of graphs that have been compiled, or loaded from the disk cache."""
        return 0

    def report(self) -> Report:
        """Say how each kind of batch seen so far runs: `print(compiled.report())`.

        Returns:
            A table with the rung, the back end, the compile time and the planned peak of memory of
            each, and the line of your code that keeps it off a higher rung.
        """
        return self._report

    def replace(self, **changes: Any) -> "Wrapper":
        """Make a step with other options, compiled in the same way.

        Args:
            **changes: As for the step's own `replace`.

        Returns:
            The new compiled step, which has no graphs yet.
        """
        changed = self.__wrapped__.replace(**changes)  # type: ignore[attr-defined]
        return type(self)(changed, self._options, self._obstacle)

    def scanned(self, length: int | None) -> "Wrapper":
        """Do the work of `fstep.scan` for a compiled function.

        Args:
            length: As there.

        Returns:
            The scan, compiled in the same way.
        """
        scan = Scan(self.__wrapped__, length)
        if self._obstacle:
            return Wrapper(scan, self._options, self._obstacle)
        return import_module("fstep.compiler.scanned").CompiledScan(scan, self._options, self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return f"compile({self.__wrapped__!r}, donate={self.donate})"

    def _run_eagerly(self, state: TrainState, batch: Any, **options: Any) -> Any:
        self._report.note("step", batch, rung="eager", reason=self._obstacle.removesuffix("."))
        return self.__wrapped__(state, batch, **options)

    def _warn_once(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{problem} {_SLOWER}", FallbackWarning, stacklevel=1)

    def _warn_of_mismatch(self, failure: Exception) -> None:
        if not self._has_differed:
            self._has_warned = self._has_differed = True
            warnings.warn(_MISMATCH.format(failure), FallbackWarning, stacklevel=1)


_MISMATCH = (
    "fstep.compile has found a wrong graph: {}. That graph has not been used for this call, and a "
    "slower way that agrees with eager code takes its place. `.report()` says which."
)
_SLOWER = "Meanwhile, that part runs more slowly, with the same results. `.report()` says how."
