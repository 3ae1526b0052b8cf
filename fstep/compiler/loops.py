"""The operation that stands for a scan in a graph. It runs a graph of its own, found by name."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fstep.core.operations import define

# `(carried, scanned, constants, length)` to the last carried tensors, and then the stacked outputs.
Runner = Callable[[list[Tensor], list[Tensor], list[Tensor], int], list[Tensor]]

runners: WeakValueDictionary[str, Any] = WeakValueDictionary()

_forms: dict[str, tuple[Any, ...]] = {}


def declare(carried: Sequence[Tensor], outputs: Sequence[Tensor]) -> str:
    """A name that tells the forms of a loop's results. A "#" and the body's key may follow it."""
    forms = tuple((tuple(x.shape), x.dtype, x.device) for x in outputs)
    _forms[name := repr((len(carried), forms))] = forms
    return name


def _real(
    carried: list[Tensor], scanned: list[Tensor], constants: list[Tensor], length: int, name: str
) -> list[Tensor]:
    return [_true(torch.ones), *runners[name](carried, scanned, constants, length)]


def _fake(
    carried: list[Tensor], scanned: list[Tensor], constants: list[Tensor], length: int, name: str
) -> list[Tensor]:
    forms = _forms[name.partition("#")[0]]
    stacks = [torch.empty(length, *shape, dtype=dtype, device=at) for shape, dtype, at in forms]
    return [_true(torch.empty), *map(torch.empty_like, carried), *stacks]


def _true(make: Callable[..., Tensor]) -> Tensor:
    return make((), dtype=torch.bool, device="cpu")


# Its first result is True, for what must wait until it has not raised.
loop = define(
    "loop(Tensor[] carried, Tensor[] scanned, Tensor[] constants, int length, str name) "
    "-> Tensor[]",
    _real,
    _fake,
)
