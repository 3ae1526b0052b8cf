"""One operation for a stack of scalars.

A step stacks a scalar of each leaf, such as its norm. Inductor would write code for each.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, fx

from fstep.compiler.ops import argument
from fstep.compiler.passes.alias_analysis import AliasAnalysis, same_metadata
from fstep.compiler.passes.nodes import insert
from fstep.core.operations import define

aten = torch.ops.aten

FEWEST = 4


def gather_stacks(graph: fx.Graph, aliases: AliasAnalysis) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.stack.default):
        scalars, value = node.args[0], node.meta["val"]
        dtypes = {scalar.meta["val"].dtype for scalar in scalars}
        if not (value.is_cpu and value.ndim == 1 and len(scalars) >= FEWEST and len(dtypes) == 1):
            continue
        if all(_is_plain_norm(scalar, aliases) for scalar in scalars):
            node.target, node.args, node.kwargs = _norms, ([s.args[0] for s in scalars],), {}
            _mask_afterwards(node, aliases)
        elif all(scalar.op == "placeholder" for scalar in scalars):
            node.target, node.args, node.kwargs = _stack, (scalars,), {}
        elif (vector := _unbound(scalars, aliases)) is not None:
            node.target, node.args, node.kwargs = aten.clone.default, (vector,), {}


def _unbound(scalars: Any, aliases: AliasAnalysis) -> fx.Node | None:
    """The vector whose entries these are copies of, as the norms of split leaves are."""
    items = [x.args[0] if x.target is aten.clone.default else x for x in scalars]
    source = items[0].args[0] if items[0].target is operator.getitem else None
    if source is None or source.target is not aten.unbind.int:
        return None
    in_order = [(source, index) for index in range(len(source.meta["val"]))]
    is_whole = [x.args for x in items if x.target is operator.getitem] == in_order
    is_sound = len(items) == len(in_order) and all(map(aliases.is_constant, [source, *scalars]))
    return source.args[0] if is_whole and is_sound else None


def _mask_afterwards(norms: Any, aliases: AliasAnalysis) -> None:
    """A step zeroes the gradients of an empty batch. To zero their norms spares a copy of each."""
    tensors, graph = norms.args[0], norms.graph
    if not all(_is_masked(x, aliases) and x.args[0] is tensors[0].args[0] for x in tensors):
        return
    with graph.inserting_before(norms):
        unmasked = insert(graph, _norms, [x.args[2] for x in tensors])
    norms.target, norms.args = aten.where.self, (*tensors[0].args[:2], unmasked)


def _is_masked(node: Any, aliases: AliasAnalysis) -> bool:
    """Whether it is `where(flag, 0, x)` for a 0-d flag."""
    if node.target is not aten.where.self or not same_metadata(node, node.args[2]):
        return False
    flag, zero, _ = node.args
    is_zero = zero.target is aten.scalar_tensor.default and zero.args == (0,)
    is_constant = all(map(aliases.is_constant, [node, *node.all_input_nodes]))
    return is_zero and is_constant and not flag.meta["val"].ndim


def _is_plain_norm(node: fx.Node, aliases: AliasAnalysis) -> bool:
    if node.target is not aten.linalg_vector_norm.default:
        return False
    get = functools.partial(argument, node.target, node.args, node.kwargs)
    tensor, order, dim = get("self"), get("ord"), get("dim")
    is_same_dtype = tensor.meta["val"].dtype == node.meta["val"].dtype
    is_final = aliases.is_constant(node) and aliases.is_final(tensor, node)
    return order == 2 and dim is None and is_same_dtype and is_final


def _fake(tensors: list[Tensor]) -> Tensor:
    return tensors[0].new_empty(len(tensors))


_norms = define(
    "norms(Tensor[] tensors) -> Tensor", lambda xs: torch.stack(torch._foreach_norm(xs)), _fake
)
_stack = define("stack(Tensor[] scalars) -> Tensor", torch.stack, _fake)
