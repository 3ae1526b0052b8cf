"""How the compiled step scales: `python -m benchmarks.scaling [overhead depth microbatches]`."""

import argparse
import json
import statistics
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

import fstep
from benchmarks.comparison import Plan, ratios, start, take_turns
from benchmarks.report import markdown, number, spread
from benchmarks.speed import prime
from benchmarks.worker import Job, WorkerFailed, preload
from benchmarks.workloads import gpt, mlp

OURS, CALLS = "fstep-donated", 500

Measured = tuple[Any, str]


def overhead(options: argparse.Namespace, cache: Path) -> Measured:
    """Fit a + b x leaves to a donating call that adds a number to one tiny leaf, or to all.

    The second line has the kernels' own work in it, so it bounds the overhead from above.
    """
    timers = {
        (written, leaves): _timer(leaves, leaves if written == "all" else 1)
        for written in ("one", "all")
        for leaves in options.leaves
    }
    rounds = [{case: timer() for case, timer in timers.items()} for _ in range(options.rounds)]
    results, lines = {}, []
    for written in ("one", "all"):
        times = [statistics.median(r[written, n] for r in rounds) * 1e6 for n in options.leaves]
        slope, intercept = statistics.linear_regression(options.leaves, times)
        by_leaves = dict(zip(options.leaves, times, strict=True))
        results[written] = {"us": by_leaves, "us_a_call": intercept, "us_a_leaf": slope}
        lines.append([written, *(f"{t:.1f}" for t in times), f"{intercept:.1f} + {slope:.3f} n"])
    columns = "leaves written", *(f"µs, {n} leaves" for n in options.leaves), "fit for n leaves"
    return results, markdown(columns, lines)


def _timer(leaves: int, written: int) -> Any:
    model = {f"p{index}": torch.zeros(4) for index in range(leaves)}
    state = fstep.make_step(model, lambda model, x: model["p0"].sum(), fstep.sgd(0.1)).init()
    names, batch = list(model)[:written], torch.ones(())

    def add(state: fstep.TrainState, x: torch.Tensor) -> tuple[fstep.TrainState, dict]:
        params = state.params | {name: state.params[name] + x for name in names}
        return state.replace(params=params), {"loss": x * 2}

    step = fstep.compile(add, donate=True, fullgraph=True)

    def seconds_a_call() -> float:
        nonlocal state
        began = time.perf_counter()
        for _ in range(CALLS):
            state, _ = step(state, batch)
        return (time.perf_counter() - began) / CALLS

    seconds_a_call()
    return seconds_a_call


def depth(options: argparse.Namespace, cache: Path) -> Measured:
    """Step time and compile time of an MLP of width 64, and of one ten times as deep."""
    plan = Plan(options.rounds, options.compile_limit, cold=True)
    prime([OURS], cache, "cpu", plan.limit)
    rows: dict[str, Any] = {str(layers): {} for layers in (options.depth, 10 * options.depth)}
    with ExitStack() as stack:
        workers = {}
        for layers, row in rows.items():
            job = Job(partial(mlp, *[64] * int(layers), 10), OURS, cache / layers)
            workers[layers] = stack.enter_context(start(job, plan, row))
        times = take_turns(workers, 100, plan.rounds, rows)
    for layers, row in rows.items():
        if "failed" in row:
            raise WorkerFailed(row["failed"])
        row["ms"] = statistics.median(times[layers]) * 1e3
    shallow, deep = rows.values()
    growth = {key: deep[key] / shallow[key] for key in ("cold_s", "warm_s")}
    growth["ms"] = ratios(*reversed(times.values()))
    lines = [
        [k, f"{r['ms']:.3f}", f"{r['cold_s']:.1f}", f"{r['warm_s']:.1f}"] for k, r in rows.items()
    ]
    lines += [
        ["growth", spread(growth["ms"]), f"{growth['cold_s']:.1f}", f"{growth['warm_s']:.1f}"]
    ]
    return rows | {"growth": growth}, markdown(("layers", "ms a step", "cold, s", "warm, s"), lines)


def microbatches(options: argparse.Namespace, cache: Path) -> Measured:
    """Peak memory of `gpt` on a batch that is large enough for activations to fill it."""
    plan = Plan(options.rounds, options.compile_limit, cold=False)
    results: dict[str, dict[int, float | None]] = {loop: {} for loop in ("fused", options.loop)}
    for loop, peaks in results.items():
        for count in (1, 2, 4, 8):
            row: dict[str, Any] = {}
            job = Job(partial(gpt, options.batch), loop, cache / "gpt", microbatches=count)
            start(job, plan, row).close()
            peaks[count] = row["peak_mb"]
    lines = [[loop, *(number(mb, ".0f") for mb in own.values())] for loop, own in results.items()]
    return results, markdown(("peak MB, by microbatches", "1", "2", "4", "8"), lines)


PARTS = {"overhead": overhead, "depth": depth, "microbatches": microbatches}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    add("--leaves", type=int, nargs="+", default=[4, 64, 256])
    add("--depth", type=int, default=8, help="layers of the shallower model")
    add("--batch", type=int, default=128, help="sequences to be cut into microbatches")
    add("--loop", choices=[OURS, "fstep-compiled", "fstep-eager"], default=OURS, help="for memory")
    add("--rounds", type=int, default=11)
    add("--compile-limit", type=float, default=400, help="seconds until a part is given up")
    add("--out", type=Path, default=Path("runs/benchmark"))
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part called {', '.join(unknown)}; there are {', '.join(PARTS)}")
    preload()
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / "scaling.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    with tempfile.TemporaryDirectory() as cache:
        for part in options.parts:
            try:
                results[part], table = PARTS[part](options, Path(cache))
            except WorkerFailed as error:
                results[part], table = {"failed": str(error)}, f"{part} failed: {error}"
            path.write_text(json.dumps(results, indent=1) + "\n")
            print(table, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
