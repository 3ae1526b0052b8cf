"""A loop in a process of its own, which runs only when it is told to.

So loops can take turns, while each has its own memory, threads and compiler cache.
"""

import ctypes
import gc
import importlib
import math
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch

import fstep
from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.workloads import Workload

# Every worker has these before anything is counted, so that no loop is charged for an import.
PRELOADED = ["benchmarks.worker", "torch._inductor.compile_fx", "fstep.compiler.compiled"]
PAUSE = 0.02  # A process's idle threads spin for a while before they sleep.


@dataclass(frozen=True)
class Job:
    workload: Callable[[], Workload]
    loop: str
    cache: Path
    device: str = "cpu"
    precision: str | None = None
    microbatches: int = 1

    def contender(self) -> Contender:
        return CONTENDERS[self.loop]

    def runner(self) -> "Runner":
        return Runner(self)


class WorkerFailed(Exception):
    """A worker raised, died or ran out of time, and is gone."""


def preload(*modules: str) -> None:
    """Before the first worker: import these once for all workers, which are then forked."""
    multiprocessing.set_forkserver_preload([*PRELOADED, *modules])


class Worker:
    """`worker.ask("turn", 10)` calls that method of the `Runner` in the worker's process."""

    def __init__(self, job: Job, limit: float) -> None:
        can_fork = job.device == "cpu" and sys.platform == "linux"
        context = multiprocessing.get_context("forkserver" if can_fork else "spawn")
        self.limit = limit
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(job, theirs))
        self._process.start()
        theirs.close()
        self._answer(None)  # Making the workload may take a download.

    def ask(self, method: str, *arguments: Any) -> Any:
        return ask_all([self], method, *arguments)[0]

    def close(self) -> None:
        self._pipe.close()  # An idle worker takes that as its end.
        self._process.join(3)
        if self._process.is_alive():
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(self._process.pid)
                for own in [process, *process.children(recursive=True)]:  # Its C++ compilers too.
                    with suppress(psutil.NoSuchProcess):
                        own.kill()
        self._process.join()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *error: Any) -> None:
        self.close()

    def _answer(self, limit: float | None) -> Any:
        try:
            if not self._pipe.poll(limit):
                raise WorkerFailed(f"took over {limit:g} s")
            problem, value = self._pipe.recv()
            if problem:
                raise WorkerFailed(problem)
        except (EOFError, ConnectionError):
            self.close()
            raise WorkerFailed(f"died with status {self._process.exitcode}") from None
        except BaseException:
            self.close()
            raise
        return value


def ask_all(workers: Sequence[Worker], method: str, *arguments: Any) -> list[Any]:
    """Each worker's answer. They work at the same time."""
    time.sleep(PAUSE)
    for worker in workers:
        with suppress(BrokenPipeError):  # The missing answer says what has happened.
            worker._pipe.send((method, arguments))
    return [worker._answer(worker.limit) for worker in workers]


class Runner:
    def __init__(self, job: Job) -> None:
        job.cache.mkdir(parents=True, exist_ok=True)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(job.cache)
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        contender = job.contender()
        for module in filter(None, [*PRELOADED, contender.needs]):
            importlib.import_module(module)
        torch.manual_seed(0)
        work = job.workload()
        self.on_cuda, self.is_jax = job.device.startswith("cuda"), job.loop.startswith("jax")
        if self.on_cuda:  # For every loop alike. JAX has TF32 by default.
            torch.backends.cudnn.benchmark = True
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
        weights = sum(t.nbytes for t in [*work.model.parameters(), *work.model.buffers()])
        self.before = _settled_memory() - weights
        work = replace(
            work,
            model=work.model.to(job.device),
            batches=[fstep.to_device(batch, job.device) for batch in work.batches],
            precision=job.precision,
            microbatches=job.microbatches,
        )
        self.steps, self.period = contender.loop(work), work.period

    def first_pass(self) -> tuple[float, list[float]]:
        """The seconds from a bare model until every shape has been trained on, and the losses."""
        start = time.perf_counter()
        losses = self.losses(self.period)
        return time.perf_counter() - start, losses

    def losses(self, steps: int) -> list[float]:
        return [float(loss) for loss in islice(self.steps, steps)]

    def turn(self, steps: int) -> float:
        """Seconds a step. A few untimed steps first bring back what other loops have evicted."""
        steps = math.ceil(steps / self.period) * self.period  # Each shape counts as often.
        self.losses(steps // 10)
        start = time.perf_counter()
        loss = next(islice(self.steps, steps - 1, None))
        float(loss)  # This waits for an accelerator, and for JAX.
        return (time.perf_counter() - start) / steps

    def peak_megabytes(self, steps: int) -> float | None:
        """The most memory in use during some steps: the model, its training state and the rest."""
        steps = max(steps, self.period)
        if self.on_cuda:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            self.losses(steps)
            if self.is_jax:  # Its peak cannot be reset.
                return sys.modules["jax"].devices()[0].memory_stats()["peak_bytes_in_use"] / 1e6
            # What a CUDA graph works in is reserved, and does not count as allocated.
            return torch.cuda.max_memory_reserved() / 1e6
        if sys.platform != "linux":
            return None
        _settled_memory()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        self.losses(steps)
        return (_status("VmHWM") - _status("RssFile") - self.before) / 1e6


def _settled_memory() -> int:
    """Resident bytes, less code, once all that is free has gone back to the system."""
    gc.collect()
    if sys.platform != "linux":
        return 0
    with suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)
    return _status("VmRSS") - _status("RssFile")


def _status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def _serve(job: Job, pipe: Connection) -> None:
    os.dup2(2, 1)  # Standard output is for the table.
    try:
        runner = job.runner()
        pipe.send((None, None))
        while True:
            method, arguments = pipe.recv()
            pipe.send((None, getattr(runner, method)(*arguments)))
    except (EOFError, BrokenPipeError, KeyboardInterrupt):
        return
    except Exception as error:
        traceback.print_exc(limit=-3)
        summary = next(iter(str(error).strip().splitlines()), "")
        pipe.send((f"{type(error).__name__}: {summary[:100]}", None))
