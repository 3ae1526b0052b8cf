"""Compiling and running the parts of a device's graph."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import fx

from fstep.compiler import barrier
from fstep.compiler.ops import Kernels
from fstep.compiler.passes.alias_analysis import AliasAnalysis
from fstep.compiler.passes.nodes import subgraph

from .multi_tensor.launcher import MultiTensor
from .partition import partition


class _PartCall(NamedTuple):
    """`reads`, `gives` and `frees` are positions among the values of a run."""

    kernels: Kernels
    reads: list[int]
    gives: list[int]
    frees: list[int]


class Parts:
    """A device's graph, compiled part by part.

    Called like compiled code. Inputs are overwritten only after all else has been allocated.

    Args:
        gradients: How many of the graph's last outputs are only for the barrier's observer.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        aliases: AliasAnalysis,
        device: torch.device,
        compile_model: Callable[[fx.GraphModule], Kernels],
        *,
        multi_tensor: bool,
        gradients: int = 0,
    ) -> None:
        graph = module.graph
        at = {node: position for position, node in enumerate(graph.find_nodes(op="placeholder"))}
        returned: Any = graph.output_node().args[0]
        parts = partition(graph, aliases, device if multi_tensor else None)
        needs = [_needed_by(part.nodes) for part in parts]
        homes = {node: number for number, part in enumerate(parts) for node in part.nodes}
        count = len(returned) - gradients
        observed = set(returned[count:])
        self._calls = []
        self._room = -len(at)
        for number, (kind, nodes) in enumerate(parts):
            later = {*returned[:count], *itertools.chain(*needs[number + 1 :])}
            inputs = needs[number]
            outputs = [
                node
                for node in nodes
                if (node in later or node in observed) and homes[node] == number
            ]
            submodule = subgraph(module, inputs, nodes, outputs)
            if kind == "multi_tensor":
                kernels: Kernels = MultiTensor(submodule.graph, aliases, device)
            else:
                kernels = compile_model(submodule) if kind == "inductor" else _eagerly(submodule)
            at |= {node: len(at) + i for i, node in enumerate(outputs)}
            reads, gives = [at[node] for node in inputs], [at[node] for node in outputs]
            frees = [at[node] for node in inputs if node not in later]
            self._calls.append(_PartCall(kernels, reads, gives, frees))
        self._room += len(at)
        ends = [at[node] for node in returned]
        self._outputs, self._gradients = ends[:count], ends[count:]

    def __call__(self, inputs: list[Any]) -> list[Any]:
        values: list[Any] = [*inputs, *[None] * self._room]
        observer = barrier.progress.observer
        kept = frozenset(() if observer is None else self._gradients)
        for kernels, reads, gives, frees in self._calls:
            arguments = list(map(values.__getitem__, reads))
            for position in set(frees) - kept if kept else frees:
                values[position] = None
            for position, result in zip(gives, kernels(arguments), strict=True):
                values[position] = result
        if observer is not None:
            observer(list(map(values.__getitem__, self._gradients)))
        return list(map(values.__getitem__, self._outputs))

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Around a CUDA graph's capture of a call."""
        with ExitStack() as stack:
            for call in self._calls:
                if isinstance(call.kernels, MultiTensor):
                    stack.enter_context(call.kernels.capturing())
            yield


def _needed_by(nodes: Any) -> list[fx.Node]:
    inside = set(nodes)
    sources = (source for node in nodes for source in node.all_input_nodes)
    return list(dict.fromkeys(source for source in sources if source not in inside))


def _eagerly(module: fx.GraphModule) -> Kernels:
    writes = bool(module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default))

    def run(inputs: list[Any]) -> Any:
        barrier.progress.has_passed |= writes
        return module.forward(*inputs)

    return run
