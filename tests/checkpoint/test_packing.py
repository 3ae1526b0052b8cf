"""Many small leaves share a few arrays. The fixture has them in format 3: never write it again."""

import json
import math
from pathlib import Path

import pytest
import torch

import fstep
from fstep.checkpoint import orbax_io
from tests.checkpoint.common import assert_same, bits, folder, tiny

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format_3"
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64, torch.uint8]
SHAPES = [(), (3,), (2, 4), (0, 2), (1, 2, 1)]


def crowded():
    """Its carry has small leaves of every pairing of dtype and shape, and one large leaf."""
    carry = {"large": torch.zeros(2**16 + 1, dtype=torch.uint8)}
    for n in range(330):
        shape = SHAPES[n % 5]
        carry[f"n{n}"] = (torch.arange(math.prod(shape)) + n % 97).view(shape).to(DTYPES[n % 6])
    return tiny(3).replace(carry=carry)


def blank():
    return fstep.tree.map(torch.ones_like, crowded())


def manifest(directory):
    return json.loads((folder(directory, 3) / "fstep.json").read_text())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    with fstep.Checkpointer(tmp_path_factory.mktemp("packed")) as checkpoints:
        checkpoints.save(crowded(), {"loss": 0.5}, extra="note")
    return checkpoints.directory


def test_format_3_opens_and_is_what_is_written(saved):
    for directory in (FIXTURE, saved):
        checkpoints = fstep.Checkpointer(directory)
        assert_same(checkpoints.resume(blank()), crowded())
        assert (checkpoints.metrics(), checkpoints.extra()) == ({"loss": 0.5}, "note")
    new, old = manifest(saved), manifest(FIXTURE)
    assert (new.keys(), old["format"]) == (old.keys(), 3)
    for key in ("format", "step", "metrics", "leaves", "ranks"):
        assert new[key] == old[key]


def test_plain_orbax_reads_every_leaf_from_a_few_arrays(saved):
    ocp = orbax_io.import_orbax()
    arrays = ocp.load(folder(saved, 3) / "shard_0")
    packs = {f"packed/{str(dtype).removeprefix('torch.')}" for dtype in DTYPES}
    assert arrays.keys() == {"carry/large", *packs}
    leaves = manifest(saved)["leaves"]
    for name, tensor in crowded().carry.items():
        if name != "large" and tensor.numel():
            leaf = leaves[f"carry/{name}"]
            found = arrays[f"packed/{leaf['dtype']}"][leaf["offset"] :][: tensor.numel()]
            assert found.tobytes() == bits(tensor)


def test_a_wrong_leaf_is_named_and_spares_its_neighbours(tmp_path, monkeypatch):
    def write(path, arrays, real=orbax_io.write):
        arrays["packed/float32"][0] += 1
        real(path, arrays)

    monkeypatch.setattr(orbax_io, "write", write)
    with fstep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(crowded())
    assert_same(checkpoints.restore_partial(like=blank(), only="carry")[0].carry, crowded().carry)
    with pytest.raises(fstep.CheckpointError, match="params/w does not match its checksum"):
        checkpoints.restore(like=blank())
