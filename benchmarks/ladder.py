"""Time the rungs of `fstep.compile` beside torch loops: `python -m benchmarks.ladder`.

The models are the workloads of `benchmarks.speed`, with one line added to the forward pass.
"""

import argparse
import dataclasses
import math
import time
import warnings
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fstep
from benchmarks.comparison import CHECKED_STEPS, TOLERANCE, same_loss
from benchmarks.loops import Losses, fstep_loop, torch_loop
from benchmarks.workloads import WORKLOADS, Workload

SECONDS_A_TURN = 0.5


def check(x: Tensor) -> Tensor:
    if x.isnan().any():
        raise ValueError("The input has a NaN.")
    return x


def branch(x: Tensor) -> Tensor:
    if x.abs().max() > 1000:
        return x // 100
    return x


class Preceded(nn.Module):
    def __init__(self, line: Callable[[Tensor], Tensor], model: nn.Module) -> None:
        super().__init__()
        self.line, self.model = line, model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(self.line(x))


def workload(name: str, line: Callable[[Tensor], Tensor]) -> Workload:
    torch.manual_seed(0)
    work = WORKLOADS[name]()
    return dataclasses.replace(work, model=Preceded(line, work.model))


def seconds(loop: Losses, steps: int) -> float:
    start = time.perf_counter()
    for _ in islice(loop, steps):
        pass
    return (time.perf_counter() - start) / steps


def compare(name: str, line: Callable[[Tensor], Tensor], rounds: int, *, follows: bool) -> None:
    """Without `follows`, the branch takes a lower rung, as one that keeps changing does."""
    options: dict[str, Any] = {"fullgraph": follows, "without": () if follows else "branches"}
    loops = [
        torch_loop(workload(name, line), fused=True),
        torch_loop(workload(name, line), fused=False),
        fstep_loop(workload(name, line), compiled=True, donate=True, **options),
    ]
    expected, *others = ([float(loss) for loss in islice(loop, CHECKED_STEPS)] for loop in loops)
    if not all(same_loss(losses, expected, TOLERANCE[None]) for losses in others):
        raise SystemExit(f"{name}: the loops reached different losses.")
    steps = math.ceil(SECONDS_A_TURN / min(seconds(loop, 3) for loop in loops[:2]))
    fused, plain, ours = np.array([[seconds(x, steps) for x in loops] for _ in range(rounds)]).T
    cells = [
        "{1:.2f} ({0:.2f}, {2:.2f})".format(*np.quantile(theirs / ours, [0.25, 0.5, 0.75]))
        for theirs in (fused, plain)
    ]
    label = line.__name__ if follows else f"{line.__name__}, on a lower rung"
    print(f"| {name} | {label} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["small", "deep", "gpt", "conv"])
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload called {', '.join(unknown)}; there are {', '.join(WORKLOADS)}")
    warnings.simplefilter("ignore", fstep.FallbackWarning)
    print("| workload | line | over the fused loop (quartiles) | over the plain loop |")
    print("| --- | --- | --- | --- |")
    for name in arguments.workloads:
        for line, follows in ((check, True), (branch, True), (branch, False)):
            compare(name, line, arguments.rounds, follows=follows)


if __name__ == "__main__":
    main()
