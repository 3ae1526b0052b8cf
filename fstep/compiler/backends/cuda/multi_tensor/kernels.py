"""The Triton source of one launch.

A program looks its task up in a table. A task's record is the number of its body, its size, its
first program and the entries that each program takes, and then the addresses that the body uses.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fstep.core.numerics import wide_dtype

from .functions import TYPES, Function, literal
from .operations import INDEX, Elementwise, Fill, Reduction, is_uniform
from .schedule import BLOCK, Address, LaunchPlan, Task, Write

_HEADER = 4  # Words of a record.

_PRELUDE = f"""\
import triton
import triton.language as tl
from triton.language.extra import libdevice

BLOCK = tl.constexpr({BLOCK})


@triton.jit
def combine_sum(a, b):
    return a + b


@triton.jit
def combine_max(a, b):
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def combine_min(a, b):
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def reduce_sum(x):
    return tl.sum(x, 0)


@triton.jit
def reduce_max(x):
    return tl.max(x, 0) + tl.sum(tl.where(x != x, x, 0), 0)  # `tl.max` passes over a NaN.


@triton.jit
def reduce_min(x):
    return tl.min(x, 0) + tl.sum(tl.where(x != x, x, 0), 0)
"""

_KERNEL = f"""\
@triton.jit
def multi_tensor(table, records):
    program = tl.program_id(0)
    record = table + tl.load(records + program)
    body = tl.load(record)
    part = program - tl.load(record + 2)
    share = tl.load(record + 3)
    begin = part * share
    end = tl.minimum(begin + share, tl.load(record + 1))
    words = record + {_HEADER}
