"""One process at a time writes to a directory."""

import errno
import os
import threading
import weakref
from pathlib import Path
from typing import Any

from fstep.checkpoint import disk
from fstep.checkpoint.errors import CheckpointError

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)

# A process has one lock for a directory, so that a notebook's cell can run again.
_locks: weakref.WeakValueDictionary[tuple[int, Path, int], Any] = weakref.WeakValueDictionary()
_guard = threading.Lock()


class WriteLock:
    """A hold on a directory, until `close`, garbage collection, or the end of the process.

    The system frees the lock of a process that is killed, and filelock keeps it from forks.

    Attributes:
        is_supported: False on a file system without locks, where nothing is held.
    """

    def __init__(self, directory: Path) -> None:
        from filelock import FileLock, Timeout

        disk.make_folder(directory)
        path, self.is_supported = directory / ".fstep.lock", True
        with path.open("ab") as file:  # A directory that was deleted meanwhile has another.
            key = os.getpid(), path, os.fstat(file.fileno()).st_ino
        # A lock that is only a file's existence would outlive a kill.
        lock = FileLock(path, thread_local=False, blocking=False, fallback_to_soft=False)
        try:
            with _guard:
                lock = _locks.setdefault(key, lock)
                lock.acquire()
        except Timeout:
            raise CheckpointError(
                f"Another live process saves its checkpoints in {directory}, and two runs there "
                "would take each other's steps. Stop that one or close its Checkpointer, or give "
                "this run its own directory. To only read, call `resume` or `restore` and no "
                "`save` or `fit`."
            ) from None
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            self.is_supported = False
        self._release = weakref.finalize(self, lock.release)
        self._release.atexit = False  # An `atexit` handler may still save.

    def close(self) -> None:
        self._release()
