"""The checkpoint in tests/fixtures was written in format 1. Every version must open it.

Never write it again: a new format gets a new fixture beside it.
"""

import json
import math
import zlib
from pathlib import Path

import numpy as np
import torch

import fstep
from tests.checkpoint.common import assert_same, contents, folder

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format_1"
METRICS = {"loss": 0.25, "perplexity": math.inf}
EXTRA = {
    "config": {"name": "é", "sizes": (2, 1), "limit": math.inf, "folder": Path("data")},
    "position": {0: b"\xff", 1: torch.tensor([1, 2]), 2: np.array([0.5], np.float32)},
}


def make_step():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model[0].bias.requires_grad_(False)
    transform = fstep.chain(fstep.adamw(fstep.hyper("lr", 0.1)), fstep.ema())
    carry = {"h": torch.zeros(2, dtype=torch.bfloat16), "a/b": [torch.zeros(0)]}

    def loss_fn(model, batch):
        return model(batch).float().mean()

    return fstep.make_step(model, loss_fn, transform, precision="fp16", carry=carry)


def stored_state():
    """Each leaf counts up from a number that depends on its path alone."""
    state = make_step().init()
    leaves, structure = fstep.tree.flatten(state)
    starts = [zlib.crc32(repr(path).encode()) % 100 for path in fstep.tree.paths(state)]
    values = [
        torch.arange(start, start + leaf.numel()).view(leaf.shape).to(leaf.dtype)
        for start, leaf in zip(starts, leaves, strict=True)
    ]
    return fstep.tree.unflatten(structure, values).replace(step=3)


def test_format_1_opens():
    before, checkpoints = contents(FIXTURE), fstep.Checkpointer(FIXTURE, best="loss")
    assert_same(checkpoints.resume(make_step().init()), stored_state())
    assert (checkpoints.best_step(), checkpoints.metrics()) == (3, METRICS)
    assert repr(checkpoints.extra()) == repr(EXTRA)
    assert contents(FIXTURE) == before


def test_what_is_written_as_format_1_is_format_1(tmp_path):
    with fstep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(stored_state(), METRICS, EXTRA)
    new, old = (json.loads((folder(d, 3) / "fstep.json").read_text()) for d in (tmp_path, FIXTURE))
    assert new.keys() == old.keys()
    for key in ("format", "step", "metrics", "leaves", "extra"):
        assert new[key] == old[key]
