"""The pass that keeps a large vocabulary's logits from ever being whole.

All that follows from the logits goes row by row, so a loop can take a chunk of rows from the hidden
states to their loss, and on to their gradients. If the gradients need what only the whole loss
gives, a second loop computes the logits again. A graph that needs them whole is left as it is.
"""

import contextlib
import functools
import hashlib
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fstep.compiler.passes.alias_analysis import AliasAnalysis, is_operation
from fstep.compiler.passes.logits.loop import BODIES, LoopBody, LoopResult, by_chunks
from fstep.compiler.passes.logits.region import (
    SAME_VALUES,
    SOFTMAXES,
    LogitsRegion,
    NeedsAllLogits,
    RowSlice,
    projection_before,
)
from fstep.compiler.passes.nodes import hint_of, insert, tensors_of
from fstep.core.numerics import wide_dtype

aten = torch.ops.aten

# Below these, one fused pass over all the logits is faster, and they are small beside the model.
FEWEST_CLASSES, FEWEST_ENTRIES = 4096, 2**23
CHUNK_ON_CPU, CHUNK_ON_GPU, FEWEST_ROWS = 2**21, 2**25, 128
_WIDE_AT_ONCE = 3  # The logarithms of the softmax, their gradient, and that of the logits.
_NONE, _MEAN = 0, 1


def chunk_logits(graph: fx.Graph, aliases: AliasAnalysis) -> None:
    for softmax in graph.find_nodes(op="call_function", target=aten._log_softmax.default):
        logs = softmax.meta["val"]
        is_wanted = logs.ndim > 1 and is_large(logs.shape[-1], logs.numel()) and not softmax._erased
        if is_wanted and (projection := projection_before(softmax)):
            with contextlib.suppress(NeedsAllLogits):  # Whatever came before keeps the meaning.
                _rewrite(LogitsRegion(projection, softmax, aliases), aliases)


def is_large(classes: Any, entries: Any) -> bool:
    """With symbolic sizes, a later batch may be large."""
    has_many_classes = type(classes) is int and classes >= FEWEST_CLASSES
    return has_many_classes and (type(entries) is not int or entries >= FEWEST_ENTRIES)


def _rewrite(region: LogitsRegion, aliases: AliasAnalysis) -> None:
    graph = region.projection.graph
    for node in region.sizes:
        with graph.inserting_before(node):
            size = _size(graph, node.meta["val"])
        for user in list(node.users):
            swap = {node: size}
            user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda x: swap.get(x, x))  # noqa: B023
    losses = [sink for sink in region.sinks if sink.target is aten.nll_loss_forward.default]
    weights = {sink: _total_weight(sink, aliases) for sink in losses}
    loops: list[list[fx.Node]] = []
    for sink in region.sinks:
        if loops and _hoist(_operands(region, [sink]), loops[-1][0], region, aliases):
            loops[-1].append(sink)
        else:
            loops.append([sink])
    results: dict[fx.Node, fx.Node] = {}
    for sinks in loops:
        for operand, reader in _operands(region, sinks):
            if not (aliases.is_final(operand, reader) and aliases.is_final(operand, sinks[0])):
                raise NeedsAllLogits
        with graph.inserting_before(sinks[0]):
            results |= _Loop(region, sinks).results()
    for sink, result in results.items():
        if sink in weights:
            _replace_loss(sink, result, weights[sink], aliases)
        else:
            aliases.replace(sink, by=result)
    gone = {*region.wide, *region.sizes, *region.unused}
    for node in graph.nodes:
        gone.update([node] if not gone.isdisjoint(node.all_input_nodes) else [])
    for node in [node for node in reversed(graph.nodes) if node in gone]:
        graph.erase_node(node)


def _total_weight(loss: Any, aliases: AliasAnalysis) -> fx.Node:
    """Take a mean's divisor from the labels alone, so that the gradient need not wait for it."""
    _, labels, weights, _, ignored = loss.args
    call, dtype = functools.partial(insert, loss.graph), loss.meta["val"][0].dtype
    with loss.graph.inserting_before(loss):
        shares = is_counted = call(aten.ne.Scalar, labels, ignored)
        if weights is not None:
            looked_up = call(
                aten.index.Tensor, weights, [call(aten.mul.Tensor, labels, is_counted)]
            )
            shares = call(aten.mul.Tensor, looked_up, is_counted)
        total = call(aten.sum.default, shares, dtype=wide_dtype(dtype))
        for item in [item for item in loss.users if item.args[1] == 1]:
            aliases.replace(item, by=call(aten._to_copy.default, total, dtype=dtype))
    return total


