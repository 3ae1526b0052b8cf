"""A recording as plain data: tables for the kernels, and a Python function for the rest."""

import itertools
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fstep.compiler.errors import Unsupported

from . import arena, sizes
from .recording import Recording
from .steps import Invoke, Kernel, Launch, Step, Value, lifetimes, results_of, roots_in, values_in

_LARGE = 2**16  # Entries. A stretch of kernels on a larger tensor lets other threads run Python.
_LITERALS = (int, sizes.Size, str, type(None), torch.dtype, torch.layout, torch.memory_format)
_BARRIER = ["pass_barrier"]
_ZERO, _ARENA = -2, -1  # The two bases that come before those in slots.

# In the arena: the first and last byte of the root, then the dtype, offset, shape and strides.
View = tuple[int, int, torch.dtype, int, tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class LoopScript:
    """What it takes to run a script many times without Python. See `kernels/replay.h`.

    Attributes:
        table: All launches. Its bases are all the slots, in their order.
        barrier: The number of launches before the barrier, and the base and offset of its check.
        made: The entries and the dtype of the tensor in each slot after the inputs and constants.
        outputs: The slot of each, counted among `made`, and its shape, strides and offset there.
    """

    table: Sequence[int]
    barrier: tuple[int, int, int]
    made: Sequence[tuple[int, Any]]
    outputs: Sequence[tuple[int, tuple[int, ...], tuple[int, ...], int]]


@dataclass(frozen=True)
class Script:
    """A recording as data. `source` defines `call(values, views, arena)`, where `values` starts as
    the inputs, and `arena_size(values)`.

    Attributes:
        tables: A stretch of launches each, in the form that `kernels/replay.h` describes.
        views: The tensors in the arena that Python passes to torch's operations.
        allocations: An expression for the size and life of each tensor outside the arena, unless a
            size depends on data.
        loop: `None` unless it is nothing but launches, with fixed sizes.
    """

    source: str
    tables: Sequence[Sequence[int]]
    views: Sequence[View]
    constants: Sequence[Tensor]
    allocations: str | None
    loop: LoopScript | None


def write_script(recording: Recording) -> tuple[Script, list[Kernel]]:
    """The script, and the kernels that its tables refer to by position."""
    writer = _Writer(recording)
    source = "\n    ".join(["def call(values, views, arena):", *writer.lines()])
    source += f"\ndef arena_size(values): return {writer.arena_size}"
    constants = list(recording.constants.values())
    views = list(writer.views)
    script = Script(source, writer.tables, views, constants, writer.allocations(), writer.loop())
    return script, list(writer.kernels)


class _Writer:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._lives = lifetimes(recording.steps, recording.outputs)
        self._offsets, self.arena_size = _place(self._lives, recording.steps)
        given = [*recording.inputs, *recording.constants]
        others = [root for root in self._lives if root not in self._offsets]
        self._slots = {root: slot for slot, root in enumerate(dict.fromkeys(given + others))}
        self._made = [root for root in self._slots if self._slots[root] >= len(given)]
        self._numbers: dict[str, int] = {}  # The slots of integers, by their expressions.
        self.tables: list[list[int]] = []
        self.views: dict[View, int] = {}
        self.kernels: dict[Kernel, int] = {}

    def lines(self) -> list[str]:
        body = list(self._body())
        return [f"values += [*constants, *[None] * {len(self._made) + len(self._numbers)}]", *body]

    def allocations(self) -> str | None:
        if not all(root.is_given for root in self._made):
            return None
        itemsizes: dict[Value, int] = {}  # A call's result is taken to be as wide as its operand.
        for step in self._recording.steps:
            if type(step) is Invoke:
                operand = next(roots_in(step.args), Value())
                itemsize = operand.dtype.itemsize if operand.dtype else itemsizes.get(operand, 4)
                itemsizes |= dict.fromkeys(results_of(step.result), itemsize)
        stretches = [stretch for stretch in self._stretches() for _ in stretch]
        return repr(
            [
                (
                    root.extent * (root.dtype.itemsize if root.dtype else itemsizes.get(root, 0)),
                    stretches[self._lives[root].start].start,
                    stretches[self._lives[root].stop - 1].stop,
                )
                for root in self._made
                if not root.may_view
            ]
        )

    def loop(self) -> LoopScript | None:
        steps: Any = self._recording.steps
        launches = [step for step in steps if type(step) is Launch]
        stops = [time for time, step in enumerate(steps) if type(step) is not Launch]
        is_fixed = not self._numbers and isinstance(self.arena_size, int)
        if not is_fixed or [getattr(steps[t], "function", "") for t in stops] not in ([], _BARRIER):
            return None
        made, outputs = self._made, self._recording.outputs
        if not all(isinstance(x, Value) and x.root in made and _is_fixed(x) for x in outputs):
            return None
        words = [len(launches)]
        for launch in launches:
            words += [self.kernels[launch.kernel], len(launch.args)]
            words += itertools.chain.from_iterable(map(self._in_loop, launch.args))
        check = self._in_loop(steps[stops[0]].args[1] if stops else None)
        return LoopScript(
            words,
            (stops[0] if stops else 0, *check),
            [(root.extent, root.dtype) for root in made],
            [(made.index(x.root), x.shape, x.stride, x.offset) for x in outputs],
        )

    def _in_loop(self, value: Any) -> tuple[int, int]:
        base, offset = self._argument(value)
        return int(base) + 2, offset

    def _body(self) -> Iterator[str]:
        births: dict[int, list[Value]] = {}
        deaths: dict[int, list[Value]] = {}
        for root in self._made:
            births.setdefault(self._lives[root].start, []).append(root)
            deaths.setdefault(self._lives[root].stop - 1, []).append(root)

        for stretch in self._stretches():
            for root in (root for time in stretch for root in births.get(time, ())):
                if root.is_placed:
                    yield f"{self._text(root)} = empty({root.shape}, {root.stride}, {root.dtype})"
            steps: Any = self._recording.steps[stretch.start : stretch.stop]
            if steps:
                if type(steps[0]) is Launch:
                    yield from self._launch(steps)
                elif type(steps[0]) is Invoke:
                    yield from self._invoke(*steps)
                else:
                    yield steps[0].text.format(*map(self._text, steps[0].args))
                if dead := [root for time in stretch for root in deaths.get(time, ())]:
                    yield " = ".join([*map(self._text, dead), "None"])
        yield f"return {self._text(list(self._recording.outputs))}"

    def _stretches(self) -> Iterator[range]:
        """Launches in a row go together. The last stretch stands for the return."""
        kinds = [type(step) is Launch for step in self._recording.steps]
        starts = [t for t, kind in enumerate(kinds) if not (t and kind and kinds[t - 1])]
        return itertools.starmap(range, itertools.pairwise([*starts, len(kinds), len(kinds) + 1]))

    def _launch(self, launches: Sequence[Launch]) -> Iterator[str]:
        bases: dict[int, int] = {}
        words, is_long, known = [len(launches)], False, len(self._numbers)
        for launch in launches:
            words += [self.kernels.setdefault(launch.kernel, len(self.kernels)), len(launch.args)]
            for value in launch.args:
                is_long |= isinstance(value, Value) and sizes.hint(value.size) > _LARGE
                base, offset = self._argument(value)
                if isinstance(base, str):
                    base = self._numbers.setdefault(base, len(self._slots) + len(self._numbers))
                words += [base + 2 if base < 0 else bases.setdefault(base, len(bases) + 2), offset]
        for expression, slot in itertools.islice(self._numbers.items(), known, None):
            yield f"values[{slot}] = {expression}"
        self.tables.append([is_long, len(bases), *bases, *words])
        yield f"replay(tables[{len(self.tables) - 1}], values, arena, kernels, address_of)"

    def _argument(self, value: Any) -> tuple[int | str, int]:
        """A kernel's argument as a base and an offset. The base is a slot or an expression."""
        if not isinstance(value, Value):
            return (repr(value), 0) if isinstance(value, sizes.Size) else (_ZERO, _word(value))
        offset = value.offset * _itemsize(value.root) + self._offsets.get(value.root, 0)
        is_fixed = isinstance(offset, int)
        if value.root in self._offsets:
            return (_ARENA, offset) if is_fixed else (f"arena + {offset}", 0)
        slot = self._slots[value.root]
        return (slot, offset) if is_fixed else (f"values[{slot}].data_ptr() + {offset}", 0)

    def _invoke(self, step: Invoke) -> Iterator[str]:
        keywords = [f"{name}={self._text(value)}" for name, value in step.kwargs.items()]
        yield f"result = {step.function}({', '.join([*map(self._text, step.args), *keywords])})"
        yield from self._unpack(step.result, "result")
        yield "del result"

    def _unpack(self, value: Value, expression: str) -> Iterator[str]:
        for index, part in value.parts.items():
            yield from self._unpack(part, f"{expression}[{index}]")
        if not value.parts:
            yield f"{self._text(value)} = {expression}"
        if value.has_metadata and value.is_given:  # Kernels read it by its address.
            yield f"assert_metadata({expression}, {value.shape}, {value.stride})"

    def _text(self, node: Any) -> str:
        if isinstance(node, Value):
            return self._tensor(node)
        if isinstance(node, list | tuple):
            items = "".join(f"{self._text(item)}, " for item in node)
            return f"[{items}]" if isinstance(node, list) else f"({items})"
        if isinstance(node, float | complex):
            return f"{type(node).__name__}('{node!r}')"
        if isinstance(node, torch.device):
            return "cpu"
        if not isinstance(node, _LITERALS):
            raise Unsupported(f"it passes a {type(node).__name__} to an operation")
        return repr(node)

    def _tensor(self, value: Value) -> str:
        root = value.root
        if root in self._offsets:
            start, dtype = self._offsets[root], root.dtype or torch.uint8
            end = start + root.extent * dtype.itemsize
            view = (start, end, dtype, value.offset, value.shape, value.stride)
            return f"views[{self.views.setdefault(view, len(self.views))}]"
        whole = f"values[{self._slots[root]}]"
        if value is root:
            return whole
        return f"reinterpret({whole}, {value.shape}, {value.stride}, {value.offset})"


def _place(lives: Mapping[Value, range], steps: Sequence[Step]) -> tuple[dict[Value, Any], Any]:
    """Where in the arena each temporary goes, and the arena's size."""
    # Python's views of the arena are made once, so they cannot have symbolic sizes.
    in_python = [
        [s.args, *getattr(s, "kwargs", {}).values()] for s in steps if type(s) is not Launch
    ]
    outside = set(roots_in([value for value in values_in(in_python) if not _is_fixed(value)]))
    owners: dict[Any, Value] = {}
    spans: dict[Value, range] = {}
    for root, life in lives.items():
        is_kept = len(steps) in life
        if root.is_placed and not is_kept and root not in outside and root.is_given:
            owner = owners[root] = owners.get(root.takes_over, root)
            spans[owner] = range(lives[owner].start, life.stop)
    offsets, size = arena.place_symbolic(
        {root: root.extent * _itemsize(root) for root in spans}, spans
    )
    return {root: offsets[owner] for root, owner in owners.items()}, size


def _is_fixed(value: Value) -> bool:
    numbers = (*value.shape, *value.stride, value.offset, value.root.extent)
    return all(isinstance(number, int) for number in numbers)


def _itemsize(root: Value) -> int:
    if root.dtype is None:
        raise Unsupported("a kernel takes a tensor of unknown dtype")
    return root.dtype.itemsize


def _word(number: int | float | None) -> int:
    if isinstance(number, float):
        return struct.unpack("q", struct.pack("d", number))[0]
    return int(number or 0)
