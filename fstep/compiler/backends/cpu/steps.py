"""What a run of generated code consists of."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fstep.compiler.errors import Unsupported

from . import sizes


class Value:
    """A placeholder for a tensor: one with memory of its own, or a view of such a `root`.

    Each of its integers may be a symbolic `Size`.

    Attributes:
        is_placed: Its memory is ours to provide. If not, it is an input or an operation's result.
        may_view: The roots that an operation's result may be a view of.
        parts: The tensors that have been taken from a result that is a sequence.
        takes_over: A root that is spent when this one is made, and whose memory it may have.
    """

    def __init__(
        self,
        shape: Sequence[int] = (),
        stride: Sequence[int] = (),
        dtype: torch.dtype | None = None,
        *,
        is_placed: bool = False,
    ) -> None:
        self.shape, self.stride, self.offset = tuple(shape), tuple(stride), 0
        self.has_metadata = dtype is not None
        self.root = self
        self.dtype = dtype
        self.is_placed = is_placed
        self.may_view: list[Value] = []
        self.parts: dict[int, Value] = {}
        self.takes_over: Value | None = None

    def view(self, shape: Sequence[int], stride: Sequence[int], offset: int = 0) -> "Value":
        view = Value(shape, stride)
        view.root, view.offset, view.has_metadata = self.root, self.offset + offset, True
        return view

    def __getitem__(self, index: int) -> "Value":
        if self.has_metadata:
            raise Unsupported("it indexes a tensor")
        part = self.parts.setdefault(index, Value())
        part.may_view = self.may_view
        return part

    def __bool__(self) -> bool:
        raise Unsupported("it branches on a tensor")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """How many entries of memory it spans."""
        if self.size == 0:
            return 0
        steps = zip(self.shape, self.stride, strict=True)
        extent = 1 + sum((size - 1) * stride for size, stride in steps)
        return extent if sizes.is_positive(extent) else sizes.maximum(extent, 0)

    @property
    def is_given(self) -> bool:
        """Whether its form is known when a call begins, and does not depend on data."""
        return all(map(sizes.is_given, (*self.shape, *self.stride)))

    def has_strides(self, strides: Sequence[int]) -> bool:
        pairs = zip(self.shape, self.stride, strides, strict=True)
        return all(size == 1 or actual == other for size, actual, other in pairs)


class Kernel(NamedTuple):
    """A C++ function: one of `kernels/` by its name, or one that Inductor wrote."""

    name: str = ""
    parameters: tuple[str, ...] = ()
    source: str = ""


@dataclass
class Launch:
    """A call of a kernel. A tensor arrives as its address, and `None` as a null pointer."""

    kernel: Kernel
    args: Sequence[Value | int | float | None]


@dataclass
class Invoke:
    """A call of one of torch's functions, from Python. `function` is an expression for it."""

    function: str
    args: Sequence[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    result: Value = field(default_factory=Value)


@dataclass
class Statement:
    """A line of Python that reads or checks a symbolic size. `{}` stands for an argument."""

    text: str
    args: Sequence[Value] = ()


Step = Launch | Invoke | Statement


def values_in(node: Any) -> Iterator[Value]:
    if isinstance(node, Value):
        yield node
    elif isinstance(node, list | tuple):
        for child in node:
            yield from values_in(child)


def roots_in(node: Any) -> Iterator[Value]:
    """All whose memory these values may need."""
    for value in values_in(node):
        yield value.root
        yield from value.root.may_view


def results_of(value: Value) -> Iterator[Value]:
    if not value.parts:
        yield value
    for part in value.parts.values():
        yield from results_of(part)


def lifetimes(steps: Sequence[Step], outputs: Sequence[Any]) -> dict[Value, range]:
    """The steps during which each root is needed. Those of the outputs outlast them all."""
    spans: dict[Value, range] = {}
    for time, step in enumerate([*steps, None]):
        used: Any = outputs if step is None else step.args
        if isinstance(step, Invoke):
            used = [used, *step.kwargs.values(), *results_of(step.result)]
        for root in roots_in(used):
            spans[root] = range(spans[root].start if root in spans else time, time + 1)
    return spans
