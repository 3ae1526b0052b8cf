"""Counting the examples of a batch, splitting it, and checking where it lives."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from fstep.core import nest
from fstep.core.messages import describe
from fstep.core.numerics import without_history

Split = Callable[[Any, int], Sequence[Any]]
CountExamples = Callable[[Any], int]


def fresh_copy(batch: Any) -> Any:
    """A batch that the loss may write into. Compilation drops the copies that it does not."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return without_history(leaf).clone()
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return nest.map_leaves(copy, batch)


def count_examples(batch: Any) -> int:
    """The length of the batch's first array, or else of its first list. 1 if it has neither."""
    return next((size for _, size in _sizes(batch, "batch", None)), None) or next(
        (size for _, size in _sizes(batch, "batch", _ANY_LENGTH)), 1
    )


def split_batch(
    batch: Any, parts: int, split: Split | None, examples: CountExamples | None
) -> tuple[list[Any], list[int]]:
    """At most `parts` microbatches, and the number of examples in each."""
    if split is None:
        pieces = _split_evenly(batch, parts)
    else:
        given = split(nest.map_leaves(lambda leaf: leaf, batch), parts)
        if not isinstance(given, list | tuple | Iterator) or not (pieces := list(given)):
            raise TypeError(f"split(batch, n) must return a list of batches: {describe(given)}.")
    sizes = [(examples or count_examples)(piece) for piece in pieces]
    if split is not None and examples is None and sum(sizes) != count_examples(batch):
        sizes = _sizes_along_the_cut(batch, pieces)
    return pieces, sizes


def check_devices(batch: Any, devices: set[torch.device], *, strict: bool = False) -> None:
    """Refuse a tensor that is not with the weights.

    Integers and scalars may stay on the CPU, as lengths must, unless `strict` is set.
    """
    for name, leaf in nest.named_leaves(batch, "batch"):
        if not isinstance(leaf, Tensor) or leaf.device in devices:
            continue
        if not leaf.is_cpu or (leaf.ndim and (strict or leaf.is_floating_point())):
            device = min(devices, key=str)
            raise ValueError(
                f"{name} is on {leaf.device}, but the state is on {device}. A step moves nothing "
                f"itself: move the batch first, with `.to({str(device)!r})`."
            )


_ANY_LENGTH = -1


def _sizes(node: Any, name: str, length: int | None) -> Iterator[tuple[str, int]]:
    """The name and size of each thing that has one entry per example.

    A list is such a thing if it has `length`, and is searched if not. `None` passes lists over.
    """
    if isinstance(node, PackedSequence):
        order = node.sorted_indices
        yield name, int(node.batch_sizes[0]) if order is None else order.shape[0]
    elif isinstance(node, Tensor | np.ndarray):
        if node.ndim:
            yield name, node.shape[0]
    elif _may_list_examples(node, is_root=name == "batch") and length is None:
        return
    elif _lists_examples(node, length, is_root=name == "batch"):
        yield name, len(node)
    else:
        for key, child in (nest.children(node) or {}).items():
            yield from _sizes(child, nest.child_name(name, node, key), length)


def _may_list_examples(node: Any, *, is_root: bool) -> bool:
    if not (isinstance(node, list) or type(node) is tuple) or not node:
        return False
    if all(isinstance(item, str) for item in node):
        return True
    if is_root:  # A DataLoader yields its fields in a list: [inputs, labels].
        return all(isinstance(item, Mapping) and set(item) == set(node[0]) for item in node)
    return isinstance(node, list)


def _lists_examples(node: Any, length: int | None, *, is_root: bool) -> bool:
    if not _may_list_examples(node, is_root=is_root):
        return False
    is_flat = not any(isinstance(leaf, Tensor | np.ndarray) for _, leaf in nest.named_leaves(node))
    return length in (_ANY_LENGTH, len(node)) or (is_flat and nest.children(node[0]) is None)


def _split_evenly(batch: Any, parts: int) -> list[Any]:
    total = count_examples(batch)
    sizes = dict(_sizes(batch, "batch", total))
    if not sizes:
        raise ValueError("Microbatches need a batch with tensors, arrays or lists to split.")
    for name, size in sizes.items():
        if size != total:
            other = next(key for key, value in sizes.items() if value == total)
            raise ValueError(
                f"Cannot split the batch into microbatches: {other} has {total} entries and "
                f"{name} has {size}. Dimension 0 must count examples everywhere. If it does not, "
                "say how to split with make_step(split=...)."
            )
    parts = max(1, min(parts, total))
    edges = [0, *itertools.accumulate(total // parts + (i < total % parts) for i in range(parts))]
    return [_cut(batch, "batch", sizes, slice(*edge)) for edge in itertools.pairwise(edges)]


def _cut(node: Any, name: str, sized: Mapping[str, int], rows: slice) -> Any:
    if name in sized and isinstance(node, PackedSequence):
        padded, lengths = pad_packed_sequence(node, batch_first=True)
        is_sorted = node.sorted_indices is None
        return pack_padded_sequence(padded[rows], lengths[rows], True, enforce_sorted=is_sorted)
    if name in sized:
        return node[rows]
    if (items := nest.children(node)) is None:
        return node
    cut = {
        k: _cut(child, nest.child_name(name, node, k), sized, rows) for k, child in items.items()
    }
    return nest.rebuild(node, cut)


def _sizes_along_the_cut(batch: Any, pieces: list[Any]) -> list[int]:
    """Find the dimension that the user's `split` cut, so that uneven parts weigh right."""
    named_pieces = [dict(nest.named_leaves(piece)) for piece in pieces]
    for name, whole in nest.named_leaves(batch):
        cuts = [piece.get(name) for piece in named_pieces]
        if isinstance(whole, Tensor) and all(getattr(c, "ndim", None) == whole.ndim for c in cuts):
            for dim, size in enumerate(whole.shape):
                sizes = [cut.shape[dim] for cut in cuts if cut is not None]
                if sum(sizes) == size:
                    return sizes
    raise ValueError(
        "The microbatches from `split` do not add up to the batch along any dimension, so their "
        "weights are unknown. Say how to count a batch with make_step(examples=...)."
    )