def _replace_loss(loss: Any, rows: fx.Node, weight: fx.Node, aliases: AliasAnalysis) -> None:
    call, dtype, reduction = (
        functools.partial(insert, loss.graph),
        rows.meta["val"].dtype,
        loss.args[3],
    )
    with loss.graph.inserting_before(loss):
        if reduction != _NONE:
            rows = call(aten.sum.default, rows, dtype=wide_dtype(dtype))
            rows = call(aten.div.Tensor, rows, weight) if reduction == _MEAN else rows
            rows = call(aten._to_copy.default, rows, dtype=dtype)
    for item in list(loss.users):
        aliases.replace(item, by=rows)
    loss.graph.erase_node(loss)


def _work(region: LogitsRegion, sinks: Sequence[fx.Node]) -> list[fx.Node]:
    """The wide nodes that lead to these sinks, in their order."""
    needed = {x for sink in sinks for x in sink.all_input_nodes}
    for node in reversed(region.wide):
        needed.update(node.all_input_nodes if node in needed else ())
    return [node for node in region.wide if node in needed]


def _operands(region: LogitsRegion, sinks: Sequence[fx.Node]) -> list[tuple[fx.Node, fx.Node]]:
    """What a loop for these sinks takes from the rest of the graph, each with its reader."""
    readers = [x for x in [*_work(region, sinks), *sinks] if x.target not in SAME_VALUES]
    return [
        (x, reader) for reader in readers for x in reader.all_input_nodes if x not in region.wide
    ]


def _hoist(
    operands: Sequence[tuple[fx.Node, fx.Node]],
    anchor: Any,
    region: LogitsRegion,
    aliases: AliasAnalysis,
) -> bool:
    """Have these computed before `anchor`, if that takes only views and a few numbers a row."""
    order = {node: time for time, node in enumerate(anchor.graph.nodes)}
    most = max(hint_of(region.projection.meta["val"].shape[0]), 1)
    moved: set[fx.Node] = set()
    waiting: list[Any] = [operand for operand, _ in operands]
    while waiting:
        if order[node := waiting.pop()] < order[anchor] or node in moved:
            continue
        if node.target is aten.ones_like.default and not node.meta["val"].ndim:  # Of the loss.
            options = {"dtype": node.meta["val"].dtype, "device": node.meta["val"].device}
            node.target, node.args, node.kwargs = aten.full.default, ([], 1), options
        if node in region.sinks or node in region.wide or not _is_movable(node, most):
            return False
        sources = node.all_input_nodes
        if not (aliases.is_constant(node) and all(aliases.is_final(x, anchor) for x in sources)):
            return False
        moved.add(node)
        waiting += sources
    if not all(aliases.is_final(operand, anchor) for operand, _ in operands):
        return False
    for node in sorted(moved, key=order.__getitem__):
        anchor.prepend(node)
    return True


def _is_movable(node: Any, most: int) -> bool:
    if node.op != "call_function" or node.meta.get("unbacked_bindings"):
        return False
    if not is_operation(node):  # Arithmetic on sizes, or an item of a tuple.
        return True
    is_small = all(hint_of(x.numel()) <= most for x in tensors_of(node))
    return node.target.namespace == "aten" and (node.target.is_view or is_small)


