"""A small run with every source of randomness in it, and ways to compare two."""

import random
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import fstep


class Augmented(torch.utils.data.Dataset):
    """Its noise comes from all three global generators."""

    def __init__(self, size=10, noise=0.1):
        generator = torch.Generator().manual_seed(1)
        self.x, self.noise = torch.randn(size, 4, generator=generator), noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        draws = torch.tensor([torch.rand(()).item(), np.random.rand(), random.random()])
        x = self.x[index] + self.noise * draws.sum()
        return {"x": x, "y": int(self.x[index, 0] > 0), "index": index, "draws": draws}


def loss_fn(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"])


def make_model():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.3), nn.Tanh(), nn.Linear(16, 2))


def make_step(**options):
    rate = fstep.warmup_cosine(1e-2, warmup_steps=3, total_steps=1000)
    transform = fstep.chain(fstep.skip_nonfinite(), fstep.adamw(rate), fstep.ema(0.9))
    return fstep.make_step(make_model(), loss_fn, transform, **options)


def stateful_loader(*args, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'set_vital' is deprecated")
        return StatefulDataLoader(*args, **options)


def bits(tree):
    """Equal for two trees only if every tensor has the same place, dtype and bytes."""
    leaves = [leaf.reshape(-1).view(torch.uint8).tolist() for leaf in fstep.tree.leaves(tree)]
    return list(zip(fstep.tree.paths(tree), leaves, strict=True))


def generator_states():
    numpy_state = np.random.get_state()
    of_numpy = numpy_state[1].tolist(), *numpy_state[2:]
    return torch.get_rng_state().tolist(), of_numpy, random.getstate()


def seed_everything(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


class Rows(fstep.Logger):
    """Keeps what is logged, without the times."""

    def __init__(self):
        self.rows = []

    def write(self, row, step):
        self.rows.append({"step": step} | {k: v for k, v in row.items() if "time" not in k})
