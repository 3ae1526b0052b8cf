"""Counting the examples of a batch, splitting it, and checking where it lives."""

import gc
import itertools
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from fstep.core import TrainState, describe, geometric, nest
from fstep.core.numerics import without_history

Split = Callable[[Any, int], Sequence[Any]]
CountExamples = Callable[[Any], int]

_NOT_DATA = (type, types.ModuleType, types.FunctionType, torch.nn.Module, TrainState)
_MOST_SEARCHED = 200  # Objects.


def fresh_copy(batch: Any, *, keep_requires_grad: bool = False) -> Any:
    """A batch that the loss may write into. Compilation drops the copies that it does not."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            fresh = without_history(leaf).clone()
            is_lost = keep_requires_grad and leaf.requires_grad and not fresh.requires_grad
            return fresh.requires_grad_() if is_lost else fresh
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return nest.map_leaves(copy, batch)


def count_examples(batch: Any) -> int:
    """How many examples the batch seems to have. 1 if it has no arrays and no lists."""
    sizes = _readings(batch, counts_only=True)[0]
    if sizes:
        return next(iter(sizes.values()))
    return geometric.count(batch) if geometric.is_graph(batch) else int(not _has_empty_list(batch))


def split_batch(
    batch: Any, parts: int, split: Split | None, examples: CountExamples | None
) -> tuple[list[Any], list[int]]:
    """At most `parts` microbatches, and the number of examples in each."""
    if split is None:
        if (examples or count_examples)(batch) == 0:
            return [batch], [0]
        _require_lengths(batch)
        pieces, sizes = _split_evenly(batch, parts)
        return pieces, sizes if examples is None else [examples(piece) for piece in pieces]
    given = split(nest.map_leaves(lambda leaf: leaf, batch), parts)
    if not isinstance(given, list | tuple | Iterator) or not (pieces := list(given)):
        raise TypeError(f"split(batch, n) must return a list of batches: {describe(given)}.")
    sizes = [(examples or count_examples)(piece) for piece in pieces]
    if examples is None and sum(sizes) != count_examples(batch):
        sizes = _sizes_along_the_cut(batch, pieces)
    return pieces, sizes


def check_devices(batch: Any, devices: set[torch.device], *, strict: bool = False) -> None:
    """Refuse a tensor that is not with the weights, and warn of those that cannot be seen.

    Integers and scalars may stay on the CPU, as lengths must, unless `strict` is set.
    """
    for name, leaf in nest.named_leaves(batch, "batch"):
        if not isinstance(leaf, Tensor):
            warn_of_hidden_tensors(leaf)
        elif leaf.device not in devices and not _may_stay(leaf, name, strict):
            device = min(devices, key=str)
            raise ValueError(
                f"{name} is on {leaf.device}, but the state is on {device}. A step moves nothing "
                f"itself: move the batch first, with `.to({str(device)!r})`."
            )


def _may_stay(tensor: Tensor, name: str, strict: bool) -> bool:
    if not tensor.is_cpu or not tensor.ndim:
        return tensor.is_cpu
    return not (strict or tensor.is_floating_point()) or any(k in name for k in geometric.COLLATION)


def warn_of_hidden_tensors(leaf: Any) -> None:
    """Warn if a leaf of a batch is an object that holds tensors or arrays."""
    if isinstance(leaf, str | int | float | Tensor | np.ndarray | nest.Opaque | None):
        return
    found = [leaf]
    for node in itertools.islice(found, _MOST_SEARCHED):
        if issubclass(type(node), Tensor | np.ndarray):
            kind = type(leaf).__qualname__
            warnings.warn(
                f"The batch holds a {kind}, which fstep cannot see into. So its tensors are not "
                "counted as examples, split, copied for the loss or compiled. Make it a dataclass, "
                f"or register it: torch.utils._pytree.register_pytree_node({kind}, flatten, "
                "unflatten).",
                stacklevel=1,
            )
            return
        if not issubclass(type(node), _NOT_DATA):
            found += gc.get_referents(node)[:_MOST_SEARCHED]


def _readings(batch: Any, *, counts_only: bool = False) -> list[dict[str, int]]:
    """The size of each thing that has an entry per example, by name. The first sets the count.

    Arrays outside any list decide it. With none, a list of arrays may hold examples, or views that
    each have a row per example: then there are two readings, the likelier first.
    """
    found = dict(_arrays_and_lists(batch, "batch", tuples=False))
    arrays = {name: _length(x) for name, x in found.items() if not _is_sequence(x)}
    if _is_zipped(batch) and not _agree(arrays):
        return [{name: len(x) for name, x in _arrays_and_lists(batch, "batch", tuples=True)}]
    if arrays:
        return [arrays | _sizes(found, next(iter(arrays.values())))]
    _require_lengths(batch)
    by_list = {name: len(x) for name, x in found.items()}
    if counts_only and "batch" not in found:  # Comparing their rows would tie a graph to them.
        return [by_list]
    by_row = _sizes(found, None)
    if not _agree(by_row) or _agree(by_row | by_list):
        return [_sizes(found, next(iter(by_list.values()))) if by_list else {}]
    return [by_row, by_list] if "batch" in found else [by_list, by_row]


def _require_lengths(batch: Any) -> None:
    """A trace hides a list of file names until it is looked at, and then starts again."""
    for _, leaf in nest.named_leaves(batch):
        if isinstance(leaf, list | tuple):
            iter(leaf)


def _arrays_and_lists(node: Any, name: str, *, tuples: bool) -> Iterator[tuple[str, Any]]:
    is_array = isinstance(node, PackedSequence) or (
        isinstance(node, Tensor | np.ndarray) and node.ndim > 0
    )
    if is_array or _may_list_examples(node, is_root=name == "batch", tuples=tuples):
        yield name, node
    elif geometric.is_graph(node):  # Its tensors have a row for each node or edge.
        yield from [(name, node)] if geometric.is_batch(node) else []
    else:
        for key, child in (nest.children(node) or {}).items():
            yield from _arrays_and_lists(child, nest.child_name(name, node, key), tuples=tuples)


def _has_empty_list(node: Any) -> bool:
    items = {} if geometric.is_graph(node) else nest.children(node) or {}
    return any(map(_has_empty_list, items.values())) if items else isinstance(node, list)


def _sizes(found: Mapping[str, Any], examples: int | None) -> dict[str, int]:
    """A list of another length than `examples` is searched, if it holds anything with a length."""
    sizes: dict[str, int] = {}
    for name, node in found.items():
        inside: dict[str, Any] = {}
        for index, item in enumerate(node) if _is_sequence(node) and len(node) != examples else ():
            inside.update(_arrays_and_lists(item, f"{name}[{index}]", tuples=False))
        sizes |= _sizes(inside, examples) if inside else {name: _length(node)}
    return sizes


def _agree(sizes: Mapping[str, int]) -> bool:
    return all(a == b for a, b in itertools.pairwise(sizes.values()))  # Symbols have no hash.


def _length(node: Any) -> int:
    if isinstance(node, Tensor):
        return node.shape[0]
    if geometric.is_graph(node):
        return geometric.count(node)
    if isinstance(node, PackedSequence):
        order = node.sorted_indices
        return int(node.batch_sizes[0]) if order is None else order.shape[0]
    return len(node) if _is_sequence(node) else node.shape[0]


def _is_sequence(node: Any) -> bool:
    return issubclass(type(node), list) or type(node) is tuple


def _is_zipped(batch: Any) -> bool:
    """Whether it looks like `tuple(zip(*samples))`, as detection batches do."""
    are_tuples = _is_sequence(batch) and all(x.__class__ is tuple for x in batch)
    return are_tuples and all(len(x) == len(batch[0]) for x in batch)


def _may_list_examples(node: Any, *, is_root: bool, tuples: bool) -> bool:
    if not _is_sequence(node) or not node:
        return False
    if all(isinstance(item, str) for item in node):
        return True
    if is_root:  # A DataLoader yields its fields in a list: [inputs, labels].
        are_alike = all(isinstance(item, Mapping) and set(item) == set(node[0]) for item in node)
        are_graphs = all(geometric.is_graph(x) and not geometric.is_batch(x) for x in node)
        return (are_alike or are_graphs) and isinstance(node, list)
    return tuples or isinstance(node, list)


def _split_evenly(batch: Any, parts: int) -> tuple[list[Any], list[int]]:
    sizes, *others = _readings(batch)
    if not sizes:
        raise ValueError("Microbatches need a batch with tensors, arrays or lists to split.")
    first, total = next(iter(sizes.items()))
    for name, size in [*sizes.items(), *(item for other in others for item in other.items())]:
        if size != total:
            raise ValueError(
                f"Cannot split the batch into microbatches: {first} has {total} entries and "
                f"{name} has {size}, so it is unclear which counts the examples. Say how to split "
                "with make_step(split=...)."
            )
    parts = max(1, min(parts, total))
    lengths = [total // parts + (i < total % parts) for i in range(parts)]
    edges = itertools.pairwise([0, *itertools.accumulate(lengths)])
    return [_cut(batch, "batch", sizes, slice(*edge)) for edge in edges], lengths


def _cut(node: Any, name: str, sized: Mapping[str, int], rows: slice) -> Any:
    if name in sized and isinstance(node, PackedSequence):
        padded, lengths = pad_packed_sequence(node, batch_first=True)
        is_sorted = node.sorted_indices is None
        return pack_padded_sequence(padded[rows], lengths[rows], True, enforce_sorted=is_sorted)
    if name in sized:
        return geometric.cut(node, rows, name) if geometric.is_graph(node) else node[rows]
    if (items := nest.children(node)) is None:
        return node
    cut = {k: _cut(x, nest.child_name(name, node, k), sized, rows) for k, x in items.items()}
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
