"""A recording as plain data: tables for the kernels, and a Python function for the rest."""

import itertools
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fstep.compiler.errors import Unsupported

from . import arena
from .recording import Recording
from .steps import Invoke, Kernel, Launch, Value, lifetimes

_LARGE = 2**16  # Entries. A stretch of kernels on a larger tensor lets other threads run Python.
_LITERALS = (bool, int, str, type(None), torch.dtype, torch.layout, torch.memory_format)

# In the arena: the first and last byte of the root, then the dtype, offset, shape and strides.
View = tuple[int, int, torch.dtype, int, tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class Script:
    """A recording as data. `source` defines `call(values, views, arena)`, where `values` starts as
    the inputs.

    Attributes:
        tables: A stretch of launches each, in the form that `kernels/replay.h` describes.
        views: The tensors in the arena that Python passes to torch's operations.
    """

    source: str
    tables: Sequence[Sequence[int]]
    views: Sequence[View]
    arena_size: int
    constants: Sequence[Tensor]


def write_script(recording: Recording) -> tuple[Script, list[Kernel]]:
    """The script, and the kernels that its tables refer to by position."""
    writer = _Writer(recording)
    source = "\n    ".join(["def call(values, views, arena):", *writer.lines()])
    constants = list(recording.constants.values())
    script = Script(source, writer.tables, list(writer.views), writer.arena_size, constants)
    return script, list(writer.kernels)


class _Writer:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._lives = lifetimes(recording.steps, recording.outputs)
        self._offsets, self.arena_size = _place(self._lives, len(recording.steps))
        given = [*recording.inputs, *recording.constants]
        others = [root for root in self._lives if root not in self._offsets]
        self._slots = {root: slot for slot, root in enumerate(dict.fromkeys(given + others))}
        self._made = [root for root in self._slots if self._slots[root] >= len(given)]
        self.tables: list[list[int]] = []
        self.views: dict[View, int] = {}
        self.kernels: dict[Kernel, int] = {}

    def lines(self) -> Iterator[str]:
        yield f"values += [*constants, *[None] * {len(self._made)}]"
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
                yield from self._invoke(*steps) if type(steps[0]) is Invoke else self._launch(steps)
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
        words, is_long = [len(launches)], False
        for launch in launches:
            words += [self.kernels.setdefault(launch.kernel, len(self.kernels)), len(launch.args)]
            for value in launch.args:
                if not isinstance(value, Value):
                    words += [0, _word(value)]
                    continue
                is_long |= value.size > _LARGE
                offset = value.offset * _itemsize(value.root)
                if value.root in self._offsets:
                    words += [1, self._offsets[value.root] + offset]
                else:
                    words += [bases.setdefault(self._slots[value.root], len(bases) + 2), offset]
        self.tables.append([is_long, len(bases), *bases, *words])
        yield f"replay(tables[{len(self.tables) - 1}], values, arena, kernels, address_of)"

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
        if value.has_metadata:  # Kernels read it by its address, and trust these.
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


def _place(lives: Mapping[Value, range], end: int) -> tuple[dict[Value, int], int]:
    """Where in the arena each temporary goes, and the arena's size."""
    owners: dict[Any, Value] = {}
    spans: dict[Value, range] = {}
    for root, life in lives.items():
        if root.is_placed and end not in life:
            owner = owners[root] = owners.get(root.takes_over, root)
            spans[owner] = range(lives[owner].start, life.stop)
    offsets, size = arena.place({root: root.extent * _itemsize(root) for root in spans}, spans)
    return {root: offsets[owner] for root, owner in owners.items()}, size


def _itemsize(root: Value) -> int:
    if root.dtype is None:
        raise Unsupported("a kernel takes a tensor of unknown dtype")
    return root.dtype.itemsize


def _word(number: int | float | None) -> int:
    if isinstance(number, float):
        return struct.unpack("q", struct.pack("d", number))[0]
    return int(number or 0)
