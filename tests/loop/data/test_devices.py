from collections import UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import fstep

Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Target:
    boxes: object
    name: str


class Graph:
    def __init__(self, nodes):
        self.nodes = nodes

    def to(self, device):
        return Graph(self.nodes.to(device))


def test_any_nest_is_moved_into_fresh_containers_of_its_own_kinds():
    one = torch.ones(2)
    batch = {
        "pair": Pair(one, [Target(np.ones((2, 4)), "a.png"), None]),
        "tokens": UserDict(ids=one),
        "graph": Graph(one),
        "count": 3,
    }
    moved = fstep.to_device(batch, "meta")
    target = moved["pair"].second[0]
    assert moved["pair"].first.is_meta
    assert (target.boxes.is_meta, target.boxes.dtype, target.name) == (True, torch.float64, "a.png")
    assert (type(moved["tokens"]), moved["tokens"]["ids"].is_meta) == (UserDict, True)
    assert moved["graph"].nodes.is_meta
    assert (moved["count"], moved["pair"].second[1]) == (3, None)
    assert batch["tokens"]["ids"] is one
    assert isinstance(batch["pair"].second[0].boxes, np.ndarray)


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu():
    packed = pack_sequence([torch.ones(1, 2), torch.ones(3, 2)], enforce_sorted=False)
    moved = fstep.to_device([packed], "meta")[0]
    assert (moved.data.is_meta, moved.sorted_indices.is_meta) == (True, True)
    assert moved.batch_sizes.tolist() == [2, 1, 1]


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6).reshape(2, 3)[:, ::-1],
        np.broadcast_to(np.arange(3.0), (2, 3)),
        np.arange(4, dtype=">f4"),
        np.array([(1, 2.5), (3, 4.5)], dtype="u1,f4")["f1"],
        np.frombuffer(b"\x01\x02", np.uint8),
        np.array(2.5),
        np.zeros((0, 4)),
        np.array([True, False]),
        np.array([7], np.uint16),
        np.array([7], np.ulonglong),
        np.array([1j]),
    ],
    ids=lambda array: f"{array.dtype}{list(array.shape)}",
)
def test_awkward_arrays_become_tensors(array):
    tensor = fstep.to_device(array, "cpu")
    assert isinstance(tensor, torch.Tensor)
    assert (tensor.shape, tensor.tolist()) == (array.shape, array.tolist())


@pytest.mark.parametrize(
    "array",
    [
        np.array(["a", "b"]),
        np.array([{}, None]),
        np.array(["2020-01-01"], "datetime64[D]"),
        np.ma.masked_equal([1, 2], 2),
    ],
)
def test_arrays_that_no_tensor_can_hold_stay(array):
    assert fstep.to_device([array], "meta")[0] is array


@pytest.mark.gpu
def test_prefetched_batches_arrive_whole_on_the_gpu():
    source = ({"x": np.full(2**20, n, np.float32), "name": str(n)} for n in range(50))
    sums = [batch["x"].mean() for batch in fstep.prefetch(source, "cuda")]
    assert all(total.is_cuda for total in sums)
    assert torch.stack(sums).tolist() == list(range(50))
