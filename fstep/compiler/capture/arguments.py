"""What a graph depends on in the arguments of a call."""

import enum
import numbers
import pickle
import types
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fstep.compiler.capture import subclasses
from fstep.core import nest
from fstep.step.model.batches import warn_of_hidden_tensors

_IMMUTABLE = (str, bytes, numbers.Number, PurePath, torch.device, range)
# Code compares these with `is`, which no placeholder can notice.
_SINGLETONS = (type(None), bool, np.bool_, enum.Enum, torch.dtype, type, types.FunctionType)


class Kind(enum.Enum):
    """The way in which a leaf of a batch reaches a graph, unless it is pinned: compiled in by
    value.
    """

    TENSOR = enum.auto()
    ARRAY = enum.auto()  # As a tensor, for `torch.as_tensor`. It may be a list of integers.
    FLOAT = enum.auto()  # As a 0-d tensor.
    INTEGER = enum.auto()  # Like a size: fixed at first, and symbolic once it has varied.
    CONSTANT = enum.auto()  # It is part of the structure.
    OPAQUE = enum.auto()  # Not at all, which holds as long as the function does not look at it.


def scan(node: Any, leaves: list[Any], structure: list[Any], opens_lists: bool = True) -> None:
    """Append a nest's leaves, and a hashable account of all but their shapes and values.

    Without `opens_lists`, a list of names or integers is one leaf, whatever its length.
    """
    kind = type(node)
    if kind is Tensor or kind is torch.nn.Parameter:
        structure += (node.dtype, node.device, node.layout, node.ndim, node.requires_grad)
        leaves.append(node)
    elif kind is tuple or kind is list:
        if not opens_lists and node and type(node[0]) is not Tensor and is_flat_list(node):
            structure.append((kind, int if type(node[0]) is int else str))
            leaves.append(node)
            return
        structure += (kind, len(node))
        for child in node:
            scan(child, leaves, structure, opens_lists)
    elif (items := node if kind is dict else nest.children(node)) is not None:
        structure += (kind, tuple(items))
        if kind is not dict and (context := nest.context_of(node)) is not None:
            structure.append(_by_value(context))
        for child in items.values():
            scan(child, leaves, structure, opens_lists)
    else:
        if isinstance(node, np.ndarray):
            structure += (kind, node.dtype, node.ndim)
        elif isinstance(node, Tensor) and subclasses.is_label(node):
            structure += (kind, _by_value(vars(node)))
            scan(subclasses.plain(node), [], structure)
        else:
            structure.append((kind, node) if _is_constant(node) else kind)
        leaves.append(node)


def is_flat_list(node: Any) -> bool:
    """Whether it is a list of integers, or a list or a tuple of strings or paths."""
    is_names = type(node) in (list, tuple) and all(isinstance(x, str | PurePath) for x in node)
    return is_names or _is_integers(node)


def _is_integers(node: Any) -> bool:
    return type(node) is list and set(map(type, node)) == {int}


def with_leaves(node: Any, old: Sequence[Any], new: Iterable[Any]) -> Any:
    """Fresh containers that hold `new` in the places of the leaves that `scan` found."""
    whole, remaining = {id(leaf) for leaf in old}, iter(new)
    return nest.map_leaves(lambda _: next(remaining), node, lambda x: id(x) in whole)


def _by_value(node: Any) -> Hashable:
    if (items := nest.children(node)) is not None:
        return type(node), *((key, _by_value(child)) for key, child in items.items())
    return (type(node), node) if isinstance(node, Hashable) else pickle.dumps(node)


def kind_of(leaf: Any) -> Kind:
    if type(leaf) in (Tensor, torch.nn.Parameter) or subclasses.is_label(leaf):
        return Kind.TENSOR if leaf.layout == torch.strided and not leaf.is_nested else Kind.OPAQUE
    if type(leaf) is np.ndarray and leaf.dtype.kind in "biufc" and leaf.dtype.isnative:
        return Kind.ARRAY
    if _is_integers(leaf):
        return Kind.ARRAY
    if _is_constant(leaf):
        return Kind.CONSTANT
    if isinstance(leaf, int | np.integer):
        return Kind.INTEGER
    warn_of_hidden_tensors(leaf)  # The step sees only a placeholder of it.
    return Kind.FLOAT if isinstance(leaf, float | np.floating) else Kind.OPAQUE


def _is_constant(leaf: Any) -> bool:
    return isinstance(leaf, _SINGLETONS) or type(leaf) is object


def can_pin(leaf: Any) -> bool:
    return isinstance(leaf, _IMMUTABLE)


# Where a size is: a leaf's position and a dimension, which is `None` for an integer.
Place = tuple[int, int | None]


@dataclass(frozen=True)
class Plan:
    """The plan by which the leaves of calls with one structure become a graph's inputs.

    Attributes:
        pinned: The positions of floats and opaque leaves whose values are compiled in.
        symbols: For each symbolic size, the places that have it.
        hints: The value with which each symbol is traced. It may be that of an earlier call.
        lists: The numbers of the symbols that are one size in each of a list's items. If there are
            any, a symbol may be 0 or 1, and the largest of each list is one more.
    """

    kinds: Sequence[Kind]
    pinned: frozenset[int] = frozenset()
    symbols: Sequence[Sequence[Place]] = field(default=())
    hints: Sequence[int] = ()
    lists: Sequence[Sequence[int]] = ()

    def positions(self, *kinds: Kind) -> list[int]:
        """The leaves of these kinds that are not pinned."""
        return [i for i, kind in enumerate(self.kinds) if kind in kinds and i not in self.pinned]

    def reshaped(self) -> set[int]:
        """The leaves with a symbolic size."""
        return {position for places in self.symbols for position, _ in places}

    def symbolic_sizes(self, sizes: Mapping[Place, int]) -> list[int]:
        """The value of each of a graph's symbols, in a call with these sizes."""
        return self.with_maxima([sizes[places[0]] for places in self.symbols])

    def with_maxima(self, values: Sequence[int]) -> list[int]:
        return [*values, *(max(values[number] for number in members) for members in self.lists)]


def sizes_of(leaves: Sequence[Any], kinds: Sequence[Kind]) -> dict[Place, int]:
    sizes: dict[Place, int] = {}
    for position, (leaf, kind) in enumerate(zip(leaves, kinds, strict=True)):
        if kind is Kind.INTEGER:
            sizes[position, None] = int(leaf)
        elif kind in (Kind.TENSOR, Kind.ARRAY):
            sizes |= {(position, dim): size for dim, size in enumerate(np.shape(leaf))}
    return sizes


def as_input(leaf: Any) -> Tensor:
    """A tensor, an array or a float as a tensor that a graph can read."""
    if isinstance(leaf, Tensor):
        if type(leaf) is not Tensor and subclasses.is_label(leaf):
            leaf = subclasses.plain(leaf)
        return leaf.resolve_conj().resolve_neg() if leaf.is_conj() or leaf.is_neg() else leaf
    if isinstance(leaf, np.ndarray | list):
        return torch.from_numpy(np.array(leaf, order="C"))
    return torch.scalar_tensor(float(leaf), dtype=torch.float64, device="cpu")
