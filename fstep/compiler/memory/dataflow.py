"""A graph as the operations that fill memory. Views are gone, and a write makes a new version."""

import enum
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from fstep.compiler.ops import written_arguments
from fstep.compiler.passes.alias_analysis import AliasAnalysis, is_operation
from fstep.compiler.passes.elementwise import is_donation
from fstep.compiler.passes.nodes import PRODUCTS, tensors_of
from fstep.core.ordering import OPTIMIZATION_BARRIER

aten = torch.ops.aten

# Parts of the names of ATen's operations for which Inductor calls a library.
_LIBRARY = ("convolution", "attention", "cudnn", "_mm", "sort", "topk", "fft", "_bag", "solve")
_READS_SIZES = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)

Symbols = Mapping[Any, int]  # The value of each symbolic size, by its SymPy symbol.


class Fusion(enum.Enum):
    """The way in which Inductor runs an operation."""

    LOOP = enum.auto()  # In a generated loop, into which its operands may be inlined.
    CALL = enum.auto()  # As a call, whose operands and results are in memory.
    BARRIER = enum.auto()


@dataclass(eq=False)
class Buffer:
    """The contents of a tensor's memory, from one write to the next.

    Attributes:
        base: The node that has allocated the memory, for the fake tensor `value`.
        size: Its bytes, which may be symbolic. `hint` is for the sizes that were traced.
        is_given: Whether the memory is an input's.
        is_final: Whether nothing but donation writes into it later.
        is_elementwise: Whether a reader's loop could compute it, since it is no reduction.
    """

    base: fx.Node
    value: Tensor
    size: Any
    hint: int
    is_given: bool
    is_final: bool = True
    is_elementwise: bool = False


@dataclass(eq=False)
class Operation:
    """A node that computes. `sources` has the buffer behind each of its tensor arguments.

    Attributes:
        time: Its position among the graph's own operations, or that of the next of those.
    """

    node: fx.Node
    fusion: Fusion
    time: int
    sources: dict[fx.Node, Buffer] = field(default_factory=dict)
    makes: Sequence[Buffer] = ()


def operations_of(graph: fx.Graph, aliases: AliasAnalysis) -> list[Operation]:
    """The last stands for the return. Beside an accelerator's tensors, the host's are free."""
    on_host = all(x.is_cpu for node in graph.nodes for x in tensors_of(node))
    firsts: dict[fx.Node, Any] = {}  # The first version of each node's memory, or a list of those.
    latest: dict[Buffer, Buffer] = {}
    operations: list[Operation] = []

    def allocated(node: fx.Node, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return [allocated(node, x) for x in value] if isinstance(value, list | tuple) else None
        size = value.numel() * value.element_size() if on_host or not value.is_cpu else 0
        made.append(Buffer(node, value, size, _traced(size), node.op != "call_function"))
        latest[made[-1]] = made[-1]
        return made[-1]

    for node in graph.nodes:
        made: list[Buffer] = []
        written = written_by(node)
        if node.target is operator.getitem:
            whole = firsts[node.all_input_nodes[0]]
            firsts[node] = whole[node.args[1]] if isinstance(whole, list) else whole
        elif _returns_alias(node):
            firsts[node] = firsts[[*written, *node.all_input_nodes][0]]
        else:
            firsts[node] = allocated(node, node.meta.get("val") if node.op != "output" else None)
        if node.op == "output" or (node.op == "call_function" and (made or written or _acts(node))):
            tensors = [x for x in node.all_input_nodes if isinstance(firsts[x], Buffer)]
            sources = {x: latest[firsts[x]] for x in tensors}
            for first in dict.fromkeys(firsts[x] for x in written):
                made.append(replace(latest[first], is_final=True))
                latest[first].is_final = is_donation(node, aliases)
                latest[first] = made[-1]
            operations.append(Operation(node, _fusion_of(node), len(operations), sources, made))
            for buffer in made:
                buffer.is_elementwise = _is_elementwise(operations[-1], buffer)
    return operations


def written_by(node: fx.Node) -> list[fx.Node]:
    return written_arguments(node.target, node.args, node.kwargs) if is_operation(node) else []


def bytes_at(size: Any, symbols: Symbols) -> int | None:
    """A size that depends on data counts at its upper bound, and is `None` if it has none."""
    if isinstance(size, int):
        return size
    value = size.node.expr.xreplace(symbols)
    if isinstance(value, int) or value.is_Integer:
        return int(value)
    upper = size.node.shape_env.bound_sympy(value).upper
    return int(upper) if upper.is_Integer and upper < 2**60 else None


def _traced(size: Any) -> int:
    hint = size if isinstance(size, int) else size.node.hint
    return (bytes_at(size, {}) or 0) if hint is None else hint


def _returns_alias(node: fx.Node) -> bool:
    op: Any = node.target
    is_declared = is_operation(node) and any(x.alias_info for x in op._schema.returns)
    return is_declared or op is aten._unsafe_view.default


def _acts(node: fx.Node) -> bool:
    """Whether it gives no tensor, and still runs: an assertion, a barrier or a read of a value."""
    op: Any = node.target
    return is_operation(node) and not tensors_of(node) and op.overloadpacket not in _READS_SIZES


def _fusion_of(node: fx.Node) -> Fusion:
    op: Any = node.target
    if op is OPTIMIZATION_BARRIER:
        return Fusion.BARRIER
    if not is_operation(node) or op in PRODUCTS:
        return Fusion.CALL
    if op.namespace != "aten":
        return Fusion.LOOP if op.name() == "fstep::philox" else Fusion.CALL
    return Fusion.CALL if any(word in op.name() for word in _LIBRARY) else Fusion.LOOP


def _is_elementwise(operation: Operation, buffer: Buffer) -> bool:
    if operation.fusion is not Fusion.LOOP or operation.node.target is aten.cat.default:
        return False
    entries = _traced(buffer.value.numel())
    return all(entries >= _traced(x.meta["val"].numel()) for x in operation.sources)
