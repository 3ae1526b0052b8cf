import tempfile
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import fstep
from tests.parallel.common import SHARDS, everyones
from tests.parallel.ranks import mesh_of, on_ranks
from tests.step.test_pretrained import all_tensors, held, on_meta, step_of
from tests.support import assert_same, mlp


def shared_folder():
    own = tempfile.TemporaryDirectory()
    return own, Path(everyones(own.name)[0])


def wide():
    model = nn.Sequential(nn.Linear(2000, 301), nn.Linear(301, 4), nn.Linear(4, 1), nn.Linear(1, 7))
    model[0].requires_grad_(False)
    return model


@on_ranks(3)
def test_each_rank_reads_its_rows_and_the_export_is_whole():
    (keep, folder), real, model = shared_folder(), wide(), on_meta(wide)
    if dist.get_rank() == 0:
        save_file(real.state_dict(), folder / "model.safetensors")
    dist.barrier()
    options = {"weights": folder / "model.safetensors", "new": "3.*"}
    expected = step_of(model).init(5, **options)
    assert torch.equal(expected.frozen["0.weight"], real[0].weight)
    for shard in SHARDS:
        step = step_of(model, mesh=mesh_of(), shard=shard)
        assert_same(fstep.unshard(step.init(5 + dist.get_rank(), **options)), expected)
    before = psutil.Process().io_counters().read_chars
    state = step.init(5, **options)
    read = psutil.Process().io_counters().read_chars - before
    assert 0.3 < read / real[0].weight.nbytes < 0.4
    fstep.save_safetensors(model, state, folder / "out")
    assert_same(held(step_of(model).init(weights=folder / "out")), held(expected))
    dist.barrier()
    keep.cleanup()


@on_ranks(3)
def test_what_goes_wrong_on_one_rank_is_raised_on_all():
    real, is_odd = mlp(), dist.get_rank() == 1
    step, tensors = step_of(on_meta(mlp), mesh=mesh_of(), shard="params"), all_tensors(real)
    with pytest.raises(ValueError, match=r"no place for stray"):
        step.init(weights=tensors | ({"stray": torch.ones(1)} if is_odd else {}))
    with pytest.raises(ValueError, match=r"Ranks 0 and 1 were given other weights: see 0\.weight"):
        step.init(weights={key: x + is_odd for key, x in tensors.items()})
    with pytest.raises(FileNotFoundError, match="absent"):
        step.init(weights=Path("absent") if is_odd else tensors)
    state = step.init(weights=tensors)
    with pytest.raises(OSError, match=r"test_pretrained\.py"):
        fstep.save_safetensors(real, state, __file__)
