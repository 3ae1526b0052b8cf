"""Parting a graph into the host's work and the device's.

A CUDA graph repeats kernels and nothing else. So the step count, the seed and Python floats are
worked out beside it at every call, and what the device needs of them is copied in.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from fstep.compiler.capture.draws import draw, draw_next, seed
from fstep.compiler.gate import gate
from fstep.compiler.passes.elementwise import is_donation
from fstep.compiler.passes.memory import Memory
from fstep.compiler.passes.nodes import insert, is_symbolic, tensors_of
from fstep.distributed.collectives import has_collectives

aten = torch.ops.aten


class Uncapturable(Exception):
    """The graph needs the host between two of its kernels."""


@dataclass(frozen=True)
class Split:
    """Positions count through the inputs, the host's results, and the device's.

    Attributes:
        host: Takes all of the inputs, and overwrites none that is donated.
        remote: Takes the values at `feeds`, on `device`, and writes into those at `written`.
        host_writes: Each donated input on the host, and where its new value is.
        generators: The states that the device draws from, if it does.
    """

    device: torch.device
    host: fx.GraphModule
    remote: fx.GraphModule
    feeds: Sequence[int]
    written: frozenset[int]
    host_writes: dict[int, int]
    generators: Sequence[int]
    outputs: Sequence[int]


def split(module: fx.GraphModule, memory: Memory) -> Split:
    if has_collectives(module.graph):
        raise Uncapturable("it has collectives")
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    inputs, returned = graph.find_nodes(op="placeholder"), graph.output_node().args[0]
    devices = {x.device for node in graph.nodes for x in tensors_of(node) if not x.is_cpu}
    if len(devices) != 1:
        raise Uncapturable("it does not run on exactly one accelerator")
    (device,) = devices
    states = _draw_in_order(graph, device)
    _free_gates(graph)
    remote = _remote_nodes(graph)
    if any(_is_expanded(node.meta["val"]) for node in inputs if node in remote):
        raise Uncapturable("one of its inputs is expanded or sliced, and not contiguous")

    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    copies = [node for node in copies if is_donation(node, memory)]
    host_writes = {node.args[0]: node.args[1] for node in copies if node not in remote}
    needed = (source for node in graph.nodes if node in remote for source in node.all_input_nodes)
    feeds = list(dict.fromkeys(n for n in needed if n not in remote or n.op == "placeholder"))
    if not all(node in remote or memory.is_constant(node) for node in feeds):
        raise Uncapturable("the host changes a tensor that the device reads")
    wanted = [*feeds, *returned, *host_writes.values(), *states]  # type: ignore[misc]
    made = [node for node in dict.fromkeys(wanted) if node.op != "placeholder"]
    on_host, on_device = [n for n in made if n not in remote], [n for n in made if n in remote]
    at = {node: position for position, node in enumerate([*inputs, *on_host, *on_device])}

    work = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    host_work = [node for node in work if node not in remote and node not in copies]
    remote_module = _part(module, feeds, [node for node in work if node in remote], on_device)
    for node in remote_module.graph.find_nodes(op="placeholder"):
        if node.meta["val"].is_cpu:
            with node.meta["val"].fake_mode:
                node.meta["val"] = torch.empty_like(node.meta["val"], device=device)
    donated = {node.args[0] for node in copies if node in remote}
    return Split(
        device,
        _part(module, inputs, host_work, on_host),
        remote_module,
        [at[node] for node in feeds],
        frozenset(at[node] for node in feeds if node in donated or not memory.is_constant(node)),
        {at[old]: at[new] for old, new in host_writes.items()},
        [at[node] for node in states],
        [at[node] for node in returned],  # type: ignore[union-attr]
    )


def _draw_in_order(graph: fx.Graph, device: torch.device) -> list[fx.Node]:
    """Let each draw go on from where the last left the generator. Returns its first states.

    A replay reads the generator once, so it can follow one sequence of draws and no more.
    """
    draws = graph.find_nodes(op="call_function", target=draw)
    if not draws:
        return []
    first = expected = list(draws[0].args[0])
    if first[0].args[0].target is not seed:
        raise Uncapturable("its draws do not start from a seed")
    with graph.inserting_before(draws[0]):
        turn = insert(graph, aten.zeros.default, [], device=device)
    for node in draws:
        states, tensors, sizes, name = node.args
        if list(states) != expected:
            raise Uncapturable("it rewinds the generator, or draws from several seeds")
        if any(value.is_cpu for value in node.meta["val"][len(states) :]):
            raise Uncapturable("it draws on the host")
        parts = sorted(node.users, key=lambda part: part.args[1])
        expected = [part for part in parts if part.args[1] < len(states)]
        with graph.inserting_before(node):
            new = insert(graph, draw_next, turn, tensors, sizes, name)
            turn = insert(graph, operator.getitem, new, 0)
        for part in parts[len(expected) :]:
            part.args = (new, part.args[1] - len(states) + 1)
    for node in reversed(draws):
        for part in list(node.users):
            graph.erase_node(part)
        graph.erase_node(node)
    return first


def _free_gates(graph: fx.Graph) -> None:
    """The host's writes come after the device's whole run, so they need no gate."""
    for node in graph.find_nodes(op="call_function", target=gate):
        if node.args[1] is not None:
            raise Uncapturable("it checks indices on the host")
        if node.args[2].type == "cpu":
            node.target, node.args = aten.ones.default, ([],)
            node.kwargs = {"dtype": torch.bool, "device": torch.device("cpu")}


def _remote_nodes(graph: fx.Graph) -> set[fx.Node]:
    remote: set[fx.Node] = set()
    for node in graph.nodes:
        if is_symbolic(node):
            raise Uncapturable("a shape or a number in it is not known in advance")
        is_there = not all(tensor.is_cpu for tensor in tensors_of(node))
        if node.op != "output" and (is_there or not remote.isdisjoint(node.all_input_nodes)):
            if tensors_of(node) and not is_there and node.target is not operator.getitem:
                raise Uncapturable("it copies a result to the host")
            remote.add(node)
    return remote


def _part(
    module: fx.GraphModule, inputs: list[fx.Node], work: list[fx.Node], outputs: list[fx.Node]
) -> fx.GraphModule:
    graph, nodes = fx.Graph(), {}
    for node in inputs:
        nodes[node] = graph.placeholder(node.name)
        nodes[node].meta["val"] = node.meta["val"]
    for node in work:
        nodes[node] = graph.node_copy(node, nodes.__getitem__)
    graph.output([nodes[node] for node in outputs])
    return fx.GraphModule(module, graph)


def _is_expanded(tensor: Tensor) -> bool:
    """A copy of such a tensor has other strides than those that were compiled for."""
    return torch.empty_like(tensor).stride() != tensor.stride()