class _Loop:
    """The builder of one loop: its body, and the nodes around its call."""

    def __init__(self, region: LogitsRegion, sinks: Sequence[fx.Node]) -> None:
        self._region, self._sinks, self._graph = region, sinks, region.projection.graph
        self._body = fx.Graph()
        self._rows: dict[Any, tuple[fx.Node, fx.Node]] = {}  # An operand, and its placeholder.
        self._shared: dict[Any, tuple[fx.Node, fx.Node]] = {}
        self._copies: dict[fx.Node, fx.Node] = {}

    def results(self) -> dict[fx.Node, fx.Node]:
        """Insert the call. Returns what takes each sink's place, or for a loss its rows."""
        region = self._region
        for node in _work(region, self._sinks):
            self._copies[node] = self._wide(node)
        values, results = zip(*map(self._sink, self._sinks), strict=True)
        self._body.output(list(values))
        for _, placeholder in reversed([*self._rows.values(), *self._shared.values()]):
            next(iter(self._body.nodes)).prepend(placeholder)
        function, rows = fx.GraphModule({}, self._body), _rows_of_a_chunk(region.projection)
        name = hashlib.sha256(repr((function.code, results, rows)).encode()).hexdigest()
        BODIES[name] = LoopBody(function.forward, results, rows)
        operands = ([x for x, _ in group.values()] for group in (self._rows, self._shared))
        call = self._call(by_chunks, *operands, name)
        itemsize = max(node.meta["val"].itemsize for node in self._copies)
        sums = [x.meta["val"] for x in self._sinks if region.sinks[x] == "product"]
        call.meta["scratch"] = _WIDE_AT_ONCE * rows * region.classes * itemsize
        call.meta["scratch"] += sum(4 * x.numel() for x in sums if x.itemsize < 4)
        items = [self._call(operator.getitem, call, i) for i in range(len(results))]
        return dict(zip(self._sinks, map(self._as_sink, self._sinks, items), strict=True))

    def _wide(self, node: Any) -> fx.Node:
        op, args = node.target, list(node.args)
        if op in SAME_VALUES:
            return self._copies[args[0]]
        slices = self._region.wide[node].slices
        if node is self._region.projection:
            added = [self._broadcast(x, node) for x in args[:-2]]
            args = [*added, self._by_row(args[-2], slices), self._whole(args[-1])]
        elif op is aten.nll_loss_backward.default:
            grad, logs, labels, weights, reduction, ignored, total = args
            grad = self._by_row(grad, slices) if reduction == _NONE else self._whole(grad)
            labelled = [self._by_row(labels, slices), self._whole(weights), reduction, ignored]
            args = [grad, self._copies[logs], *labelled, self._whole(total)]
        else:
            args = [self._broadcast(x, node) for x in args]
        if op in SOFTMAXES:
            args[SOFTMAXES[op]] = 1
        kwargs = {name: self._broadcast(x, node) for name, x in node.kwargs.items()}
        return self._body.call_function(op, tuple(args), kwargs)

    def _sink(self, node: Any) -> tuple[Any, LoopResult]:
        op, join, value = node.target, self._region.sinks[node], tensors_of(node)[0]
        wide = next(x for x in node.all_input_nodes if x in self._copies)
        chunk, slices, call = (
            self._copies[wide],
            self._region.wide[wide].slices,
            self._body.call_function,
        )
        if join == "product":
            if wide is node.args[0]:
                pair = chunk, self._by_row(node.args[1], slices)
            else:
                left = self._by_row(self._call(aten.t.default, node.args[0]), slices)
                pair = call(aten.t.default, (left,)), chunk
            return pair, LoopResult(join, tuple(value.shape), value.dtype)
        if join == "sum":
            total = call(aten.sum.dim_IntList, (chunk, [0]), {"dtype": wide_dtype(value.dtype)})
            return total, LoopResult(join, (self._region.classes,), value.dtype)
        if op is aten.mm.default:
            product = call(op, (chunk, self._whole(node.args[1])))
            return product, LoopResult(join, (value.shape[1],), value.dtype)
        if op is aten.nll_loss_forward.default:
            _, labels, weights, _, ignored = node.args
            args = chunk, self._by_row(labels, slices), self._whole(weights), _NONE, ignored
            return call(operator.getitem, (call(op, args), 0)), LoopResult(join, (), value.dtype)
        kwargs = {"dtype": node.kwargs["dtype"]} if "dtype" in node.kwargs else {}
        reduced = call(op, (chunk, 1 if op is aten.argmax.default else [1]), kwargs)
        return reduced, LoopResult(join, (), value.dtype)

    def _as_sink(self, sink: fx.Node, result: fx.Node) -> fx.Node:
        """A loop's result in the sink's shape, with zeros in the rows that the loss leaves out."""
        if sink.target is aten.nll_loss_forward.default:
            return result
        if self._region.sinks[sink] == "rows":
            width = tuple(result.meta["val"].shape[1:])
            for part in reversed(
                self._remaining(self._region.wide[sink.all_input_nodes[0]].slices)
            ):
                result = self._reshaped(result, (*part.after, *width))
                sizes = self._sizes((*part.before, *width))
                result = self._call(aten.slice_backward.default, result, sizes, *part.arguments)
        return self._reshaped(result, sink.meta["val"].shape)

    def _broadcast(self, operand: Any, reader: fx.Node) -> Any:
        """In the body, an argument of an elementwise operation."""
        if not isinstance(operand, fx.Node) or operand in self._copies:
            return self._copies[operand] if isinstance(operand, fx.Node) else operand
        if not isinstance(value := operand.meta["val"], Tensor):
            raise NeedsAllLogits
        if all(repr(size) == "1" for size in value.shape[:-1]):
            return self._whole(self._reshaped(operand, value.shape[-1:]))
        if repr(value.stride(-1)) == "0":  # As is the gradient of a sum over the classes.
            operand = self._call(aten.slice.Tensor, operand, -1, 0, 1)
        shape = (*reader.meta["val"].shape[:-1], operand.meta["val"].shape[-1])
        if repr(shape) != repr(tuple(operand.meta["val"].shape)):
            operand = self._call(aten.expand.default, operand, self._sizes(shape))
        return self._by_row(operand, self._region.wide[reader].slices)

    def _by_row(self, operand: Any, slices: Sequence[RowSlice]) -> fx.Node:
        """In the body, a chunk of an operand whose rows are those after some of the slices."""
        if (key := (operand, len(slices))) not in self._rows:
            width = tuple(operand.meta["val"].shape[1:][-1:])
            for part in self._remaining(slices):
                operand = self._reshaped(operand, (*part.before, *width))
                operand = self._call(aten.slice.Tensor, operand, *part.arguments)
            leading = operand.meta["val"].shape[: operand.meta["val"].ndim - len(width)]
            operand = self._reshaped(operand, (functools.reduce(operator.mul, leading), *width))
            self._rows[key] = operand, self._body.placeholder(f"rows_{len(self._rows)}")
        return self._rows[key][1]

    def _whole(self, operand: Any) -> fx.Node | None:
        if operand is not None and operand not in self._shared:
            self._shared[operand] = operand, self._body.placeholder(f"shared_{len(self._shared)}")
        return None if operand is None else self._shared[operand][1]

    def _remaining(self, slices: Sequence[RowSlice]) -> Sequence[RowSlice]:
        return self._region.slices[len(slices) :]

    def _reshaped(self, node: fx.Node, shape: Sequence[Any]) -> fx.Node:
        is_same = repr(tuple(node.meta["val"].shape)) == repr(tuple(shape))
        return node if is_same else self._call(aten.reshape.default, node, self._sizes(shape))

    def _sizes(self, shape: Sequence[Any]) -> list[Any]:
        return [_size(self._graph, size) for size in shape]

    def _call(self, op: Any, *args: Any) -> fx.Node:
        return insert(self._graph, op, *args)


