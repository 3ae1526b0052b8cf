"""The batch of a rank that has no example."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fstep.core import geometric, nest


def empty_batch(collate: Callable[[int], Any]) -> Any:
    """A batch of no examples, where `collate(n)` makes one of `n` copies of an example.

    Few collate functions take an empty list. What grows from one example to two shows where the
    examples lie, in any layout.
    """
    one = collate(1)
    if not is_empty(none := _shrunk(one, collate(2), "batch")) and _sizes(none) == _sizes(one):
        raise _cannot("nothing in the batch grows with its examples")
    return none


def is_empty(batch: Any) -> bool:
    """Whether it has arrays or lists, and nothing in them."""
    leaves = [leaf for _, leaf in nest.named_leaves(batch)]
    arrays = [leaf for leaf in leaves if getattr(leaf, "shape", ())]
    are_plain = all(leaf is None or hasattr(leaf, "shape") for leaf in leaves)
    return all(0 in array.shape for array in arrays) and are_plain and bool(arrays or not leaves)


def _shrunk(one: Any, two: Any, name: str) -> Any:
    if isinstance(one, Tensor | np.ndarray) and one.ndim:
        ends = [max(0, 2 * a - b) for a, b in zip(one.shape, two.shape, strict=True)]
        return one[tuple(map(slice, ends))]
    if isinstance(one, Tensor | np.ndarray | numbers.Number):
        counted: Any = one
        return counted * 0 if two == 2 * counted != 0 else one  # Such as a number of tokens.
    if one is None or isinstance(one, str | bytes):
        return one
    items, others = nest.children(one), nest.children(two)
    if (
        items is None
        or others is None
        or isinstance(one, PackedSequence)
        or geometric.is_graph(one)
    ):
        raise _cannot(f"{name} is a {type(one).__name__}, which cannot be cut to no rows")
    if isinstance(one, list | tuple) and len(one) != len(two):
        return one[: max(0, 2 * len(one) - len(two))]
    cut = {k: _shrunk(x, others[k], nest.child_name(name, one, k)) for k, x in items.items()}
    return nest.rebuild(one, cut)


def _sizes(batch: Any) -> list[Any]:
    return [getattr(leaf, "shape", None) for _, leaf in nest.named_leaves(batch)]


def _cannot(reason: str) -> TypeError:
    return TypeError(
        f"This step's batch has fewer examples than there are ranks, so this rank needs an empty "
        f"one, but {reason}. Pass drop_last=True, or another batch_size."
    )
