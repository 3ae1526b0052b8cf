"""Turning views into reshapes.

Where eager code reshapes, a trace records a view if the strides allow one. Inductor decomposes some
operations into others with different strides, and the view is then impossible.
"""

import torch
from torch import fx

from fstep.compiler.passes.alias_analysis import AliasAnalysis

aten = torch.ops.aten


def relax_views(graph: fx.Graph, aliases: AliasAnalysis) -> None:
    for node in graph.nodes:
        is_view = node.target in (aten.view.default, aten._unsafe_view.default)
        if is_view and aliases.is_constant(node):
            node.target = aten.reshape.default
