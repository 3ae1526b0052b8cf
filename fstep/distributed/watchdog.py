"""Noticing that a collective on a GPU will never end.

The host does not wait for NCCL, so no call fails when a rank is lost. The device hangs, and at the
process group's timeout torch ends the process. This thread acts a little earlier: it aborts the
collectives, which frees the device, and from then on all that involves other ranks raises.
"""

import threading
import time
from collections import deque
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist

from fstep.core.internals import abort_collectives, time_limit

SHARE_OF_TIMEOUT = 0.8
_SECONDS_BETWEEN_LOOKS = 0.1


class Watchdog:
    """A thread that aborts the collectives of a process group when one is overdue."""

    def __init__(self, group: Any) -> None:
        self.has_aborted = False
        self._group = ref(group)
        self._patience = time_limit(group).total_seconds() * SHARE_OF_TIMEOUT
        self._pending: deque[tuple[float, torch.cuda.Event]] = deque()
        self._lock = threading.Lock()
        self._is_running = False

    def watch(self, device: torch.device) -> None:
        """All that the device's current stream has been given must end in time."""
        event = torch.cuda.current_stream(device).record_event()
        with self._lock:
            self._pending.append((time.monotonic() + self._patience, event))
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, args=[device], name="fstep-watchdog").start()

    def _run(self, device: torch.device) -> None:
        torch.cuda.set_device(device)
        # It is no daemon, since exiting while a thread is inside torch aborts the process.
        while threading.main_thread().is_alive():
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            if not self._has_pending():
                return
            if time.monotonic() > self._pending[0][0]:
                self.has_aborted = True  # First, since the device now goes on with garbage.
                abort_collectives(device)
                return

    def _has_pending(self) -> bool:
        with self._lock:
            while self._pending and self._pending[0][1].query():
                self._pending.popleft()
            self._is_running = bool(self._pending) and self._group() is not None
            return self._is_running


_watchdogs: WeakKeyDictionary[Any, Watchdog] = WeakKeyDictionary()


def watch(device: torch.device) -> None:
    """After collectives have been queued on `device`."""
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        group = dist.group.WORLD
        if group not in _watchdogs:
            _watchdogs[group] = Watchdog(group)
        _watchdogs[group].watch(device)


def has_aborted() -> bool:
    """Whether the collectives were aborted, so that no result on the device can be trusted."""
    group = dist.group.WORLD
    return group is not None and group in _watchdogs and _watchdogs[group].has_aborted
