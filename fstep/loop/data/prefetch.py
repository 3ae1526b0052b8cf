"""Loading batches ahead of the loop, without changing a single random number.

A step seeds torch's global generator while it runs, so a thread that drew from it meanwhile would
change the dropout masks. Hence one rule: a source may use the global generators only while the
loop is waiting for the very batch that it is making, just as if nothing were prefetched.
"""

import atexit
import copy
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from fstep.core.checks import whole_number
from fstep.loop.data.devices import Device, Sender
from fstep.loop.data.generators import BeforeDraws, fingerprint

_END = object()
_SECONDS_TO_STOP = 1.0


def prefetch(source: Iterable[Any], device: Device | None = None, *, size: int = 2) -> "Prefetch":
    """Load batches ahead of the loop in a thread, and move them to a device.

    An error in the source is raised in the loop, after the batches that came before it. If the
    source has a `state_dict`, so has the result, and it does not count batches that are waiting.

    A source that draws from torch's, NumPy's or Python's global generator in this process is not
    run ahead, since its draws would race with the step's. Give it DataLoader workers, or a
    generator of its own.

    Args:
        source: A loader, or any other iterable of batches.
        device: The device to move them to. With `None` they stay where they are.
        size: The most batches to load ahead.

    Returns:
        An iterable of the same batches.

    Raises:
        TypeError: `source` is not iterable.

    >>> list(prefetch(range(3)))
    [0, 1, 2]
    """
    if not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise TypeError(f"prefetch needs a loader or another iterable, not {source!r}.")
    kind = StatefulPrefetch if is_stateful(source) else Prefetch
    return kind(source, Sender(device), whole_number("size", size, 1))


def is_stateful(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


class Prefetch:
    """The iterable that `prefetch` makes. Each `iter` begins a new pass, and ends the last."""

    def __init__(self, source: Any, sender: Sender, size: int) -> None:
        self.source = source
        self._sender = sender
        self._size = size
        # A source may refill one buffer for every batch, unless they come from other processes.
        self._must_copy = not getattr(source, "num_workers", 0)
        self._thread: _Ahead | None = None
        self._position: Any = None  # Of the loop, while the source is further on.

    def over(self, source: Any) -> "Prefetch":
        """Another source, loaded in the same way."""
        return Prefetch(source, self._sender, self._size)

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Any]:
        self._take_source_back()
        return self._pass(iter(self.source))

    def _pass(self, batches: Iterator[Any]) -> Iterator[Any]:
        # The first batch shows whether the source draws. A DataLoader's also holds the shuffle.
        for _ in range(2 if isinstance(self.source, DataLoader) else 1):
            batch, draws = _next_watched(batches)
            if batch is _END:
                return
            yield self._sender.receive(*self._sender.send(batch, copy=self._must_copy))
        if draws:
            for batch in batches:
                yield self._sender.receive(*self._sender.send(batch))
        else:
            yield from self._in_background(batches)

    def _in_background(self, batches: Iterator[Any]) -> Iterator[Any]:
        def fetch() -> tuple[Any, Any]:
            return self._sender.send(next(batches), copy=self._must_copy), self._snapshot()

        self._position = self._snapshot()
        self._thread = thread = _Ahead(fetch, self._size)
        try:
            while (result := thread.take()) is not _END:
                sent, self._position = result
                yield self._sender.receive(*sent)
            self._position = None
        finally:
            thread.stop()

    def _take_source_back(self) -> None:
        if self._thread is not None:
            self._thread.stop()
            self._thread.join()
        self._thread = self._position = None

    def _snapshot(self) -> Any:
        return None


class StatefulPrefetch(Prefetch):
    """The iterable that `prefetch` makes of a source that can save its position."""

    def state_dict(self) -> Any:
        """The source's state just after the last batch that the loop was given."""
        return self._snapshot() if self._position is None else self._position

    def load_state_dict(self, state: Any) -> None:
        self._take_source_back()
        self.source.load_state_dict(state)

    def _snapshot(self) -> Any:
        return copy.deepcopy(self.source.state_dict())


def _next_watched(batches: Iterator[Any]) -> tuple[Any, bool]:
    """The next batch, and whether making it touched a global generator."""
    drew, before = threading.Event(), fingerprint()
    with BeforeDraws(drew.set):
        batch = next(batches, _END)
    return batch, drew.is_set() or fingerprint() != before


class _Ahead(threading.Thread):
    """A thread that calls `fetch` up to `lead` times ahead of `take`. A draw ends that lead."""

    def __init__(self, fetch: Callable[[], Any], lead: int) -> None:
        super().__init__(name="fstep-prefetch", daemon=True)
        self._fetch: Callable[[], Any] | None = fetch
        self._lead = lead
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._taken = self._made = 0
        self._is_wanted = True
        self._process = os.getpid()
        self._cuda_device = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        atexit.register(self.stop)  # Exiting while a thread is inside torch aborts the process.
        self.start()

    def take(self) -> Any:
        with self._changed:
            if not self._is_wanted:
                raise RuntimeError("This pass over the prefetched batches was ended by a new one.")
            self._taken += 1
            self._changed.notify()
        result = self._results.get()
        if isinstance(result, StopIteration):
            return _END
        if isinstance(result, BaseException):
            raise result
        return result

    def stop(self) -> None:
        """Ends the thread, or abandons it if its source is stuck."""
        atexit.unregister(self.stop)
        if os.getpid() == self._process and threading.current_thread() is not self:
            with self._changed:
                self._is_wanted = False
                self._changed.notify()
            self.join(_SECONDS_TO_STOP)

    def run(self) -> None:
        fetch, self._fetch = self._fetch, None  # A finished thread must not keep workers alive.
        assert fetch is not None
        try:
            if self._cuda_device:  # A new thread starts on device 0, whatever the loop's is.
                torch.cuda.set_device(self._cuda_device)
            while self._wait_for_turn():
                with BeforeDraws(self._before_draw):
                    self._results.put(fetch())
                self._made += 1
        except BaseException as error:
            self._results.put(error)

    def _wait_for_turn(self) -> bool:
        with self._changed:
            self._changed.wait_for(
                lambda: self._made < self._taken + self._lead or not self._is_wanted
            )
            return self._is_wanted

    def _before_draw(self) -> None:
        if os.getpid() == self._process:  # A worker forked from this thread inherits its mode.
            self._lead = 0
            self._wait_for_turn()
