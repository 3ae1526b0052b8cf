"""Finding all that a graph computes from a projection's logits, row by row.

A tensor with an entry for each row and class is called wide here: the logits, their softmax and
their gradient. A sink is an operation that reads a wide tensor and gives a small one.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fstep.compiler.ops import argument
from fstep.compiler.passes.alias_analysis import AliasAnalysis, is_operation
from fstep.compiler.passes.logits.loop import Join
from fstep.compiler.passes.nodes import is_pointwise

aten = torch.ops.aten

PROJECTIONS = (aten.mm.default, aten.addmm.default)
SOFTMAXES = {
    **{aten._log_softmax.default: 1, aten._log_softmax_backward_data.default: 2},
    **{aten._softmax.default: 1, aten._softmax_backward_data.default: 2},
}  # With the position of `dim`.
SAME_VALUES = {
    *(aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.clone.default),
    *(aten.alias.default, aten.detach.default, aten.slice.Tensor, aten.slice_backward.default),
}
_REDUCTIONS = (aten.sum, aten.mean, aten.amax, aten.logsumexp, aten.argmax)
# They give a row of zeros if their first operand has one.
_LINEAR = (aten._to_copy, aten.mul, aten.div, aten.neg, aten.tanh_backward)


class NeedsAllLogits(Exception):
    """The graph uses the logits in a way that chunks of rows cannot serve."""


class RowSlice(NamedTuple):
    """A slice along one of the dimensions before the classes, as in `logits[:, :-1]`."""

    before: tuple[Any, ...]
    after: tuple[Any, ...]
    arguments: tuple[Any, ...]

    def matches(self, other: "RowSlice") -> bool:
        return repr(self) == repr(other)


class Wide(NamedTuple):
    """The rows that a wide tensor has: the projection's, after these slices.

    Attributes:
        is_padded: Whether it is the gradient of a slice, and so zero in the rows left out.
    """

    slices: tuple[RowSlice, ...] = ()
    is_padded: bool = False
    is_transposed: bool = False


class LogitsRegion:
    """The nodes that follow from a projection. Raises `NeedsAllLogits`.

    Attributes:
        slices: Those that lead to the rows of the loss. Nothing is computed for the other rows.
        sizes: The nodes that only ask for a wide tensor's size.
    """

    def __init__(self, projection: fx.Node, softmax: fx.Node, aliases: AliasAnalysis) -> None:
        self.projection, self.classes = projection, projection.meta["val"].shape[-1]
        self.wide: dict[fx.Node, Wide] = {projection: Wide()}
        self.sinks: dict[fx.Node, Join] = {}
        self.sizes: list[fx.Node] = []
        self.unused: list[fx.Node] = []
        for node in projection.graph.nodes:
            if any(x in self.wide for x in node.all_input_nodes):
                self._take(node, aliases)
        if softmax not in self.wide or not all(map(aliases.is_constant, [*self.wide, *self.sinks])):
            raise NeedsAllLogits
        self.slices = self.wide[softmax].slices
        for node, wide in self.wide.items():
            is_read = not self.sinks.keys().isdisjoint(node.users)
            wanted = self.slices[: None if is_read and not wide.is_padded else len(wide.slices)]
            _require(repr(wide.slices) == repr(wanted))

    def _take(self, node: fx.Node, aliases: AliasAnalysis) -> None:
        _require(is_operation(node) and node.target.namespace == "aten")  # type: ignore[union-attr]
        if _is_unused(node, aliases):
            self.unused.append(node)
        elif node.target in (aten.sym_size.int, aten.sym_numel.default):
            self.sizes.append(node)
        elif join := self._join_of(node):
            self.sinks[node] = join
        else:
            self.wide[node] = self._wide_of(node)

    def _join_of(self, node: fx.Node) -> Join | None:
        op: Any = node.target
        first, *others = (x for x in node.all_input_nodes if x in self.wide)
        wide, last = self.wide[first], first.meta["val"].ndim - 1
        if op is aten.mm.default:
            _require(not others and node.args[0] is not node.args[1])
            _require(first is node.args[0] or not wide.is_transposed)
            has_rows = first is node.args[0] and not wide.is_transposed
            _require(all(type(size) is int for size in node.meta["val"].shape[has_rows:]))
            return "rows" if has_rows else "product"
        if op is not aten.nll_loss_forward.default and op.overloadpacket not in _REDUCTIONS:
            return None
        _require(not wide.is_transposed and not others and first is node.args[0])
        dims = last if op is aten.nll_loss_forward.default else _get(node, "dim")
        dims = {dim % (last + 1) for dim in ([dims] if isinstance(dims, int) else dims or ())}
        if op.overloadpacket is aten.sum and dims == set(range(last)):
            return "sum"
        _require(dims == {last} and not wide.is_padded)
        return "rows"

    def _wide_of(self, node: fx.Node) -> Wide:
        op: Any = node.target
        operands = [self.wide[x] for x in node.all_input_nodes if x in self.wide]
        wide, value = operands[0], node.meta["val"]
        if op is aten.t.default:
            return wide._replace(is_transposed=not wide.is_transposed)
        _require(isinstance(value, Tensor) and value.ndim > 1)
        _require(not any(operand.is_transposed for operand in operands))
        _require(repr(value.shape[-1]) == repr(self.classes))
        if op in (aten.slice.Tensor, aten.slice_backward.default):
            return _sliced(node, wide)
        if op in SAME_VALUES:
            return wide
        shapes = {
            repr(x.meta["val"].shape) for x in [node, *node.all_input_nodes] if x in self.wide
        }
        _require(shapes == {repr(value.shape)} and len({repr(x.slices) for x in operands}) == 1)
        if op in SOFTMAXES:
            _require(node.args[SOFTMAXES[op]] in (-1, value.ndim - 1))
        elif op is not aten.nll_loss_backward.default:
            is_cast = (
                op is aten._to_copy.default
                and value.device == node.all_input_nodes[0].meta["val"].device
            )
            _require((is_pointwise(node) or is_cast) and not op._schema.is_mutable)
        padded = [
            x for x in node.args if isinstance(x, fx.Node) and self.wide.get(x, Wide()).is_padded
        ]
        is_linear = op.overloadpacket in _LINEAR and padded == [node.args[0]]
        _require(not padded or is_linear or (op is aten.add.Tensor and len(padded) == 2))
        return wide._replace(is_padded=bool(padded))


def projection_before(node: Any) -> fx.Node | None:
    """The product whose result has come to a node by way of views and elementwise operations."""
    classes = repr(node.meta["val"].shape[-1])
    while node.target not in PROJECTIONS:
        is_passed = node.target in (*SAME_VALUES, *SOFTMAXES, aten._to_copy.default)
        values = {x: x.meta.get("val") for x in node.all_input_nodes}
        wide = [
            k
            for k, x in values.items()
            if getattr(x, "ndim", 0) > 1 and repr(x.shape[-1]) == classes
        ]
        if not wide or not (is_passed or is_pointwise(node)):
            return None
        node = wide[0]
    return node


def _sliced(node: Any, wide: Wide) -> Wide:
    shapes = [tuple(x.meta["val"].shape[:-1]) for x in (node.args[0], node)]
    if repr(shapes[0]) == repr(shapes[1]):
        return wide
    dim, *bounds = (_get(node, name) for name in ("dim", "start", "end", "step"))
    arguments = (dim % node.meta["val"].ndim, bounds[0] or 0, *bounds[1:])
    if node.target is aten.slice.Tensor:
        _require(not wide.is_padded)
        return Wide((*wide.slices, RowSlice(shapes[0], shapes[1], arguments)))
    _require(bool(wide.slices) and wide.slices[-1].matches(RowSlice(*shapes[::-1], arguments)))  # type: ignore[call-arg]
    return Wide(wide.slices[:-1], is_padded=True)


def _is_unused(node: fx.Node, aliases: AliasAnalysis) -> bool:
    """As are the logits that a model returns beside its loss. Only short dead ends are found."""
    op: Any = node.target
    is_plain = op in (*SAME_VALUES, aten._to_copy.default, aten.transpose.int, aten.permute.default)
    return (
        is_plain and aliases.is_constant(node) and all(_is_unused(x, aliases) for x in node.users)
    )


def _get(node: fx.Node, name: str) -> Any:
    return argument(node.target, node.args, node.kwargs, name)


def _require(condition: bool) -> None:
    if not condition:
        raise NeedsAllLogits
