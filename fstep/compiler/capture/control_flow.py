"""`torch.cond`, `while_loop`, `scan`, `map` and `flex_attention`, as ordinary operations.

torch would keep their bodies as subgraphs, which neither the passes nor the back ends look into.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor
from torch.fx.experimental import proxy_tensor

from fstep.compiler.capture.bounds import Bounds
from fstep.compiler.capture.real_values import is_draw
from fstep.compiler.errors import NeedsValue, Untraceable
from fstep.core.internals import latest_node_number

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
    node, before = next(iter(reversed(mode.tracer.graph.nodes))), latest_node_number()
    with bounds.only_if(is_taken):
        results, structure = pytree.tree_flatten(body(*operands))
    while (node := node.next).op != "root":
        if is_draw(node) or node.target is torch.ops.aten._linalg_check_errors.default:
            raise NeedsValue("to choose a side that draws or may raise")

    def without_nans(grads: Sequence[Any], _: Any) -> tuple[Any, ...]:
        """Its cotangent is zero then, but zero times an infinite slope is not."""
        return tuple(g if g is None else torch.where(is_taken.to(g.device), g, 0) for g in grads)

    for boundary in _first_nodes(results, before):
        boundary.register_hook(without_nans)
    return results, structure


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


def _while_loop(goes_on: Body, body: Body, carry: Any, additional_inputs: Any) -> Any:
    """Each test is a branch like any other."""
    while goes_on(*pytree.tree_leaves(carry), *additional_inputs):
        carry = body(*pytree.tree_leaves(carry), *additional_inputs)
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
