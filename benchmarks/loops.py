"""One training step, written in each of the ways that are compared.

The step is forward, backward, a finite check, a global-norm clip, AdamW and an EMA.
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

import fstep
from benchmarks.workloads import Batch, loss_fn

LR, MAX_NORM, DECAY = 1e-3, 1.0, 0.999

Loop = Callable[[Batch], Tensor]


def torch_loop(model: nn.Module, *, fused: bool) -> Loop:
    model = copy.deepcopy(model)
    params = list(model.parameters())
    averages = [p.detach().clone() for p in params]
    optimizer = torch.optim.AdamW(params, lr=LR, fused=fused or None)

    def step(batch: Batch) -> Tensor:
        optimizer.zero_grad()
        loss = loss_fn(model, batch)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(params, MAX_NORM, foreach=fused or None)
        if norm.isfinite():
            optimizer.step()
            with torch.no_grad():
                if fused:
                    torch._foreach_lerp_(averages, params, 1 - DECAY)
                else:
                    for average, p in zip(averages, params, strict=True):
                        average.lerp_(p, 1 - DECAY)
        return loss.detach()

    return step


def make_step(model: nn.Module) -> Callable:
    transform = fstep.chain(
        fstep.skip_nonfinite(),
        fstep.clip_by_global_norm(MAX_NORM),
        fstep.adamw(LR),
        fstep.ema(DECAY),
    )
    return fstep.make_step(model, loss_fn, transform)


def fstep_loop(model: nn.Module, *, compiled: bool, donate: bool = False) -> Loop:
    train_step = make_step(model)
    state = train_step.init()
    if compiled:
        train_step = fstep.compile(train_step, donate=donate, fullgraph=True)

    def step(batch: Batch) -> Tensor:
        nonlocal state
        state, metrics = train_step(state, batch)
        return metrics["loss"]

    return step


BASELINE = "fused loop"
LOOPS: dict[str, Callable[[nn.Module], Loop]] = {
    "plain loop": lambda model: torch_loop(model, fused=False),
    BASELINE: lambda model: torch_loop(model, fused=True),
    "fstep eager": lambda model: fstep_loop(model, compiled=False),
    "fstep compiled": lambda model: fstep_loop(model, compiled=True),
    "fstep donated": lambda model: fstep_loop(model, compiled=True, donate=True),
}
