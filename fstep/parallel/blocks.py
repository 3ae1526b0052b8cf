"""Dividing a model's weights into blocks, which are whole on a rank one at a time.

The division follows from the weights' names, order and sizes alone, so all ranks find the same.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from fstep.distributed import buckets
from fstep.step.model.binding import Binding, once_each


@dataclass(frozen=True, eq=False)
class Bucket:
    """Weights of one block that travel in one collective."""

    index: int
    block: int
    names: Sequence[str]
    size: int


@dataclass(eq=False)
class Blocks:
    """The buckets of a model, in the order in which it has registered their weights.

    Attributes:
        ahead: The bytes that are gathered before they are needed.
        tied: The blocks with a weight that the model holds in several places.
        has_warned: Whether the user knows that the model does not keep to that order.
    """

    buckets: Sequence[Bucket]
    ahead: int
    tied: Collection[int]
    has_warned: bool = False

    def __post_init__(self) -> None:
        self.bucket_of = {name: bucket for bucket in self.buckets for name in bucket.names}


def find_blocks(binding: Binding, names: Collection[str]) -> Blocks | None:
    """The blocks that these weights make, or `None` if they all fit into one collective.

    The smallest weights, such as biases, are in no block, and travel together instead.
    """
    weights = binding.weights.params | binding.weights.frozen
    if isinstance(binding.model, nn.Module):
        order = once_each(binding.model.named_parameters(remove_duplicate=False))
    else:
        order = weights
    fit = [k for k in order if k in names and k in weights and k not in binding.flattened]
    sizes = {k: _bytes(weights[k]) for k in fit if weights[k].ndim and not weights[k].is_complex()}
    total, most = sum(sizes.values()), buckets.BUCKET_BYTES
    if total <= most:
        return None
    small = _largest_small(sizes.values(), most // 8)
    sizes = {name: size for name, size in sizes.items() if size > small}
    limit = min(max(total // 32, most // 8), most * 8)
    found: list[Bucket] = []
    for block, members in enumerate(_joined(_layers(list(sizes), sizes, total), sizes, limit)):
        for group in _joined(([name] for name in members), sizes, limit):
            found.append(Bucket(len(found), block, group, sum(sizes[name] for name in group)))
    tied = {bucket.block for bucket in found if order.aliases.keys() & bucket.names}
    return Blocks(found, limit // 2, tied)


def _layers(
    names: Sequence[str], sizes: Mapping[str, int], total: int, depth: int = 0
) -> Iterator[list[str]]:
    """The weights of each numbered module, such as "layers.3", and each other weight by itself.

    That is the unit which models checkpoint. One that is a large part of the model, and has
    numbered parts itself, is divided further.
    """
    for path, group in itertools.groupby(names, lambda name: name.split(".")[: depth + 1]):
        members = list(group)
        has_parts = any(key.isdigit() for name in members for key in name.split(".")[depth + 1 :])
        is_large = sum(sizes[name] for name in members) > total / 4
        if len(members) == 1 or (path[-1][-1:].isdigit() and not (has_parts and is_large)):
            yield members
        else:
            yield from _layers(members, sizes, total, depth + 1)


def _joined(
    groups: Iterable[list[str]], sizes: Mapping[str, int], limit: int
) -> Iterator[list[str]]:
    """The groups, with neighbours joined while they have at most `limit` bytes together."""
    members: list[str] = []
    for group in groups:
        if members and sum(sizes[name] for name in members + group) > limit:
            yield members
            members = []
        members += group
    if members:
        yield members


def _largest_small(sizes: Iterable[int], budget: int) -> int:
    """The size up to which all weights fit into the budget. Equal layers are thus treated alike."""
    counts = sorted(Counter(sizes).items())
    totals = itertools.accumulate(size * count for size, count in counts)
    return max(
        (size for (size, _), n in zip(counts, totals, strict=True) if n <= budget), default=0
    )


def _bytes(weight: Tensor) -> int:
    return weight.numel() * weight.element_size()
