"""What tests do on each rank. All ranks draw the same model and data, and take their own rows."""

import itertools
import zlib
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F

import fstep
from tests.parallel.ranks import mesh_of
from tests.support import assert_close, named, train

SHARDS = [None, "optimizer", "params"]
ROUTES = ["eager", "compiled"]


def small_buckets(size=2**12):
    """A context or a decorator, in which a tiny model is many buckets."""
    return mock.patch("fstep.distributed.buckets.BUCKET_BYTES", size)


def share(batch, sizes):
    """This rank's rows, where rank r gets `sizes[r]`."""
    edges = [0, *itertools.accumulate(sizes)]
    rank = dist.get_rank()
    return fstep.tree.map(lambda x: x[edges[rank] : edges[rank + 1]], batch)


def shares(data, sizes):
    return [share(batch, sizes) for batch in data]


def routed(step, route):
    return step if route == "eager" else fstep.compile(step, donate=True, fullgraph=True)


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_identical_on_all_ranks(tree):
    sums = {
        path: zlib.crc32(x.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
        for path, x in named(fstep.unshard(tree)).items()
    }
    assert all(own == sums for own in everyones(sums))


def numbers(metrics):
    return {k: float(m) for k, m in metrics.items() if not isinstance(m, fstep.Output)}


def assert_same_metrics(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(numbers(actual), numbers(expected), rtol=tolerance, atol=tolerance)
    assert {k: type(m) for k, m in actual.items()} == {k: type(m) for k, m in expected.items()}


def assert_like_one_process(step, data, sizes, route="eager", mesh=(), tolerance=1e-9, **options):
    """The step with a mesh on each rank's share, against the step as it is on whole batches."""
    meshed = routed(step.replace(mesh=mesh_of(*mesh), **options), route)
    state, expected = meshed.init(), step.init()
    for batch in data:
        state, metrics = meshed(state, share(batch, sizes))
        expected, wanted = step(expected, batch)
        assert_same_metrics(metrics, wanted, tolerance)
    assert_close(fstep.unshard(state), expected, tolerance)
    assert_identical_on_all_ranks(state)
    return state


def trained(step, data, sizes, route="eager"):
    step = routed(step, route)
    return train(step, shares(data, sizes))


def masked(model, batch):
    """A mean over the labels that are not 0, as over the tokens that are not padding."""
    total = F.cross_entropy(model(batch["x"]), batch["y"], ignore_index=0, reduction="sum")
    return fstep.Mean(total=total, count=(batch["y"] != 0).sum())
