"""Making a process fail that is on its way out already."""

import atexit
import ctypes
import os
import sys


def fail() -> None:
    """Let Python finish as it would, and then end with status 1.

    Python ignores `sys.exit` at this point, and `os._exit` would skip the other exit handlers and
    lose what open files have buffered. The C library's handlers run after all of that.
    """
    register = None if sys.platform == "win32" else getattr(ctypes.CDLL(None), "__cxa_atexit", None)
    if register is None:
        atexit.register(_exit_now)
        return
    libc = ctypes.CDLL(None)
    register(libc._exit, ctypes.c_void_p(1), None)
    register(libc.fflush, None, None)  # The last to be registered runs first.


def _exit_now() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
