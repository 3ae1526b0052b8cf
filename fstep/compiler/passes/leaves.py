"""Rolling the update into one loop over the leaves.

The update is the same arithmetic for every leaf. Left in the graph, it is traced, fused and
compiled once for each, which takes longer than the model does. This takes it out, as one loop body
for leaves of any size, to be run after the rest of the graph.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dynamo.source import ConstantSource
from torch._inductor.inductor_prims import force_stride_order
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from fstep.compiler.passes.alias_analysis import AliasAnalysis
from fstep.compiler.passes.elementwise import Chain, entry_of, final_chains, is_donation
from fstep.compiler.passes.nodes import PRODUCTS, lazy_module
from fstep.compiler.size_guards import SizeGuards

LARGE = 2**14  # Entries. A larger leaf is worth more than one thread.
FEWEST = 3  # For fewer leaves, a body takes longer to compile than it saves.


class Operand(NamedTuple):
    """All of a tensor, or its one `entry`. Positions count through the graph's inputs, what is
    left of its outputs, and those of each loop."""

    position: int
    strides: Sequence[int]
    entry: int | None


class Body:
    """A chain as a graph over vectors, whose first input is their length."""

    def __init__(self, chain: Chain, is_large: bool) -> None:
        self.is_large, self.outputs = is_large, len(chain.results)
        env: Any = ShapeEnv()
        hint, source = 2**20 if self.is_large else 2**10, ConstantSource("size")
        symbol = env.create_symbol(hint, source, DimDynamic.DYNAMIC)
        self._size = env.create_symintnode(symbol, hint=hint, source=source)
        graph, nodes = fx.Graph(), {}
        graph.placeholder("size").meta["val"] = self._size
        with FakeTensorMode(shape_env=env):
            for number, operand in enumerate(chain.operands):
                value = operand.meta["val"]
                shape = [self._size] if value.ndim else []
                nodes[operand] = graph.placeholder(f"operand{number}")
                nodes[operand].meta["val"] = torch.empty(shape, dtype=value.dtype, device="cpu")
        for node in chain.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), nodes.__getitem__)
            nodes[node] = graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
        graph.output([nodes[result] for result in chain.results])
        self.module = fx.GraphModule({}, graph)

    def admits(self, size: int) -> bool:
        """Whether all that compiling assumed about the length holds for this one."""
        return SizeGuards.of([self._size]).hold_for([size])


class Loop(NamedTuple):
    body: Body
    operands: Sequence[Operand]
    size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass
class Rolled:
    """`main` runs on the inputs at `reads`, then the loops. `outputs` are positions again."""

    main: fx.GraphModule
    reads: list[int] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)


def roll_leaves(
    module: fx.GraphModule, aliases: AliasAnalysis, threads: int, *, enabled: bool
) -> Rolled:
    """Works on a copy of the graph."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    rolled = Rolled(lazy_module(module, graph))
    alike: dict[Any, list[Chain]] = defaultdict(list)
    for chain in final_chains(graph, aliases) if enabled else ():
        alike[chain.signature(), threads > 1 and chain.size >= LARGE].append(chain)
    groups = {key: chains for key, chains in alike.items() if len(chains) >= FEWEST}
    chains = [chain for group in groups.values() for chain in group]

    inputs, end = graph.find_nodes(op="placeholder"), graph.output_node()
    returned: Any = end.args[0]
    looped = [result for chain in chains for result in chain.results]
    moved = set(looped)
    kept = [node for node in returned if node not in moved]
    positions = {node: position for position, node in enumerate([*inputs, *kept])}
    given = {storage for node in inputs for storage in aliases.of(node)}
    exported: dict[fx.Node, int] = {}
    first_write = next((node for node in graph.nodes if is_donation(node, aliases)), end)

    def operand(node: fx.Node) -> Operand:
        is_scalar = not node.meta["val"].ndim
        if node.op == "placeholder" and not is_scalar:
            return Operand(positions[node], node.meta["val"].stride(), None)
        source, entry = entry_of(node) if is_scalar else (node, None)
        strides = source.meta["val"].stride()
        if source not in exported:
            exported[source] = len(inputs) + len(kept)
            with graph.inserting_before(first_write):
                if not given.isdisjoint(aliases.of(source)):  # The graph may go on to overwrite it.
                    kept.append(graph.call_function(torch.ops.aten.clone.default, (source,)))
                elif source.target in PRODUCTS:  # Inductor has no choice of its strides.
                    kept.append(source)
                else:
                    kept.append(graph.call_function(force_stride_order, (source, strides)))
        return Operand(exported[source], strides, entry)

    for (_, is_large), group in groups.items():
        body = Body(group[0], is_large)
        for chain in group:
            leaf, operands = chain.nodes[0].meta["val"], list(map(operand, chain.operands))
            rolled.loops.append(Loop(body, operands, chain.size, tuple(leaf.shape), leaf.stride()))
    positions |= {node: len(inputs) + len(kept) + i for i, node in enumerate(looped)}
    rolled.outputs = [positions[node] for node in returned]

    end.args = (kept,)
    for node in (node for chain in chains for node in reversed(chain.nodes)):
        graph.erase_node(node)
    graph.eliminate_dead_code()
    unused = {node for node in inputs if not node.users and isinstance(node.meta["val"], Tensor)}
    rolled.reads = [position for position, node in enumerate(inputs) if node not in unused]
    for node in unused:
        graph.erase_node(node)
    return rolled
