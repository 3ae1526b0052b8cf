"""Ctrl-C and SIGTERM, put off until the loop has saved."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, Self

import torch

from fstep.distributed.collectives import CollectiveCounter
from fstep.distributed.world import world
from fstep.loop.vote import Vote


class Cancelled(BaseException):
    """The exception that unwinds the work inside `Interrupts.abandoning`."""


class Interrupts:
    """A context manager that puts SIGTERM and Ctrl-C off until its block is left. Inside, they only
    set `received`.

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

    Among several ranks, all enter the block and read `received` after each step. It turns true
    at the same step on all, at most one step after a signal to any of them.
    """

    def __init__(self) -> None:
        self._local: signal.Signals | None = None
        self._agreed: signal.Signals | None = None
        self._previous: dict[int, Any] = {}
        self._may_abandon = False
        self._vote: Vote | None = None

    @property
    def received(self) -> signal.Signals | None:
        """The signal, if one has come."""
        if self._vote is None:
            return self._agreed or self._local
        # One vote a step, so that a loop which asks twice does not get two answers.
        if CollectiveCounter.calls != self._voted_at or CollectiveCounter.calls == self._entered_at:
            self._ask(self._vote)
        return self._agreed

    @received.setter
    def received(self, number: signal.Signals | None) -> None:
        self._local, self._agreed = number, None

    def __enter__(self) -> Self:
        self.received, self._process = None, os.getpid()
        self._vote = Vote() if world().size > 1 else None
        self._entered_at = self._voted_at = CollectiveCounter.calls
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._set(number, self._handle)
        _entered.append(self)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        vote, self._vote = self._vote, None
        try:
            # After an error, the others may be anywhere. A script may also have left the group.
            if vote is not None and error is None and torch.distributed.is_initialized():
                self._ask(vote, wait=True)
                vote.close()
        finally:
            _entered.remove(self)
            previous, self._previous = self._previous, {}
            for number, handler in previous.items():
                signal.signal(number, handler)
        if self.received is None or error is not None:
            return
        if callable(handler := previous.get(self.received)):
            handler(self.received, None)  # Python's own raises KeyboardInterrupt.
        raise SystemExit(128 + self.received)

    @contextlib.contextmanager
    def abandoning(self) -> Iterator[None]:
        """For work that need not finish, such as an evaluation: a signal leaves this block.

        Ranks must leave it together, which they can only from within `evaluate`.
        """
        try:
            try:
                self._may_abandon = True
                yield
            finally:
                self._may_abandon = False
        except Cancelled:
            if self._vote is not None:
                self._ask(self._vote, wait=True)

    def _ask(self, vote: Vote, *, wait: bool = False) -> None:
        self._voted_at = CollectiveCounter.calls
        if self._agreed is None and (number := vote(self._local or 0, wait=wait)):
            self._agreed = signal.Signals(number)

    def _set(self, number: int, handler: Any) -> None:
        self._previous.setdefault(number, signal.signal(number, handler))

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:
            self._handle_in_child(number)
            return
        if number == signal.SIGINT and number in self._previous:
            is_interactive = hasattr(sys, "ps1")
            self._set(number, signal.default_int_handler if is_interactive else signal.SIG_DFL)
        if self._local is not None:
            return
        self._local = signal.Signals(number)
        if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            # A signal to the whole group kills DataLoader's workers, and its handler for that
            # would raise in the middle of the step or the save.
            self._set(signal.SIGCHLD, signal.SIG_DFL)
        note = " Press Ctrl-C again to quit at once." if number == signal.SIGINT else ""
        with contextlib.suppress(OSError):  # `print` may be what the signal has interrupted.
            os.write(2, f"\n{self._local.name}: stopping after this step.{note}\n".encode())
        if self._may_abandon and self._vote is None:
            self._may_abandon = False
            raise Cancelled

    def _handle_in_child(self, number: int) -> None:
        """A forked worker inherits the handler. It outlives Ctrl-C, but can be terminated."""
        if number == signal.SIGTERM:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


_entered: list[Interrupts] = []


def is_signalled() -> bool:
    """Whether this very process has put off a signal, whatever the other ranks know."""
    return any(each._local for each in _entered)


def wants_to_abandon() -> bool:
    """Whether this rank would leave an `abandoning` block, if the others came along."""
    return any(each._local and each._may_abandon for each in _entered)
