"""Time fstep beside hand-written loops: `python -m benchmarks.speed [small deep wide gpt]`."""

import argparse
import itertools
import math
import statistics
import time

import torch

from benchmarks.loops import BASELINE, LOOPS, Loop
from benchmarks.workloads import WORKLOADS, Batch

CHECKED_STEPS = 20
SECONDS_A_TURN = 0.25


def run(loop: Loop, batches: list[Batch], steps: int) -> tuple[float, float]:
    """Seconds a step, and the last loss."""
    start = time.perf_counter()
    for batch in itertools.islice(itertools.cycle(batches), steps):
        loss = loop(batch)
    value = float(loss)
    return (time.perf_counter() - start) / steps, value


def compare(name: str, labels: list[str], rounds: int, device: str) -> None:
    torch.manual_seed(0)
    workload = WORKLOADS[name]()
    batches = [(x.to(device), y.to(device)) for x, y in workload.batches]
    loops = {label: LOOPS[label](workload.model.to(device)) for label in labels}
    first_call = {label: run(loop, batches, 1)[0] for label, loop in loops.items()}
    warm = {label: run(loop, batches, CHECKED_STEPS) for label, loop in loops.items()}
    for label, (_, loss) in warm.items():
        if not math.isclose(loss, warm[BASELINE][1], rel_tol=1e-2, abs_tol=1e-4):
            raise SystemExit(f"{name}: {label} reached {loss}, the {BASELINE} {warm[BASELINE][1]}.")

    # Every loop takes as many steps, so that all are timed at the same point of training.
    steps = math.ceil(SECONDS_A_TURN / warm[BASELINE][0])
    times: dict[str, list[float]] = {label: [] for label in loops}
    for turn in range(rounds):
        for label in labels[turn % len(labels) :] + labels[: turn % len(labels)]:
            times[label].append(run(loops[label], batches, steps)[0])

    for label, own in times.items():
        ratios = [theirs / ours for theirs, ours in zip(times[BASELINE], own, strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4)
        print(
            f"| {name} | {label} | {statistics.median(own) * 1e3:.3f} "
            f"| {median:.2f} ({low:.2f} to {high:.2f}) | {first_call[label]:.1f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--loops", nargs="+", choices=LOOPS, default=list(LOOPS))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload called {', '.join(unknown)}; there are {', '.join(WORKLOADS)}")
    labels = list(dict.fromkeys([BASELINE, *arguments.loops]))
    print(f"torch {torch.__version__}, {arguments.device}, {torch.get_num_threads()} threads\n")
    print("| workload | loop | ms a step | speed-up (quartiles) | first call, s |")
    print("| --- | --- | --- | --- | --- |")
    for name in arguments.workloads:
        compare(name, labels, arguments.rounds, arguments.device)


if __name__ == "__main__":
    main()
