"""Ctrl-C and SIGTERM, put off until the loop has saved."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, Self


class _Abandoned(BaseException):
    """Unwinds the work inside `Interrupts.abandoning`."""


class Interrupts:
    """Inside, SIGTERM and Ctrl-C only set `received`, and take effect when the block is left.

        with fstep.Interrupts() as interrupts, checkpoints:
            for batch in loader:
                state, metrics = train_step(state, batch)
                if interrupts.received:
                    checkpoints.save(state)
                    break

    Ctrl-C then raises `KeyboardInterrupt` and SIGTERM `SystemExit(143)`, so that the code after
    the block never takes the run for finished. A second Ctrl-C ends the process at once, or in an
    interactive session raises at once. Outside the main thread, which gets no signals, it does
    nothing.
    """

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._previous: dict[int, Any] = {}
        self._may_abandon = False

    def __enter__(self) -> Self:
        self.received, self._process = None, os.getpid()
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._set(number, self._handle)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        previous, self._previous = self._previous, {}
        for number, handler in previous.items():
            signal.signal(number, handler)
        if self.received is None or error is not None:
            return
        if callable(handler := previous[self.received]):
            handler(self.received, None)  # Python's own raises KeyboardInterrupt.
        raise SystemExit(128 + self.received)

    @contextlib.contextmanager
    def abandoning(self) -> Iterator[None]:
        """For work that need not finish, such as an evaluation: a signal leaves this block."""
        try:
            try:
                self._may_abandon = True
                yield
            finally:
                self._may_abandon = False
        except _Abandoned:
            pass

    def _set(self, number: int, handler: Any) -> None:
        self._previous.setdefault(number, signal.signal(number, handler))

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:
            self._handle_in_child(number)
            return
        if number == signal.SIGINT and number in self._previous:
            is_interactive = hasattr(sys, "ps1")
            self._set(number, signal.default_int_handler if is_interactive else signal.SIG_DFL)
        if self.received is not None:
            return
        self.received = signal.Signals(number)
        if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            # A signal to the whole group kills DataLoader's workers, and its handler for that
            # would raise in the middle of the step or the save.
            self._set(signal.SIGCHLD, signal.SIG_DFL)
        note = " Press Ctrl-C again to quit at once." if number == signal.SIGINT else ""
        with contextlib.suppress(OSError):  # `print` may be what the signal has interrupted.
            os.write(2, f"\n{self.received.name}: stopping after this step.{note}\n".encode())
        if self._may_abandon:
            self._may_abandon = False
            raise _Abandoned

    def _handle_in_child(self, number: int) -> None:
        """A forked worker inherits the handler. It outlives Ctrl-C, but can be terminated."""
        if number == signal.SIGTERM:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
