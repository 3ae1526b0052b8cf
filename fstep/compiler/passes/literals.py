"""Inlining scalar literals.

`torch.tensor(0.0)` is traced as a copy of a stored tensor. As a number, it can be inlined.
"""

import torch
from torch import Tensor, fx

from fstep.compiler.passes.alias_analysis import AliasAnalysis

aten = torch.ops.aten


def inline_literals(graph: fx.Graph, aliases: AliasAnalysis) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        value = node.meta["val"]
        literal = getattr(graph.owning_module, node.args[0].target)
        if type(literal) is Tensor and literal.numel() == 1:
            node.target, node.args = aten.full.default, (list(value.shape), literal.item())
            node.kwargs = {"dtype": value.dtype, "device": value.device}
