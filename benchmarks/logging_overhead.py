"""What a meter and each logger add to a compiled step: `python -m benchmarks.logging_overhead`."""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

import torch

import fstep
from benchmarks.loops import make_step
from benchmarks.workloads import WORKLOADS

BARE = "the step alone"


def loggers_in(folder: Path, screen: TextIO) -> dict[str, fstep.Logger]:
    def console(name: str) -> fstep.Logger:
        return fstep.ConsoleLogger(folder / f"{name}.log", stream=screen)

    return {
        "meter": fstep.Loggers(),
        "meter + JSON Lines": fstep.JsonLinesLogger(folder / "alone.jsonl"),
        "meter + console": console("alone"),
        "meter + TensorBoard": fstep.TensorBoardLogger(folder),
        "meter + wandb, offline": fstep.WandbLogger(
            dir=folder, mode="offline", settings={"silent": True, "console": "off"}
        ),
        "meter + console + JSON Lines": fstep.Loggers(
            console("both"), fstep.JsonLinesLogger(folder / "both.jsonl")
        ),
    }


def timer(workload: str, steps: int, every: int) -> Callable[[fstep.Logger | None], float]:
    """A function that trains from the first state with a logger, and gives the seconds a step."""
    torch.manual_seed(0)
    work = WORKLOADS[workload]()
    step = fstep.compile(make_step(work.model), donate=True, fullgraph=True)
    batches = list(itertools.islice(itertools.cycle(work.batches), steps))

    def run(logger: fstep.Logger | None) -> float:
        state, meter = step.init(), fstep.Meter()
        state, _ = step(state, batches[0])
        start = time.perf_counter()
        for count, batch in enumerate(batches, 1):
            state, metrics = step(state, batch)
            if logger is not None:
                meter.add(metrics)
                logger.progress(count, total=steps)
                if count % every == 0:
                    logger.log(meter.read(), step=count)
                    meter.reset()
        return (time.perf_counter() - start) / steps

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="small")
    parser.add_argument("--every", type=int, default=50, help="steps between two rows")
    parser.add_argument("--steps", type=int, default=200, help="steps in one turn of one loop")
    parser.add_argument("--rounds", type=int, default=151)
    arguments = parser.parse_args()
    run = timer(arguments.workload, arguments.steps, arguments.every)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        loggers = loggers_in(folder, stack.enter_context(open(os.devnull, "w")))
        loops = {BARE: None} | {label: stack.enter_context(x) for label, x in loggers.items()}
        for logger in loops.values():
            run(logger)
        times: dict[str, list[float]] = {label: [] for label in loops}
        labels = list(loops)
        for turn in range(arguments.rounds):
            for label in labels[turn % len(labels) :] + labels[: turn % len(labels)]:
                times[label].append(run(loops[label]))

    threads = torch.get_num_threads()
    print(f"torch {torch.__version__}, {threads} threads, a row every {arguments.every} steps\n")
    print("| loop | ms a step | added (quartiles) |\n| --- | --- | --- |")
    for label, own in times.items():
        added = [ours / bare - 1 for ours, bare in zip(own, times[BARE], strict=True)]
        low, median, high = statistics.quantiles(added, n=4)
        milliseconds = statistics.median(own) * 1e3
        print(f"| {label} | {milliseconds:.3f} | {median:.1%} ({low:.1%} to {high:.1%}) |")


if __name__ == "__main__":
    main()
