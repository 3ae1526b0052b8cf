"""Common subexpression elimination.

Transforms know nothing of each other, so a guard and a clip both take the gradients' norm. And for
a buffer that the model left alone, commit chooses between a value and itself.
"""

from typing import Any

import torch
from torch import fx

from fstep.compiler.passes.alias_analysis import AliasAnalysis, is_operation, same_metadata
from fstep.compiler.passes.nodes import decides_a_size
from fstep.core.ordering import OPTIMIZATION_BARRIER

aten = torch.ops.aten


def merge_duplicates(graph: fx.Graph, aliases: AliasAnalysis) -> None:
    first: dict[tuple[Any, str], fx.Node] = {}
    for node in list(graph.nodes):
        if node.target is OPTIMIZATION_BARRIER:
            first.clear()
        if not _is_pure(node, aliases):
            continue
        if node.target is aten.where.self and node.args[1] is node.args[2]:
            if same_metadata(node, node.args[1]):
                aliases.replace(node, by=node.args[1])
            continue
        # Node names are unique, and `repr` tells 1 from 1.0 and 0.0 from -0.0, as `==` does not.
        earlier = first.setdefault((node.target, repr((node.args, node.kwargs))), node)
        if earlier is not node:
            aliases.replace(node, by=earlier)


def _is_pure(node: fx.Node, aliases: AliasAnalysis) -> bool:
    op: Any = node.target
    if not is_operation(node) or op.namespace != "aten" or "empty" in op.name():
        return False
    # One whose result has a size that depends on data defines a symbol, and has to stay.
    if not aliases.of(node) or node.meta.get("unbacked_bindings") or decides_a_size(node):
        return False
    sources = node.all_input_nodes
    return aliases.is_constant(node) and all(aliases.is_final(x, node) for x in sources)
