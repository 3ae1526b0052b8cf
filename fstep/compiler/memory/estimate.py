"""The memory that a graph will need, worked out without compiling it.

A tensor lives from its operation to its last reader. But Inductor stores few elementwise results:
it computes them in their readers' loops, and their operands live that long instead. This follows
its rules for that, and for writing a result over an operand that is spent.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fstep.compiler.memory.dataflow import Buffer, Fusion, Operation, Symbols, bytes_at
from fstep.compiler.memory.lives import in_units, usage
from fstep.compiler.memory.transfers import in_flight
from fstep.compiler.passes.nodes import PRODUCTS, hint_of

_MOST_INLINED_READS = 4
# On a CPU, Inductor does not compute these twice.
_COSTLY = frozenset(
    {
        "exp",
        "log",
        "log2",
        "log10",
        "log1p",
        "sigmoid",
        "tanh",
        "silu",
        "elu",
        "softplus",
        "_softmax",
    }
)
# The replay has kernels for these. Other calls allocate their own results.
_IN_ARENA = ("fstep::sample", "fstep::embedding", "fstep::add_rows", "attention_for_cpu")


class Life(NamedTuple):
    """The steps during which a buffer is stored, and whether that is in the CPU replay's arena."""

    buffer: Buffer
    start: int
    stop: int
    is_in_arena: bool


class Estimate:
    """The tensors that some operations store, apart from their inputs.

    A node may state in `meta["scratch"]` the bytes that it holds while it runs.

    Args:
        has_arena: Whether temporaries are in a block that is kept, so that other tensors come on
            top of its peak.
    """

    def __init__(self, operations: Sequence[Operation], *, has_arena: bool = False) -> None:
        self._steps = len(operations)
        self._lives = _lives(operations, has_arena)
        nodes = [operation.node for operation in operations]
        unseen = (
            node.meta.get("scratch", 0) + transfers.buffers + transfers.sums
            for node, transfers in zip(nodes, in_flight(nodes), strict=True)
        )
        self._scratch = [(size, step, step + 1) for step, size in enumerate(unseen) if size]

    def peak(self, symbols: Symbols | None = None) -> int:
        """For these values of the symbolic sizes, or else for those that were traced."""
        return sum(map(max, self._usage(symbols)))

    def busiest_steps(self) -> list[int]:
        """The step at which the arena is fullest, and that for all else. The fuller comes first."""
        pools = sorted(self._usage(None), key=max, reverse=True)
        return [pool.index(max(pool)) for pool in pools if max(pool)]

    def is_bounded(self, symbols: Symbols) -> bool:
        """Whether no size depends on data without a known limit."""
        return all(bytes_at(life.buffer.size, symbols) is not None for life in self._lives)

    def largest(self) -> list[str]:
        """The tensors at the peak, with those of one form and origin taken together."""
        counts = Counter(
            (life.buffer.hint, _described(life.buffer))
            for step in self.busiest_steps()[:1]
            for life in self._lives
            if life.start <= step < life.stop
        )
        found = [
            (n * size, f"{n} x {text}" if n > 1 else text) for (size, text), n in counts.items()
        ]
        return [f"{text} ({in_units(size)})" for size, text in sorted(found, reverse=True)]

    def _usage(self, symbols: Symbols | None) -> list[list[int]]:
        pools: list[list[tuple[int, int, int]]] = [list(self._scratch), []]
        known: dict[Any, int] = {}
        for buffer, start, stop, is_in_arena in self._lives:
            size = buffer.hint
            if symbols is not None and not isinstance(buffer.size, int):
                if (expression := buffer.size.node.expr) not in known:
                    known[expression] = bytes_at(buffer.size, symbols) or 0
                size = known[expression]
            pools[is_in_arena].append((size, start, stop))
        return [usage(pool, self._steps) for pool in pools]


def _lives(operations: Sequence[Operation], has_arena: bool) -> list[Life]:
    readers: dict[Buffer, list[Operation]] = defaultdict(list)
    phases, phase = {}, 0
    for operation in operations:
        phases[operation] = phase = phase + (operation.fusion is Fusion.BARRIER)
        for buffer in dict.fromkeys(operation.sources.values()):
            readers[buffer].append(operation)

    inlined: dict[Buffer, tuple[dict[Buffer, None], bool]] = {}  # What it reads, and if costly.
    starts: dict[Buffer, int] = {}
    stops: dict[Buffer, int] = {}
    overwrites: list[tuple[Buffer, list[Buffer]]] = []
    for step, operation in enumerate(operations):
        reads: dict[Buffer, None] = {}
        is_costly = _name(operation) in _COSTLY
        for buffer in operation.sources.values():
            inner, is_inner_costly = inlined.get(buffer) or ({buffer: None}, False)
            reads |= inner
            is_costly |= is_inner_costly
        is_run = not operation.makes
        for buffer in operation.makes:
            users, may_inline = readers[buffer], buffer.is_elementwise
            is_needed = any(
                user.fusion is Fusion.CALL or (reads and phases[user] > phases[operation])
                for user in users
            )
            # The update is fused leaf by leaf, whatever its values' readers.
            is_shared = len(users) > 1 and not operation.node.meta.get("is_update")
            is_long = len(reads) > _MOST_INLINED_READS or (is_costly and buffer.value.is_cpu)
            if may_inline and not (buffer.is_given or is_needed or (is_shared and is_long)):
                inlined[buffer] = reads, is_costly
                continue
            is_run = True
            if not buffer.is_given:
                starts[buffer], stops[buffer] = step, step + 1
                overwrites += [(buffer, list(reads))] if may_inline else []
        if is_run:
            stops |= dict.fromkeys(reads, step + 1)

    def is_in_arena(buffer: Buffer) -> bool:
        is_returned = operations[-1] in readers[buffer]
        return has_arena and not is_returned and _is_ours_to_place(operations[starts[buffer]])

    for buffer, candidates in overwrites:
        for old in candidates:
            is_spent = (
                old in starts and stops[old] == starts[buffer] + 1 and old.hint == buffer.hint
            )
            if is_spent and _is_inductors(operations[starts[old]]):
                stops[old] -= 1
                break
    return [Life(x, start, stops[x], is_in_arena(x)) for x, start in starts.items()]


def _is_inductors(maker: Operation) -> bool:
    """Whether Inductor's code allocates the results."""
    return maker.fusion is Fusion.LOOP or maker.node.target in PRODUCTS


def _is_ours_to_place(maker: Operation) -> bool:
    op: Any = maker.node.target
    return _is_inductors(maker) or (hasattr(op, "name") and any(x in op.name() for x in _IN_ARENA))


def _name(operation: Operation) -> str:
    op = operation.node.target
    return op.overloadpacket.__name__ if isinstance(op, torch._ops.OpOverload) else ""


def _described(buffer: Buffer) -> str:
    value, source = buffer.value, buffer.base.meta.get("source")
    form = f"{str(value.dtype).removeprefix('torch.')}{list(map(hint_of, value.shape))}"
    operator = str(buffer.base.target).split(".")[1] if "." in str(buffer.base.target) else "a call"
    return (
        f"{form} from {source.operator} at {source.line}" if source else f"{form} from {operator}"
    )
