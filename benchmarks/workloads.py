"""The models and batches that are timed."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fstep.demo.model import Transformer

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    batches: list[Batch]


def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
    inputs, targets = batch
    return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


def mlp(*widths: int) -> Workload:
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    batches = [(torch.randn(32, widths[0]), torch.randint(widths[-1], (32,))) for _ in range(4)]
    return Workload(nn.Sequential(*layers[:-1]), batches)


def gpt() -> Workload:
    tokens = [torch.randint(256, (2, 8, 64)) for _ in range(4)]
    model = Transformer(layers=4, width=128, heads=4, context=64)
    return Workload(model, [(inputs, targets) for inputs, targets in tokens])


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "small": lambda: mlp(64, 128, 128, 10),
    "deep": lambda: mlp(*[64] * 25, 10),
    "wide": lambda: mlp(1024, 2048, 2048, 2048, 10),
    "gpt": gpt,
}
