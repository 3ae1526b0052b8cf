"""Parting a graph into the host's work and the device's.

The step count, the seeds and Python floats are on the CPU. They are worked out before each run,
and what the device needs of them is uploaded. So its part can be a CUDA graph, which repeats
kernels and nothing else.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fstep.compiler.barrier import barrier
from fstep.compiler.passes.alias_analysis import AliasAnalysis, is_operation
from fstep.compiler.passes.elementwise import is_donation
from fstep.compiler.passes.nodes import insert, is_symbolic, subgraph, tensors_of
from fstep.compiler.rng import opaque
from fstep.core.ordering import OPTIMIZATION_BARRIER

aten = torch.ops.aten

# Besides the elementwise ones: operations that would copy a CPU tensor to the device themselves.
_TAKE_CPU_TENSORS = {
    *(aten._to_copy, aten.copy, aten.copy_, aten.fill, aten.fill_, aten.masked_fill),
    *(aten.masked_fill_, aten.index, aten.index_put, aten.index_put_, aten.floor_divide, aten.rsub),
}


@dataclass(frozen=True)
class HostDeviceSplit:
    """A graph as two: the host's and the device's.

    Positions count through the inputs, the host's results, and the device's.

    Attributes:
        host: Takes all of the inputs, and overwrites none.
        remote: Takes the values at `feeds`, and writes into those at `written`.
        uploads: The feeds that go to the device first, by their places in `feeds`.
        generators: Likewise, those that are states of the device's generator.
        host_writes: Each donated input on the host, and where its new value is.
        gradients: How many of `remote`'s last outputs are gradients, which only a check looks at.
        obstacle: Why `remote` cannot be a CUDA graph, if so.
    """

    device: torch.device
    host: fx.GraphModule
    remote: fx.GraphModule
    feeds: Sequence[int]
    uploads: Sequence[int]
    generators: Sequence[int]
    written: frozenset[int]
    host_writes: dict[int, int]
    outputs: Sequence[int]
    gradients: int
    obstacle: str | None


def can_split(graph: fx.Graph) -> bool:
    """Whether the graph uses one accelerator, and needs no barrier for indices on the host."""
    barriers = graph.find_nodes(op="call_function", target=barrier)
    return len(accelerators_in(graph)) == 1 and all(node.args[1] is None for node in barriers)


def accelerators_in(graph: fx.Graph) -> set[torch.device]:
    return {x.device for node in graph.nodes for x in tensors_of(node) if not x.is_cpu}


def split(module: fx.GraphModule, aliases: AliasAnalysis) -> HostDeviceSplit:
    """Changes the graph."""
    graph = module.graph
    (device,) = accelerators_in(graph)
    gradients = _remove_barriers(graph, aliases)
    inputs = graph.find_nodes(op="placeholder")
    returned: Any = graph.output_node().args[0]
    remote = _remote_nodes(graph, aliases)
    gradients = gradients if remote.issuperset(gradients) else []
    uploads = _add_uploads(graph, remote, device)

    copies = [node for node in graph.nodes if is_donation(node, aliases)]
    host_writes: Any = {node.args[0]: node.args[1] for node in copies if node not in remote}
    work = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    remote_work = [node for node in work if node in remote]
    needed = dict.fromkeys(source for node in remote_work for source in node.all_input_nodes)
    feeds = [node for node in needed if node not in remote or node.op == "placeholder"]
    sources = [uploads.get(node, node) for node in feeds]
    made = dict.fromkeys([*sources, *returned, *host_writes.values()])
    on_host = [node for node in made if node.op != "placeholder" and node not in remote]
    on_device = [node for node in made if node.op != "placeholder" and node in remote]
    at = {node: position for position, node in enumerate([*inputs, *on_host, *on_device])}
    host_work = [n for n in work if n not in remote and n not in uploads and n not in copies]
    donated = {node.args[0] for node in copies if node in remote}
    draws = [node for node in remote_work if node.target is opaque.draw]
    generators = {state for node in draws for state in node.args[0][1:]}
    return HostDeviceSplit(
        device,
        subgraph(module, inputs, host_work, on_host),
        remote_module := subgraph(module, feeds, remote_work, [*on_device, *gradients]),
        [at[node] for node in sources],
        [place for place, node in enumerate(feeds) if node in uploads],
        [place for place, node in enumerate(feeds) if node in generators],
        frozenset(i for i, n in enumerate(feeds) if n in donated or not aliases.is_constant(n)),
        {at[old]: at[new] for old, new in host_writes.items()},
        [at[node] for node in returned],
        len(gradients),
        _obstacle(remote_module.graph),
    )


def _remove_barriers(graph: fx.Graph, aliases: AliasAnalysis) -> list[fx.Node]:
    """This back end makes the writes after all else by itself. Returns the gradients."""
    gradients: Any = []
    given = {storage for node in graph.find_nodes(op="placeholder") for storage in aliases.of(node)}
    for node in graph.find_nodes(op="call_function", target=barrier):
        gradients = list(node.args[0])
        end: Any = graph.output_node()
        end.update_arg(0, [output for output in end.args[0] if output is not node])
        for user in list(node.users):
            value: Any = user.args[1]  # Of `logical_and(barrier, x)` or `where(barrier, x, old)`.
            if not given.isdisjoint(aliases.of(value)):  # It may be overwritten before it is read.
                with graph.inserting_before(user):
                    value = insert(graph, aten.clone.default, value)
            user.replace_all_uses_with(value)
            graph.erase_node(user)
        graph.erase_node(node)
    return gradients


def _remote_nodes(graph: fx.Graph, aliases: AliasAnalysis) -> set[fx.Node]:
    """The host keeps what is on the CPU, depends on nothing else, and is never changed."""
    remote: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op != "output" and (
            not all(tensor.is_cpu for tensor in tensors_of(node))
            or not remote.isdisjoint(node.all_input_nodes)
            or not aliases.is_constant(node)
            or is_symbolic(node)
            or node.target is OPTIMIZATION_BARRIER
        ):
            remote.add(node)
    return remote


def _add_uploads(
    graph: fx.Graph, remote: set[fx.Node], device: torch.device
) -> dict[fx.Node, fx.Node]:
    """Give device operations copies of the host's values. Returns the value of each copy."""

    @functools.cache
    def copy_of(value: fx.Node) -> fx.Node:
        with graph.inserting_before(graph.output_node()):
            copy = insert(graph, aten._to_copy.default, value, device=device)
        uploads[copy] = value
        return copy

    uploads: dict[fx.Node, fx.Node] = {}
    for node in [node for node in graph.nodes if node in remote and _takes_cpu_tensors(node)]:
        for source in node.all_input_nodes:
            if source not in remote and tensors_of(source):
                node.replace_input_with(source, copy_of(source))
    return uploads


