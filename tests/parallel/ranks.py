"""Real gloo processes on loopback, which run a test's function with a time limit."""

import contextlib
import datetime
import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests import heap
from tests.support import interpreted

ROOT = Path(__file__).parents[2]
TIME_LIMIT = 300  # Seconds for a call, a cold compile on a busy machine included.

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="ranks meet on Linux's loopback")


class Ranks:
    """`size` processes in one process group. They outlive a call that succeeds."""

    def __init__(self, size, *, timeout=TIME_LIMIT):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.loop.preloaded"])
        self._folder = tempfile.TemporaryDirectory()
        self.size, self.processes, self._pipes = size, [], []
        for rank in range(size):
            pipe, theirs = context.Pipe()
            args = (theirs, rank, size, f"{self._folder.name}/store", timeout)
            self.processes.append(context.Process(target=_serve, args=args))
            self.processes[-1].start()
            self._pipes.append(pipe)
            theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def run(self, function, *args, inductor=False, **kwargs):
        """What `function(*args, **kwargs)` returns on each rank. If one fails, all are ended."""
        try:
            self.start(function, *args, inductor=inductor, **kwargs)
            results = {}
            for rank, (kind, value) in self._outcomes():
                assert kind == "returned", f"Rank {rank} {kind}: {value}"
                results[rank] = value
        except BaseException:
            self.close()
            raise
        return [results[rank] for rank in range(self.size)]

    def start(self, function, *args, inductor=False, **kwargs):
        """Without `inductor`, compiled graphs run as traced and rewritten."""
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((function, args, kwargs, inductor)))

    def outcomes(self):
        """For each rank: ("returned", value), ("raised", traceback) or ("died", exit code)."""
        return [outcome for _, outcome in sorted(self._outcomes(), key=lambda pair: pair[0])]

    def close(self):
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self.processes, self._pipes = [], []
        self._folder.cleanup()

    def _outcomes(self):
        deadline, waiting = time.monotonic() + TIME_LIMIT, list(self._pipes)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            assert ready, f"Ranks {[self._pipes.index(pipe) for pipe in waiting]} hang."
            waiting.remove(ready[0])
            rank = self._pipes.index(ready[0])
            try:
                yield rank, pickle.loads(ready[0].recv_bytes())
            except (EOFError, ConnectionError):
                self.processes[rank].join()
                yield rank, ("died", self.processes[rank].exitcode)


def on_ranks(size, *, inductor=False):
    """Makes a test run on each of `size` ranks, or of `size(**parameters)`."""

    def decorate(body):
        @functools.wraps(body)
        def test(ranks, **parameters):
            count = size(**parameters) if callable(size) else size
            ranks(count).run(_body, body.__module__, body.__name__, parameters, inductor=inductor)

        own = inspect.signature(body).parameters.values()
        fixture = inspect.Parameter("ranks", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([fixture, *own])
        return test

    return decorate


def _body(module, name, parameters):
    getattr(importlib.import_module(module), name).__wrapped__(**parameters)


def torchrun(*arguments, cwd=ROOT, restarts=0):
    """Two ranks under torch's own launcher, which must succeed."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # See docs/distributed.md.
    command += [f"--max-restarts={restarts}", *arguments]
    with subprocess.Popen(command, env=os.environ | environment, cwd=cwd) as launcher:
        try:
            assert launcher.wait(TIME_LIMIT) == 0
        finally:
            launcher.terminate()  # It then ends its ranks.


_meshes = {}


def mesh_of(*shape):
    """On a rank: a mesh of all the ranks, with one dimension unless a shape is given."""
    shape = shape or (dist.get_world_size(),)
    if shape not in _meshes:
        _meshes[shape] = init_device_mesh("cpu", shape)
    return _meshes[shape]


def _serve(pipe, rank, size, store, timeout):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore it.
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    limit = datetime.timedelta(seconds=timeout)
    dist.init_process_group("gloo", f"file://{store}", limit, size, rank)
    with contextlib.suppress(EOFError):
        while True:
            pipe.send_bytes(_outcome(pipe.recv_bytes()))
            heap.freeze()
    os._exit(0)


def _outcome(message):
    try:
        function, args, kwargs, inductor = pickle.loads(message)
        torch.manual_seed(0)
        with contextlib.ExitStack() as scope:
            scope.enter_context(warnings.catch_warnings(action="error"))
            warnings.filterwarnings("ignore", "`torch.jit.script.* is deprecated")
            warnings.filterwarnings("ignore", "Weights in half precision")
            if not inductor:
                scope.enter_context(interpreted())
            return pickle.dumps(("returned", function(*args, **kwargs)))
    except BaseException:
        return pickle.dumps(("raised", traceback.format_exc()))
