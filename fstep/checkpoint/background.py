"""Work on another thread that the process will not exit without."""

import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from fstep.checkpoint import exit_status
from fstep.core import patches

Result = TypeVar("Result")

_unclaimed: set["Job[Any]"] = set()
_exiting = threading.Event()


class Job(Generic[Result]):
    """A function that runs in the background. A failure is never lost: it is raised by
    `claim`, or else printed when the process exits, which then fails."""

    def __init__(self) -> None:
        self._outcome: Future[Result] = Future()

    def start(self, function: Callable[[], Result]) -> None:
        """Wherever Ctrl-C lands in here, the job either runs and can be claimed, or never runs."""
        if _exiting.is_set():  # Nothing would wait for a thread.
            with patches.thread_pools_reopened():
                function()
            return
        try:
            _unclaimed.add(self)
            threading.Thread(target=self._run, args=[function], name="fstep-save").start()
        except BaseException:
            if self._outcome.cancel():
                _unclaimed.discard(self)
            raise

    @property
    def is_unclaimed(self) -> bool:
        """False also in a forked child, where the parent's threads do not exist."""
        return self in _unclaimed

    def join(self) -> None:
        """Wait for the end, and leave the outcome to be claimed."""
        if self.is_unclaimed:
            self._outcome.exception()

    def claim(self) -> Result:
        """Wait for the end. If Ctrl-C cuts the wait short, the job stays unclaimed."""
        self._outcome.exception()
        _unclaimed.discard(self)
        return self._outcome.result()

    def _run(self, function: Callable[[], Result]) -> None:
        if not self._outcome.set_running_or_notify_cancel():
            return
        try:
            self._outcome.set_result(function())
        except BaseException as error:
            self._outcome.set_exception(error)


@contextmanager
def fatal_at_exit() -> Iterator[None]:
    """A context whose error fails the process even in an `atexit` handler, where none does."""
    try:
        yield
    except Exception:
        if _exiting.is_set():
            exit_status.fail()
        raise


def _finish_jobs() -> None:
    if _exiting.is_set():
        return
    _exiting.set()
    errors = [error for job in list(_unclaimed) if (error := job._outcome.exception())]
    for error in errors:
        traceback.print_exception(error, file=sys.stderr)
    if errors:
        exit_status.fail()
        if multiprocessing.parent_process() is not None:
            raise SystemExit(1)  # A forked worker runs no exit handlers, but does heed this.


patches.before_thread_pools_close(_finish_jobs)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unclaimed.clear)