def _rows_of_a_chunk(projection: Any) -> int:
    """Each chunk reads the weights and adds to their gradient, so wider ones need more rows."""
    width, classes = projection.args[-1].meta["val"].shape
    if not (type(width) is int and type(classes) is int):
        raise NeedsAllLogits
    entries = CHUNK_ON_CPU if projection.meta["val"].is_cpu else CHUNK_ON_GPU
    return max(entries // classes, FEWEST_ROWS, min(width // 4, 8 * FEWEST_ROWS))


def _size(graph: fx.Graph, size: Any) -> Any:
    """An argument for a size: an integer, or a node that computes it from the graph's symbols."""
    inputs = {x: x.meta["val"] for x in graph.find_nodes(op="placeholder")}
    symbols = {x.node.expr: node for node, x in inputs.items() if isinstance(x, torch.SymInt)}

    def joined(op: Any, *operands: Any) -> fx.Node:
        node = graph.call_function(op, operands)
        node.meta["val"] = op(*fx.map_arg(operands, lambda x: x.meta["val"]))
        return node

    def built(expression: Any) -> Any:
        if expression.is_Integer or expression in symbols:
            return int(expression) if expression.is_Integer else symbols[expression]
        if not (expression.is_Add or expression.is_Mul):
            raise NeedsAllLogits
        op = operator.add if expression.is_Add else operator.mul
        return functools.reduce(functools.partial(joined, op), map(built, expression.args))

    return size if isinstance(size, int) else built(size.node.expr)
