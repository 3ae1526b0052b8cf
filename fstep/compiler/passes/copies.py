"""Dropping defensive copies.

A step copies its weights, buffers and batch in case the model writes into them. Here it is known
whether it does.
"""

import torch
from torch import fx

from fstep.compiler.passes.alias_analysis import AliasAnalysis, same_metadata

aten = torch.ops.aten


def drop_needless_copies(graph: fx.Graph, aliases: AliasAnalysis) -> None:
    for node in list(graph.nodes):
        if node.target in (aten.detach.default, aten.alias.default):
            is_needless = aliases.is_constant(node)
        elif node.target is aten.clone.default and node.args[0].op == "placeholder":
            is_needless = aliases.is_constant(node) and aliases.is_constant(node.args[0])
        else:
            continue
        if is_needless and same_metadata(node, node.args[0]):
            aliases.replace(node, by=node.args[0])
