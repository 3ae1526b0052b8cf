"""Check that memory does not grow over a long run: `python -m benchmarks.memory`."""

import argparse
from itertools import islice

import psutil

from benchmarks.contenders import CONTENDERS, applies
from benchmarks.workloads import WORKLOADS

WARM_UP, ALLOWED_MB = 500, 2.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    steps = parser.parse_args().steps
    workload = WORKLOADS["small"]()
    for label in (
        label
        for label in CONTENDERS
        if label.startswith("fstep") and applies(label, "small", "cpu")
    ):
        losses = CONTENDERS[label].loop(workload)
        next(islice(losses, WARM_UP - 1, None))
        before = psutil.Process().memory_info().rss
        next(islice(losses, steps - 1, None))
        growth = (psutil.Process().memory_info().rss - before) / 1e6
        print(f"{label}: resident memory grew by {growth:.2f} MB over {steps:,} steps")
        if growth > ALLOWED_MB:
            raise SystemExit(f"That is more than {ALLOWED_MB} MB.")


if __name__ == "__main__":
    main()
