"""Hoisting scalar arithmetic out of loops.

Inductor inlines cheap operations into their users, so it would compute a rate, a clip factor and
two powers again for every few elements of every leaf. This has each computed once.
"""

import functools

import torch
from torch import Tensor, fx

from fstep.compiler.passes.nodes import is_pointwise
from fstep.core.operations import define

aten = torch.ops.aten


def hoist_scalars(graph: fx.Graph) -> None:
    store = functools.cache(stored_copy)
    for node in list(graph.nodes):
        if _is_scalar(node) or not is_pointwise(node):
            continue
        for scalar in filter(_is_scalar, node.all_input_nodes):
            # One of a vector of coefficients: store the vector, which takes a single loop.
            is_entry = scalar.target is aten.select.int and not scalar.meta["val"].ndim
            reader, source = (scalar, scalar.args[0]) if is_entry else (node, scalar)
            if source.target is stored or not source.all_input_nodes:
                continue
            reader.replace_input_with(source, store(source))


def stored_copy(node: fx.Node) -> fx.Node:
    """A new node with the same value, which Inductor computes once and does not inline."""
    with node.graph.inserting_after(node):
        copy = node.graph.call_function(stored, (node,))
    copy.meta["val"] = node.meta["val"]
    return copy


def _is_scalar(node: fx.Node) -> bool:
    """In a sweep, a scalar has a row for each member."""
    value = node.meta.get("val")
    if not (isinstance(value, Tensor) and value.is_cpu and value.ndim != 1):
        return False
    return all(type(size) is int and size == 1 for size in value.shape[1:])


# The Inductor back end lowers it to a store.
stored = define("stored(Tensor(a) self) -> Tensor(a)", aten.alias.default, aten.alias.default)
