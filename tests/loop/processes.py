"""Real processes to signal and kill. Each leads a group of its own, as a shell's job does."""

import contextlib
import multiprocessing
import os
import signal
import sys
import warnings

import pytest
import torch

PATIENCE = 240  # Seconds for what must happen, a cold compile included.

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and forks")


class Child:
    """Runs `function(pipe, *args)`. Unless `fresh`, it is forked from a server that has done the
    imports, which saves seconds."""

    def __init__(self, function, *args, fresh=False):
        context = multiprocessing.get_context("spawn" if fresh else "forkserver")
        context.set_forkserver_preload(["tests.loop.preloaded"])
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_main, args=(function, theirs, args))
        self._process.start()
        theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self._process.is_alive():
            self._process.kill()
        with contextlib.suppress(ProcessLookupError):
            self.signal(signal.SIGKILL)  # Its workers.
        self._process.join()
        self._pipe.close()

    def read(self):
        assert self._pipe.poll(PATIENCE), "The child has gone quiet."
        return self._pipe.recv()

    def read_until(self, message):
        while self.read() != message:
            pass

    def write(self, message):
        self._pipe.send(message)

    def signal(self, number):
        os.killpg(self._process.pid, number)

    def exit_code(self):
        self._process.join(PATIENCE)
        return self._process.exitcode


def _main(function, pipe, args):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore it.
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    warnings.simplefilter("error", RuntimeWarning)
    try:
        function(pipe, *args)
    except KeyboardInterrupt:
        sys.exit(130)
