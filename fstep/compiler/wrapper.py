"""What `fstep.compile` returns, apart from the graphs. Alone, it serves where there can be none."""

import warnings
from collections.abc import Callable
from typing import Any

from fstep.compiler.errors import CompileError
from fstep.compiler.options import Options
from fstep.core import nest
from fstep.core.messages import FallbackWarning
from fstep.core.state import TrainState, require_state, store_of


class Wrapper:
    """Called like the function that it was made from, whose attributes it has too."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self.__wrapped__ = function
        self.donate = options.donate
        self._options = options
        self._has_warned = False

    @property
    def compilations(self) -> int:
        """How many graphs have been compiled, or loaded from the disk cache."""
        return 0

    def replace(self, **changes: Any) -> "Wrapper":
        """`step.replace(...)`, compiled in the same way."""
        return type(self)(self.__wrapped__.replace(**changes), self._options)  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return f"compile({self.__wrapped__!r}, donate={self.donate})"

    def __call__(self, state: TrainState, batch: Any, **options: Any) -> Any:
        require_state(state)
        return self._spending(state, self.__wrapped__(state, batch, **options))

    def _report(self, problem: str, consequence: str) -> None:
        if self._options.fullgraph:
            raise CompileError(problem)
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{problem} {consequence}", FallbackWarning, stacklevel=1)

    def _spending(self, state: TrainState, result: Any) -> Any:
        """A donated state is gone on every route, so that no program comes to rely on one."""
        states = [leaf for _, leaf in nest.named_leaves(result) if isinstance(leaf, TrainState)]
        if self.donate and states and not any(new is state for new in states):
            store_of(state).give_up()
        return result
