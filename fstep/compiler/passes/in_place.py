"""Functionalizing in-place updates.

An update may work in place on its own copies, as `torch.optim` does. Where nothing else sees those,
each step can give a new tensor, and the update is elementwise arithmetic like any other.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx

from fstep.compiler.ops import written_arguments
from fstep.compiler.passes.alias_analysis import AliasAnalysis, is_operation, same_metadata
from fstep.compiler.passes.nodes import insert, is_symbolic

aten = torch.ops.aten


def undo_in_place(graph: fx.Graph, aliases: AliasAnalysis) -> None:
    holders: dict[Any, list[fx.Node]] = defaultdict(list)
    writers: dict[Any, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        for storage in aliases.of(node):
            holders[storage].append(node)
        written = (
            written_arguments(node.target, node.args, node.kwargs) if is_operation(node) else []
        )
        for storage in (storage for target in written for storage in aliases.of(target)):
            writers[storage].append(node)
    for storage, chain in writers.items():
        first, *rest = holders[storage]  # A view that is taken early would be among the first.
        is_fresh = is_operation(first) and isinstance(first.meta["val"], Tensor)
        if is_fresh and rest[: len(chain)] == chain and all(map(_follows, chain, [first, *chain])):
            _rewrite(graph, aliases, chain)


def _follows(node: fx.Node, previous: fx.Node) -> bool:
    """Whether it is an elementwise write into the value before it, which nothing reads later."""
    time = node.meta["time"]
    is_last_use = all(user.meta.get("time", time) <= time for user in previous.users)
    return node.args[0] is previous and is_last_use and _out_of_place(node) is not None


def _out_of_place(node: fx.Node) -> Any:
    op: Any = node.target
    if op is aten.copy_.default:
        return aten.copy.default
    family = getattr(aten, op.overloadpacket.__name__.removesuffix("_"), None)
    plain = getattr(family, op._overloadname, None)
    is_pointwise = plain is not None and plain is not op and torch.Tag.pointwise in plain.tags
    return plain if is_pointwise and not is_symbolic(node) else None


def _rewrite(graph: fx.Graph, aliases: AliasAnalysis, chain: list[fx.Node]) -> None:
    for node in chain:
        with graph.inserting_before(node):
            new = insert(graph, _out_of_place(node), *node.args, **node.kwargs)
            if not same_metadata(new, node):
                new = insert(graph, aten.copy.default, node.args[0], new)
        new.meta |= {key: node.meta[key] for key in ("time", "is_update")}
        if node is chain[-1]:
            aliases.replace(node, by=new)  # Later views of it have the old storage.
        else:
            node.replace_all_uses_with(new)
            graph.erase_node(node)
