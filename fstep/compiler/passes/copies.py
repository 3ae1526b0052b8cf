"""Dropping defensive copies.

A step copies its weights, buffers and batch in case the model writes into them. Here it is known
whether it does. And the backward pass undoes each view with another, such as a transpose of a
transpose.
"""

from typing import Any

import torch
from torch import fx

from fstep.compiler.passes.alias_analysis import AliasAnalysis, same_metadata
from fstep.compiler.passes.nodes import decides_a_size, is_symbolic

aten = torch.ops.aten

_RESHAPES = (
    *(aten.t.default, aten.transpose.int, aten.permute.default),
    *(aten.view.default, aten._unsafe_view.default),
)


def drop_needless_copies(graph: fx.Graph, aliases: AliasAnalysis) -> None:
    for node in [node for node in graph.nodes if not decides_a_size(node)]:
        if node.target in (aten.detach.default, aten.alias.default):
            is_needless = aliases.is_constant(node)
        elif node.target is aten.clone.default and _holds_nothing_else(node.args[0]):
            is_needless = aliases.is_constant(node) and aliases.is_constant(node.args[0])
        else:
            _undo_views(node, aliases)
            continue
        if is_needless and same_metadata(node, node.args[0]):
            aliases.replace(node, by=node.args[0])


def _holds_nothing_else(node: fx.Node) -> bool:
    """Whether using it in place of a copy keeps no more memory alive, such as a gathered weight."""
    value = node.meta["val"]
    if node.op == "placeholder":
        return True
    is_in_update = node.meta.get("is_update", False) and not is_symbolic(node)
    return is_in_update and value.untyped_storage().nbytes() == value.nbytes


def _undo_views(node: fx.Node, aliases: AliasAnalysis) -> None:
    source: Any = node
    while source.target in _RESHAPES:
        source = source.args[0]
        if same_metadata(node, source) and aliases.is_constant(node):
            aliases.replace(node, by=source)
            return
