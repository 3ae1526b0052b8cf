"""The number of graphs in a torch_geometric batch, which pooling reads off a tensor.

`global_mean_pool(x, batch.batch)` sizes its result by `int(batch.batch.max()) + 1`. That is the
number of graphs unless the last has no node, so the trace assumes it and the graph checks it.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fstep.compiler.capture.bounds import Bounds
from fstep.core import geometric, nest

# By a tensor's id: the tensor, which keeps that id taken, and its largest entry.
Maxima = dict[int, tuple[Tensor, int]]


def known_graph_counts(batch: Any, bounds: Bounds) -> AbstractContextManager[Any]:
    """A context in which the pooling of this traced batch needs no tensor's value."""
    maxima: Maxima = {}

    def visit(node: Any) -> None:
        for index in geometric.batch_vectors(node) if geometric.is_batch(node) else ():
            if index.is_cpu:  # On an accelerator, a failed check would kill the context.
                maxima[id(index)] = index, node.num_graphs - 1
        for child in (nest.children(node) or {}).values():
            visit(child)

    visit(batch)
    return _KnownMaxima(maxima, bounds) if maxima else nullcontext()


class _KnownMaxima(TorchFunctionMode):
    def __init__(self, maxima: Maxima, bounds: Bounds) -> None:
        super().__init__()
        self._maxima = maxima
        self._bounds = bounds

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        known = self._maxima.get(id(args[0])) if len(args) == 1 and not kwargs else None
        if known and function in (Tensor.__int__, Tensor.item) and args[0].ndim == 0:
            self._bounds.checks.append(args[0] == known[1])
            return int(known[1])
        result = function(*args, **kwargs or {})
        if known and function in (Tensor.clone, Tensor.max, torch.max):
            self._maxima[id(result)] = result, known[1]
        return result
