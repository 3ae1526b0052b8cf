"""Time other people's models beside a plain torch loop: `python -m benchmarks.survey`.

The models are those of `benchmarks.architectures`, and both loops train with AdamW. One whose
library is not installed is left out.
"""

import argparse
import copy
import math
import time
import warnings
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

import fstep
from benchmarks.architectures import ARCHITECTURES, Case, rung_of
from benchmarks.ladder import SECONDS_A_TURN, seconds
from benchmarks.loops import Losses

BATCHES = 8
FIRST_STEPS = 5 * BATCHES  # Time for a branch to go its other ways.
RATE = 1e-4


def plain_loop(case: Case, batches: list[Any]) -> Losses:
    model = copy.deepcopy(case.model)
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    for batch in cycle(batches):
        optimizer.zero_grad()
        (loss := case.loss_fn(model, batch)).backward()
        optimizer.step()
        yield loss


def fstep_loop(step: Any, batches: list[Any]) -> Losses:
    state = step.init()
    for batch in cycle(batches):
        state, metrics = step(state, batch)
        yield metrics["loss"]


def compare(name: str, rounds: int) -> str:
    torch.manual_seed(0)
    case = ARCHITECTURES[name]()
    batches = [case.make_batch() for _ in range(BATCHES)]
    step = fstep.compile(fstep.make_step(case.model, case.loss_fn, fstep.adamw(RATE)), donate=True)
    loops = [plain_loop(case, batches), fstep_loop(step, batches)]
    began = time.perf_counter()
    if not math.isfinite([*islice(loops[1], FIRST_STEPS)][-1]):
        raise SystemExit(f"{name}: the loss is not finite.")
    first = time.perf_counter() - began
    steps = math.ceil(SECONDS_A_TURN / seconds(loops[0], BATCHES))
    plain, ours = np.array([[seconds(x, steps) for x in loops] for _ in range(rounds)]).T
    speed_up = "{1:.2f} ({0:.2f}, {2:.2f})".format(*np.quantile(plain / ours, [0.25, 0.5, 0.75]))
    cells = name, rung_of(step), f"{first:.0f} s", f"{1e3 * np.median(plain):.2f} ms", speed_up
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(ARCHITECTURES):
        parser.error(f"no model called {', '.join(unknown)}; there are {', '.join(ARCHITECTURES)}")
    warnings.simplefilter("ignore", fstep.FallbackWarning)
    print(f"| model | rung | first {FIRST_STEPS} steps | plain step | speed-up (quartiles) |")
    print("| --- | --- | --- | --- | --- |")
    for name in arguments.models:
        try:
            print(compare(name, arguments.rounds), flush=True)
        except ModuleNotFoundError as error:
            print(f"| {name} | needs {error.name} | | | |", flush=True)


if __name__ == "__main__":
    main()
