"""`torch.cond`, `while_loop`, `scan`, `map` and `flex_attention`, as ordinary operations.

torch would keep their bodies as subgraphs, which neither the passes nor the back ends look into.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor, fx
from torch.fx.experimental import proxy_tensor

from fstep.compiler.capture.bounds import Bounds
from fstep.compiler.capture.real_values import is_draw, storages_of
from fstep.compiler.errors import NeedsValue, Untraceable
from fstep.compiler.ops import written_arguments
from fstep.compiler.passes.alias_analysis import is_operation
from fstep.core.internals import latest_node_number

aten = torch.ops.aten

Body = Callable[..., Any]


def expansion_of(function: Any, bounds: Bounds) -> Body | None:
    """What to trace in place of the function, if it is one of these operators."""
    if not isinstance(function, torch._ops.HigherOrderOperator):
        return None
    expansions: dict[str, Body] = {
        **{"cond": partial(_cond, bounds), "while_loop": _while_loop},
        **{"scan": _scan, "map_impl": _map, "flex_attention": _flex_attention},
    }
    return expansions.get(function.name())


def _cond(bounds: Bounds, pred: Any, if_true: Body, if_false: Body, operands: Any) -> Any:
    """Both sides run, as they do under `vmap`. So no value is read, and one graph serves."""
    if not isinstance(pred, Tensor):
        return (if_true if pred else if_false)(*operands)
    pred = pred.reshape(()).bool()
    true, structure = _side(bounds, pred, if_true, operands)
    false, other = _side(bounds, ~pred, if_false, operands)
    if structure != other or list(map(_form, true)) != list(map(_form, false)):
        raise NeedsValue("to choose between results of different shapes")
    pairs = zip(true, false, strict=True)
    return structure.unflatten(
        [torch.where(pred.to(a.device), a, b) if isinstance(a, Tensor) else a for a, b in pairs]
    )


def _side(bounds: Bounds, is_taken: Tensor, body: Body, operands: Any) -> tuple[list[Any], Any]:
    """Trace one side, such that it does no harm if it is not taken."""
    mode: Any = proxy_tensor.get_proxy_mode()
    nodes = mode.tracer.graph.nodes
    last, before = next(iter(reversed(nodes))), latest_node_number()
    with bounds.only_if(is_taken):
        results, structure = pytree.tree_flatten(body(*operands))
    if _has_effects([*itertools.takewhile(lambda node: node is not last, reversed(nodes))]):
        raise NeedsValue("to choose a side that draws, writes or may raise")

    def without_nans(grads: Sequence[Any], _: Any) -> tuple[Any, ...]:
        """Its cotangent is zero then, but zero times an infinite slope is not."""
        return tuple(g if g is None else torch.where(is_taken.to(g.device), g, 0) for g in grads)

    for boundary in _first_nodes(results, before):
        boundary.register_hook(without_nans)
    return results, structure


def _has_effects(nodes: Sequence[fx.Node]) -> bool:
    """Whether these operations do more than to give their results."""
    operations = set(filter(is_operation, nodes))
    given = {x for node in operations for x in node.all_input_nodes if x.op != "call_function"}
    given |= {x for node in operations for x in node.all_input_nodes} - set(nodes)
    outside = {storage for node in given for storage in storages_of(node)}
    for node in operations:
        written = written_arguments(node.target, node.args, node.kwargs)
        if any(storage in outside for x in written for storage in storages_of(x)):
            return True
    return any(is_draw(x) or x.target is aten._linalg_check_errors.default for x in operations)


def _first_nodes(results: Sequence[Any], before: int) -> Iterator[Any]:
    """The autograd nodes after the number `before` that pass a gradient to an earlier tensor."""

    def is_inside(node: Any) -> bool:
        return not hasattr(node, "variable") and node._sequence_nr() > before

    ends = [x.grad_fn for x in results if isinstance(x, Tensor) and x.grad_fn is not None]
    seen = set(waiting := [*dict.fromkeys(filter(is_inside, ends))])
    while waiting:
        last = waiting.pop()
        earlier = [node for node, _ in last.next_functions if node is not None]
        if not all(map(is_inside, earlier)):
            yield last
        waiting += (new := set(filter(is_inside, earlier)) - seen)
        seen |= new


def _form(result: Any) -> Any:
    return (result.dtype, str(result.shape)) if isinstance(result, Tensor) else result


def _while_loop(goes_on: Body, body: Body, start: Any, others: Any) -> Any:
    """Each test is a branch like any other."""
    carry = start
    while goes_on(*pytree.tree_leaves(carry), *others):
        carry = body(*pytree.tree_leaves(carry), *others)
    if carry is start and torch.is_grad_enabled():
        raise Untraceable(
            "`while_loop` makes no turn, and eager torch then gives the gradient of one turn",
            "That is a fault of torch's. Write a Python `while` instead.",
        )
    return carry


def _scan(body: Body, carry: Any, xs: Any, additional_inputs: Any) -> Any:
    rows = []
    for x in zip(*(leaf.unbind() for leaf in xs), strict=True):
        last, y = body(*carry, *x, *additional_inputs)
        carry = pytree.tree_leaves(last)
        rows.append(y)
    return last, _stacked(rows)


def _map(body: Body, xs: Any, others: Any) -> Any:
    return _stacked([body(*x, *others) for x in zip(*(leaf.unbind() for leaf in xs), strict=True)])


def _stacked(rows: Sequence[Any]) -> Any:
    return pytree.tree_map(lambda *ys: None if ys[0] is None else torch.stack(ys), *rows)


def _flex_attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """With all the scores in memory, as in eager code."""
    from torch._higher_order_ops.flex_attention import math_attention

    if not query.is_cpu:
        raise Untraceable("`flex_attention` would lose its fused kernel in the step's graph")
    if torch.is_autocast_enabled("cpu") and query.dtype != torch.float64:
        query, key, value = (x.to(torch.get_autocast_dtype("cpu")) for x in (query, key, value))
    with torch.autocast("cpu", enabled=False):
        return math_attention(query, key, value, *args, **kwargs)
