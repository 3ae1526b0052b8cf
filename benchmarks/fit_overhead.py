"""What `fit` adds to a compiled step: `python -m benchmarks.fit_overhead`."""

import argparse
import itertools
import statistics
import time

import torch

import fstep
from benchmarks.loops import make_step
from benchmarks.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="small")
    parser.add_argument("--steps", type=int, default=1000, help="steps in one turn of one loop")
    parser.add_argument("--rounds", type=int, default=31)
    arguments = parser.parse_args()
    work = WORKLOADS[arguments.workload]()
    step = fstep.compile(make_step(work.model), donate=True, fullgraph=True)
    batches = list(itertools.islice(itertools.cycle(work.batches), arguments.steps))

    def bare(state: fstep.TrainState) -> None:
        for batch in batches:
            state, _ = step(state, batch)

    loops = {
        "the step alone": bare,
        "fit on a list": lambda state: fstep.fit(step, state, batches, epochs=1),
        "fit on a loader that it seeds": lambda state: fstep.fit(
            step, state, iter(batches), epochs=1
        ),
    }
    times: dict[str, list[float]] = {label: [] for label in loops}
    for label in [*loops] * (arguments.rounds + 1):
        state, start = step.init(), time.perf_counter()
        loops[label](state)
        times[label].append((time.perf_counter() - start) / arguments.steps)

    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| loop | ms a step | against the step alone |\n| --- | --- | --- |")
    for label, own in times.items():
        ratios = [ours / theirs for ours, theirs in zip(own, times["the step alone"], strict=True)]
        # The first round has compiled.
        milliseconds, ratio = 1e3 * statistics.median(own[1:]), statistics.median(ratios[1:])
        print(f"| {label} | {milliseconds:.3f} | {ratio:.2f}x |")


if __name__ == "__main__":
    main()
