"""Ranks pack their own rows of many small leaves, and any number reads them."""

import json

import torch
import torch.distributed as dist

import fstep
from tests.parallel.ranks import mesh_of
from tests.support import assert_same

WEIGHTS = {f"w{n}": torch.arange(10.0).view(5, 2) + 10 * n for n in range(260)}


def state_of(scale):
    model = {name: scale * weight for name, weight in WEIGHTS.items()}
    mesh = mesh_of() if dist.is_initialized() else None
    return fstep.make_step(model, lambda m, _: 0, fstep.sgd(), mesh=mesh, shard="params").init()


def write(directory):
    with fstep.Checkpointer(directory) as checkpoints:
        checkpoints.save(state_of(1))


def read(directory):
    state = fstep.Checkpointer(directory).resume(state_of(0))
    assert_same(dict(fstep.unshard(state.params)), WEIGHTS)


def test_two_ranks_write_and_one_or_three_read(ranks, tmp_path):
    ranks(2).run(write, tmp_path)
    leaves = json.loads(next(tmp_path.glob("*/fstep.json")).read_text())["leaves"]
    assert [len(piece) for piece in leaves["params/w7"]["pieces"]] == [5, 5]
    read(tmp_path)
    ranks(3).run(read, tmp_path)
