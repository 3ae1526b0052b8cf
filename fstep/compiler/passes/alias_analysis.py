"""Which nodes of a graph share memory, and which of it is written."""

import math
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from fstep.compiler.ops import written_arguments
from fstep.compiler.passes.nodes import tensors_of


class AliasAnalysis:
    """The analysis of which nodes share memory. Passes replace nodes through it to keep it true."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._merged: dict[StorageWeakRef, StorageWeakRef] = {}
        self._last_write: dict[StorageWeakRef, float] = {}
        for time, node in enumerate(graph.nodes):
            self._note(node, time)

    def add(self, node: fx.Node, *, before: fx.Node) -> None:
        """Take in a new node that may write."""
        self._note(node, before.meta.get("time", math.inf) - 0.5)

    def _note(self, node: fx.Node, time: float) -> None:
        node.meta["time"] = time
        if is_operation(node):
            for written in written_arguments(node.target, node.args, node.kwargs):
                self._last_write |= dict.fromkeys(self.of(written), time)

    def of(self, node: fx.Node) -> list[StorageWeakRef]:
        """The storage of each tensor that the node gives."""
        storages = []
        for tensor in tensors_of(node):
            storage = StorageWeakRef(tensor.untyped_storage())
            while storage in self._merged:
                storage = self._merged[storage]
            storages.append(storage)
        return storages

    def is_constant(self, node: fx.Node) -> bool:
        """Whether the node's value is the same wherever in the graph it is read."""
        return self._last_write.keys().isdisjoint(self.of(node))

    def is_final(self, node: fx.Node, reader: fx.Node) -> bool:
        """Whether the value that `reader` sees is the node's last. Donation is not counted."""
        time = reader.meta.get("time", math.inf)  # Donation adds its nodes at the end.
        return all(self._last_write.get(storage, -1) < time for storage in self.of(node))

    def replace(self, node: fx.Node, by: fx.Node) -> None:
        for old, new in zip(self.of(node), self.of(by), strict=True):
            if old != new:
                self._merged[old] = new
        node.replace_all_uses_with(by)
        self._graph.erase_node(node)


def is_operation(node: fx.Node) -> bool:
    return node.op == "call_function" and isinstance(node.target, torch._ops.OpOverload)


def same_metadata(a: Any, b: Any) -> bool:
    """Whether two nodes give tensors of one form. It puts no guard on a symbolic size."""
    x, y = a.meta["val"], b.meta["val"]
    return (x.dtype, x.device) == (y.dtype, y.device) and _geometry(x) == _geometry(y)


def _geometry(tensor: Tensor) -> str:
    return str((tensor.shape, tensor.stride()))