"""


class TritonKernel(NamedTuple):
    """The source and the table of one launch.

    `records` has, for each program, where its task's record begins among the `words`.
    """

    source: str
    words: Sequence[Address | int]
    records: Sequence[int]


def launch_for(tasks: Sequence[Task], schedule: LaunchPlan) -> TritonKernel:
    bodies: dict[str, int] = {}
    functions: dict[Function, None] = {}
    words: list[Address | int] = []
    records: list[int] = []
    for task in sorted(tasks, key=lambda task: -task[0].size):  # The longest programs start first.
        body, size = _Body(task, schedule), task[0].size
        functions |= body.functions
        number = bodies.setdefault(body.text(), len(bodies))
        header = [number, size, len(records), _share(size)]
        records += [len(words)] * programs_for(size)
        words += [*header, *body.words]
    definitions = [f"@triton.jit\ndef body_{n}{text}" for text, n in bodies.items()]
    calls = [
        f"    if body == {n}:\n        body_{n}(words, part, begin, end)\n" for n in bodies.values()
    ]
    parts = [_PRELUDE, *(f.source for f in functions), *definitions, "".join([_KERNEL, *calls])]
    return TritonKernel("\n\n".join(parts), words, records)


def programs_for(size: int) -> int:
    return math.ceil(size / _share(size))


def _share(size: int) -> int:
    return BLOCK * max(2, math.ceil(size / BLOCK**2))


class _Body:
    """The function that runs one task. Its text says nothing of sizes and addresses."""

    def __init__(self, task: Task, schedule: LaunchPlan) -> None:
        self.words: list[Address | int] = []
        self.functions: dict[Function, None] = {}
        self._schedule = schedule
        self._before: list[str] = []
        self._loop: list[str] = []
        self._stores: list[str] = []  # After all loads, since an input may be overwritten.
        self._after: list[str] = []
        self._names: dict[Any, str] = {}
        self._count = 0
        for node in sorted(
            set().union(*(s.computed for s in task)), key=schedule.order.__getitem__
        ):
            self._names[node] = self._compute(node)
        for store in task:
            self._store(store)

    def text(self) -> str:
        loop = ["index = start + tl.arange(0, BLOCK)", "mask = index < end"]
        loop = [f"    {line}" for line in [*loop, *self._loop, *self._stores]]
        lines = [*self._before, "for start in range(begin, end, BLOCK):", *loop, *self._after]
        return "\n    ".join(["(words, part, begin, end):", *lines]) + "\n"

    def _let(self, lines: list[str], text: str) -> str:
        self._count += 1
        lines.append(f"x{self._count} = {text}")
        return f"x{self._count}"

    def _word(self, word: Address | int) -> str:
        self.words.append(word)
        return f"tl.load(words + {len(self.words) - 1})"

    def _pointer(self, place: Address, dtype: torch.dtype) -> str:
        return self._let(self._before, f"{self._word(place)}.to(tl.pointer_type({_stored(dtype)}))")

    def _call(self, function: Function, *operands: str) -> str:
        self.functions[function] = None
        return f"{function.name}({', '.join(operands)})"

    def _compute(self, node: fx.Node) -> str:
        operation = self._schedule.operations[node]
        if isinstance(operation, Fill):
            return self._let(self._before, operation.text)
        if isinstance(operation, Elementwise):
            operands = map(self._value, operation.operands)
            return self._let(self._loop, self._call(operation.function, *operands))
        assert isinstance(operation, Reduction)
        place, value = self._schedule.terms_of(node), operation.operand.meta["val"]
        are_partial = place.role == "partials"
        dtype = operation.dtype if are_partial else value.dtype
        count = self._word(programs_for(value.numel()) if are_partial else value.numel())
        mask = self._let(self._before, f"tl.arange(0, BLOCK) < {count}")
        terms = _load(f"{self._pointer(place, dtype)} + tl.arange(0, BLOCK), {mask}", dtype)
        terms = terms if are_partial else self._call(operation.before, terms)
        total = f"reduce_{operation.kind}(tl.where({mask}, {terms}, {_neutral(operation)}))"
        return self._let(self._before, self._call(operation.after, total))

    def _value(self, operand: fx.Node | Address | int | str) -> str:
        if isinstance(operand, int | str):
            return INDEX if operand == INDEX else self._let(self._before, self._word(int(operand)))
        place = operand if isinstance(operand, Address) else self._schedule.place(operand)
        is_scalar = isinstance(operand, fx.Node) and is_uniform(operand)
        if place.node in self._names and self._is_whole(place.node, is_scalar):
            return self._names[place.node]
        if (place, is_scalar) not in self._names:
            dtype = place.node.meta["val"].dtype
            pointer = self._pointer(place, dtype)
            loaded = _load(pointer if is_scalar else f"{pointer} + index, mask", dtype)
            lines = self._before if is_scalar else self._loop
            self._names[place, is_scalar] = self._let(lines, loaded)
        return self._names[place, is_scalar]

    def _is_whole(self, node: fx.Node, is_scalar: bool) -> bool:
        """A task that computes a vector may also read one entry of it, as stored earlier."""
        is_fill = isinstance(self._schedule.operations[node], Fill)
        return is_fill or is_scalar == is_uniform(node)

    def _store(self, store: Write) -> None:
        value, target = self._value(store.source), store.target
        if target.role != "partials":
            dtype = target.node.meta["val"].dtype
            pointer = self._pointer(target, dtype)
            self._stores.append(f"tl.store({pointer} + index, {value}.to({_stored(dtype)}), mask)")
            return
        reduction: Any = self._schedule.operations[target.node]
        kind, neutral = reduction.kind, _neutral(reduction)
        total = self._let(self._before, f"tl.broadcast_to({neutral}, [BLOCK])")
        terms = f"tl.where(mask, {self._call(reduction.before, value)}, {neutral})"
        self._loop.append(f"{total} = combine_{kind}({total}, {terms})")
        pointer = self._pointer(target, reduction.dtype)
        self._after.append(f"tl.store({pointer} + part, reduce_{kind}({total}))")


def _load(arguments: str, dtype: torch.dtype) -> str:
    conversion = " != 0" if dtype == torch.bool else f".to({TYPES[wide_dtype(dtype)]})"
    return f"tl.load({arguments}){conversion}"


def _stored(dtype: torch.dtype) -> str:
    return TYPES[torch.int8 if dtype == torch.bool else dtype]


def _neutral(reduction: Reduction) -> str:
    largest = math.inf if reduction.dtype.is_floating_point else 2**63 - 1
    return literal({"sum": 0, "max": -largest, "min": largest}[reduction.kind], reduction.dtype)