def _takes_cpu_tensors(node: fx.Node) -> bool:
    op: Any = node.target
    if not is_operation(node) or any(tensor.is_cpu for tensor in tensors_of(node)):
        return False
    return torch.Tag.pointwise in op.tags or op.overloadpacket in _TAKE_CPU_TENSORS


def _obstacle(graph: fx.Graph) -> str | None:
    for node in graph.nodes:
        if is_symbolic(node):
            return "a shape or a number in it is not known in advance"
        if any(tensor.is_cpu for tensor in tensors_of(node)) and not _is_for_draws(node):
            return "it needs the host between two of its kernels"
        if node.op == "placeholder" and any(map(_is_expanded, tensors_of(node))):
            return "one of its inputs is expanded or sliced, and not contiguous"
    return None


def _is_for_draws(node: fx.Node) -> bool:
    """Whether it only hands a generator's state on, which is done once, during the capture."""
    is_state = [tensor.dtype for tensor in tensors_of(node)] == [torch.uint8]
    readers = {user.target for user in node.users}
    return node.target is opaque.draw or (is_state and readers <= {opaque.draw, opaque.offset_of})


def _is_expanded(tensor: torch.Tensor) -> bool:
    """A copy of such a tensor has other strides than those that were compiled for."""
    return torch.empty_like(tensor).stride() != tensor.stride()
