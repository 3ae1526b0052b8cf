"""When a graph is checked, and what follows from a check."""

import logging
from collections.abc import Callable

from fstep.compiler.errors import NotCompiled
from fstep.compiler.verification.requests import current_request
from fstep.compiler.verification.result import NO_UPDATE, NOT_FINITE, Verification

_MOST_OVERFLOWS = 20  # fp16 starts with a loss scale that overflows, and halves it at each step.
_LONGEST_WAIT = 128  # Calls with no update: a warm-up starts at 0, and `accumulate` takes many.


class CheckSchedule:
    """The checks of one graph: until one has seen finite gradients and an update, and then on
    request."""

    def __init__(self, *, verify: bool) -> None:
        self._is_pending = verify
        self._overflows = self._waits = 0

    def is_due(self) -> bool:
        return self._is_pending or current_request.get() is not None

    def run(self, check: Callable[[bool], Verification]) -> None:
        """Run a check, and raise `NotCompiled` if the graph must not be used.

        Args:
            check: Is told whether only a call that changes the weights is of interest.
        """
        request = current_request.get()
        result = check(request is None and self._waits > 0)
        if request is not None and request.only_reports:
            request.results.append(result)
        elif result.differences:
            text = repr(result)
            raise NotCompiled(text[0].lower() + text[1:-1], is_mismatch=True)
        elif result is NO_UPDATE and self._waits < _LONGEST_WAIT:
            self._waits += 1
        elif result is NOT_FINITE and self._overflows < _MOST_OVERFLOWS:
            self._overflows += 1
        else:
            self._is_pending = False
            if not result:
                logging.getLogger("fstep").warning("%r", result)
