"""When a graph is checked, and what follows from a check."""

import logging
from collections.abc import Callable

from fstep.compiler.errors import NotCompiled
from fstep.compiler.verification.requests import current_request
from fstep.compiler.verification.result import NOT_FINITE, Verification

_MOST_TRIES = 20  # fp16 starts with a loss scale that overflows, and halves it at each step.


class Schedule:
    """The checks of one graph: at its first call with finite gradients, and then on request."""

    def __init__(self, *, verify: bool) -> None:
        self._tries_left = _MOST_TRIES if verify else 0

    def is_due(self) -> bool:
        return self._tries_left > 0 or current_request.get() is not None

    def run(self, check: Callable[[], Verification]) -> None:
        """Run a check, and raise `NotCompiled` if the graph must not be used."""
        result, request = check(), current_request.get()
        if request is not None and request.only_reports:
            request.results.append(result)
            self._tries_left *= not result
        elif result.differences:
            text = repr(result)
            raise NotCompiled(text[0].lower() + text[1:-1], is_mismatch=True)
        elif result is NOT_FINITE:
            self._tries_left -= 1
        else:
            self._tries_left = 0
            if not result:
                logging.getLogger("fstep").warning("%r", result)
