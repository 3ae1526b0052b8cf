"""Making many small calls together, where each alone would pay to wake another thread."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable

SECONDS = 0.25


class CallBatcher:
    """A queue that runs jobs in order: at once if they are rare, and every `SECONDS` if not."""

    def __init__(self) -> None:
        self._jobs: deque[Callable[[], object]] = deque()
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None
        self._due = -math.inf

    def add(self, job: Callable[[], object]) -> None:
        with self._lock:
            self._jobs.append(job)
            if time.monotonic() >= self._due:
                self.flush()
                self._due = time.monotonic() + SECONDS
            elif self._timer is None:
                # For when no further job comes. Python waits for it before it exits.
                self._timer = threading.Timer(2 * SECONDS, self.flush)
                self._timer.daemon = False
                self._timer.start()

    def flush(self) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            while self._jobs:
                self._jobs.popleft()()
