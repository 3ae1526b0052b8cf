"""Telling the user that a long silence is a compile."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

PATIENCE = 5.0  # Seconds.


@contextmanager
def announced(message: str) -> Iterator[None]:
    """Log the message if the work inside is still running after a few seconds."""
    timer = threading.Timer(PATIENCE, logging.getLogger("fstep").warning, ["%s", message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
