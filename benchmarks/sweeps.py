"""Time a sweep beside a fused loop that is run once a member: `python -m benchmarks.sweeps`.

Each member's step is forward, backward, a finite check, a global-norm clip, AdamW and an EMA.
Members differ in their initial weights and their rates, and share the batch.
"""

import argparse
import copy
import itertools
import math
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fstep

WORKLOADS = {"tiny": (16, 32, 32, 4), "small": (64, 128, 128, 10)}
BATCH_SIZE, MAX_NORM, DECAY = 32, 1.0, 0.999
CHECKED_STEPS, SECONDS_A_TURN = 20, 1.0

Batch = tuple[Tensor, Tensor]
Loop = Callable[[Sequence[Batch]], Tensor]  # Trains on the batches. Gives each member's last loss.


def mlp(widths: Sequence[int]) -> nn.Module:
    layers = [own for a, b in itertools.pairwise(widths) for own in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def fused_loop(model: nn.Module, rate: float) -> Loop:
    params = list(model.parameters())
    averages = [p.detach().clone() for p in params]
    optimizer = torch.optim.AdamW(params, lr=rate, fused=True)

    def train(batches: Sequence[Batch]) -> Tensor:
        for batch in batches:
            optimizer.zero_grad()
            loss = loss_fn(model, batch)
            loss.backward()
            if nn.utils.clip_grad_norm_(params, MAX_NORM, foreach=True).isfinite():
                optimizer.step()
                with torch.no_grad():
                    torch._foreach_lerp_(averages, params, 1 - DECAY)
        return loss.detach()

    return train


def one_by_one(models: Sequence[nn.Module], rates: Sequence[float]) -> Loop:
    """A member takes all its steps before the next begins, so its weights stay in the cache."""
    loops = [fused_loop(copy.deepcopy(m), rate) for m, rate in zip(models, rates, strict=True)]
    return lambda batches: torch.stack([loop(batches) for loop in loops])


def all_at_once(models: Sequence[nn.Module], rates: Sequence[float]) -> Loop:
    transform = fstep.chain(
        fstep.skip_nonfinite(),
        fstep.clip_by_global_norm(MAX_NORM),
        fstep.adamw(fstep.hyper("lr", rates[0])),
        fstep.ema(DECAY),
    )
    steps = [fstep.make_step(model, loss_fn, transform) for model in models]
    states = fstep.stack(
        step.init().replace(hypers={"lr": rate}) for step, rate in zip(steps, rates, strict=True)
    )
    sweep = fstep.compile(fstep.sweep(steps[0]), donate=True, fullgraph=True)

    def train(batches: Sequence[Batch]) -> Tensor:
        nonlocal states
        for batch in batches:
            states, metrics = sweep(states, batch)
        return metrics["loss"]

    return train


def run(loop: Loop, batches: Sequence[Batch], steps: int) -> tuple[float, Tensor]:
    """Seconds for one step of all members, and their last losses."""
    chosen = list(itertools.islice(itertools.cycle(batches), steps))
    start = time.perf_counter()
    losses = loop(chosen).cpu()
    return (time.perf_counter() - start) / steps, losses


def compare(name: str, members: int, rounds: int, device: str) -> None:
    torch.manual_seed(0)
    widths = WORKLOADS[name]
    models = [mlp(widths).to(device) for _ in range(members)]
    rates = torch.logspace(-4, -2.5, members).tolist()
    # Enough batches that no member learns them by heart, which would bring denormal gradients.
    inputs = torch.randn(512, BATCH_SIZE, widths[0], device=device)
    labels = torch.randint(widths[-1], (512, BATCH_SIZE), device=device)
    batches = list(zip(inputs, labels, strict=True))
    loops = [one_by_one(models, rates), all_at_once(models, rates)]

    first_call = [run(loop, batches, 1)[0] for loop in loops][1]
    (seconds, expected), (_, losses) = (run(loop, batches, CHECKED_STEPS) for loop in loops)
    if not torch.allclose(losses, expected, rtol=1e-3):
        raise SystemExit(f"{name}: the sweep reached {losses}, and the loops {expected}.")

    # Both take as many steps, so that they are timed at the same point of training.
    steps = math.ceil(SECONDS_A_TURN / seconds)
    times = np.zeros((2, rounds))
    for turn in range(rounds):
        for index in (turn % 2, 1 - turn % 2):
            times[index, turn] = run(loops[index], batches, steps)[0]
    low, median, high = np.quantile(times[0] / times[1], [0.25, 0.5, 0.75])
    theirs, ours = np.median(times, axis=1) * 1e3
    print(
        f"| MLP {'-'.join(map(str, widths))} | {theirs:.2f} | {ours:.3f} "
        f"| {median:.1f} ({low:.1f} to {high:.1f}) | {first_call:.1f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--members", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload called {', '.join(unknown)}; there are {', '.join(WORKLOADS)}")
    print(
        f"torch {torch.__version__}, {arguments.device}, {torch.get_num_threads()} threads, "
        f"{arguments.members} members\n"
    )
    print("| model | fused loops, ms | sweep, ms | speed-up (quartiles) | first call, s |")
    print("| --- | --- | --- | --- | --- |")
    for name in arguments.workloads:
        compare(name, arguments.members, arguments.rounds, arguments.device)


if __name__ == "__main__":
    main()
