"""Three tasks on one trunk, from scikit-learn's digits. It names 98% of held-out digits.

    python examples/multi_task.py
    torchrun --nproc-per-node 2 examples/multi_task.py

Under torchrun, half of the ranks train the first task and the rest the other two. Each group has
its own data and heads, and all share the trunk.
"""

import argparse
import os
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import fstep

CLASSES = {"digit": 10, "is_odd": 2, "turns": 4}
WEIGHTS = {"digit": 1.0, "is_odd": 0.5, "turns": 0.25}
NOISY_STEPS, WIDTH = 1500, 256


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Sequential(
            nn.Flatten(),
            nn.Linear(64, WIDTH),
            nn.GELU(),
            nn.Dropout(0.1),
            nn.Linear(WIDTH, WIDTH),
            nn.GELU(),
        )
        self.heads = nn.ModuleDict({task: nn.Linear(WIDTH, n) for task, n in CLASSES.items()})

    def forward(self, task: str, images: Tensor, labels: Tensor, step: Tensor) -> dict[str, Any]:
        if self.training:  # Noise that fades. Like dropout, it is fixed by the seed and the step.
            noise = 0.3 * (1 - step / NOISY_STEPS).clamp_min(0.3)
            images = images + noise * torch.randn_like(images)
        logits = self.heads[task](self.trunk(images))
        return {
            "class": F.cross_entropy(logits, labels),
            "drift": 1e-4 * logits.logsumexp(-1).square().mean(),
            "top1": fstep.metrics.accuracy(logits, labels),
        }


def loss_fn(task: str, model: Model, batch: Any, *, state: fstep.TrainState) -> Any:
    losses = model(task, *batch, state.step)
    top1 = losses.pop("top1")
    return losses, {"top1": top1}


def datasets(*, held_out: bool) -> dict[str, TensorDataset]:
    """Every fifth digit is held out. The tasks' sets differ in size."""
    data = load_digits()
    chosen = (torch.arange(len(data.target)) % 5 == 0) == held_out
    images = torch.tensor(data.images / 16).float()[chosen]
    digits = torch.tensor(data.target)[chosen]
    turned = torch.cat([images.rot90(turns, (1, 2)) for turns in range(4)])
    return {
        "digit": TensorDataset(images, digits),
        "is_odd": TensorDataset(images[::2], digits[::2] % 2),
        "turns": TensorDataset(turned, torch.arange(4).repeat_interleave(len(images))),
    }


def make_tasks(ranks: int) -> fstep.Tasks:
    first, rest = (range(ranks // 2), range(ranks // 2, ranks)) if ranks > 1 else (None, None)
    tasks = {
        name: fstep.Task(
            partial(loss_fn, name),
            weight=weight,
            head=f"heads.{name}.*",
            ranks=first if name == "digit" else rest,
        )
        for name, weight in WEIGHTS.items()
    }
    return fstep.Tasks(**tasks)


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    ranks = int(os.getenv("WORLD_SIZE", "1"))
    mesh = dist.init_device_mesh(device, (ranks,)) if ranks > 1 else None
    torch.manual_seed(options.seed)
    model, tasks = Model().to(device), make_tasks(ranks)

    rate = fstep.warmup_cosine(5e-3, warmup_steps=options.steps // 20, total_steps=options.steps)
    transform = fstep.chain(fstep.skip_nonfinite(), fstep.clip_by_global_norm(1), fstep.adamw(rate))
    train_step = fstep.compile(fstep.make_step(model, tasks, transform, mesh=mesh), donate=True)
    state = train_step.init(seed=options.seed)
    train_step = fstep.RetryOutOfMemory(train_step, max_microbatches=8)

    loaders = {
        name: fstep.StepLoader(
            data, 64, seed=options.seed, drop_last=True, stop=options.steps, ranks=tasks[name].ranks
        )
        for name, data in datasets(held_out=False).items()
    }
    held_out = {
        name: fstep.prefetch(fstep.StepLoader(data, 256, ranks=tasks[name].ranks), device)
        for name, data in datasets(held_out=True).items()
    }
    meter = fstep.Meter()
    with fstep.ConsoleLogger() as log:
        for n, batch in enumerate(fstep.Feed(loaders, state), 1):
            state, metrics = train_step(state, batch)
            meter.add(metrics)
            log.progress(n, total=options.steps)
            if n % 500 == 0:
                shown = {k: v for k, v in meter.read().items() if k.endswith(("top1", "loss"))}
                log.log(shown, step=n)
                meter.reset()
        scores = fstep.evaluate(fstep.make_eval_step(model, tasks, mesh=mesh), state, held_out)
        log.log({"held_out": {task: scores[f"{task}/top1"] for task in tasks}}, step=state.step)
    if mesh is not None:
        dist.destroy_process_group()
    return scores


if __name__ == "__main__":
    main()
