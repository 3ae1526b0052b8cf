"""What the check against eager code and the guards cost: `python -m benchmarks.verification`.

Each workload compiles in a new process with an empty cache. The check is then repeated at every
call, and a false alarm ends the run with a `CompileError`.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
import timeit
from itertools import cycle, islice
from unittest import mock

import torch

import fstep
from benchmarks.loops import make_step
from benchmarks.workloads import WORKLOADS
from fstep.compiler.capture.closures import ClosureGuards
from fstep.compiler.verification.graphs import GraphCheck


def measure(name: str, precision: str | None, calls: int) -> None:
    torch.manual_seed(0)
    work = WORKLOADS[name]()
    step = make_step(work.model, work.lr, work.loss_fn, precision=precision)
    state, batches, checks, run = step.init(), cycle(work.batches), [], GraphCheck.run

    def timed(check: GraphCheck, awaits_update: bool) -> fstep.Verification:
        start = time.perf_counter()
        result = run(check, awaits_update)
        checks.append(time.perf_counter() - start)
        if result.obstacle and "not finite" not in result.obstacle:
            raise SystemExit(repr(result))
        return result

    with mock.patch.object(GraphCheck, "run", timed):
        start = time.perf_counter()
        step = fstep.compile(step, donate=True, fullgraph=True, verify_every=1)
        state, _ = step(state, next(batches))
        cold = time.perf_counter() - start
        with mock.patch.object(
            ClosureGuards, "now", side_effect=ClosureGuards.now, autospec=True
        ) as now:
            for batch in islice(batches, calls):
                state, _ = step(state, batch)
    guards = now.call_args.args[0]
    microseconds = min(timeit.repeat(guards.now, number=1000)) * 1000
    cells = [f"{cold:.1f}", f"{checks[0]:.2f}", f"{checks[0] / (cold - checks[0]):.1%}"]
    print("", name, precision or "fp32", *cells, f"{microseconds:.1f}", "", sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["small", "deep", "wide", "gpt", "conv"])
    parser.add_argument("--precision", choices=["bf16", "fp16"])
    parser.add_argument("--calls", type=int, default=20, help="later calls that are checked too")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload called {', '.join(unknown)}; there are {', '.join(WORKLOADS)}")
    print("| workload | precision | first call, s | check, s | it adds | guards, µs a call |")
    print("| --- | --- | --- | --- | --- | --- |", flush=True)
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
            options = name, arguments.precision, max(1, arguments.calls)
            process = multiprocessing.get_context("spawn").Process(target=measure, args=options)
            process.start()
            process.join()
        if process.exitcode:
            raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
