"""Many tensors in few collectives. The buckets follow from their order and shapes alone."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fstep.core.operations import define
from fstep.distributed.collectives import EffectToken, Group

BUCKET_BYTES = 2**25
_FEW = 8  # The compiler writes a loop for each piece. For more, one call of torch's serves.


def in_buckets(collective: Callable[[Tensor], Tensor], pieces: Sequence[Tensor]) -> list[Tensor]:
    """`collective` of each piece. They are joined, and parted again, along the last dimension."""
    results = list(pieces)
    for bucket in buckets_of(pieces):
        members = [pieces[index] for index in bucket]
        result, sizes = collective(joined(members)), [piece.shape[-1] for piece in members]
        are_scattered = result.ndim > 1 and len(members) > _FEW
        parts = _split_copies(result, sizes) if are_scattered else result.split(sizes, -1)
        for index, part in zip(bucket, parts, strict=True):
            results[index] = part
    return results


def joined(pieces: Sequence[Tensor]) -> Tensor:
    """The pieces as one contiguous tensor, along the last dimension."""
    if len(pieces) == 1:
        return pieces[0].contiguous()
    return _join(list(pieces)) if len(pieces) > _FEW else _cat(list(pieces))


def sums(token: EffectToken, tensors: Sequence[Tensor], group: Group) -> list[Tensor]:
    flat = in_buckets(lambda bucket: token.sum(bucket, group), [t.reshape(-1) for t in tensors])
    return [result.view(tensor.shape) for result, tensor in zip(flat, tensors, strict=True)]


def stacks(token: EffectToken, tensors: Sequence[Tensor], group: Group) -> list[Tensor]:
    """Each tensor with a new first dimension, along which the ranks' values lie."""
    rows = in_buckets(lambda bucket: token.gather(bucket, group), [t.reshape(-1) for t in tensors])
    return [result.view(group.size, *t.shape) for result, t in zip(rows, tensors, strict=True)]


def broadcasts(
    token: EffectToken, tensors: Sequence[Tensor], group: Group, source: int
) -> list[Tensor]:
    vectors = [tensor.reshape(-1) for tensor in tensors]
    flat = in_buckets(lambda bucket: token.broadcast(bucket, group, source), vectors)
    return [result.view(tensor.shape) for result, tensor in zip(flat, tensors, strict=True)]


def as_digits(integers: Tensor, dtype: torch.dtype) -> Tensor:
    """16-bit digits along a new last dimension. They survive a sum of floats with zeros, so exact
    values can travel in a bucket of gradients."""
    count = max(1, integers.dtype.itemsize // 2)
    return ((integers.long()[..., None] >> _shifts(count, integers)) & 0xFFFF).to(dtype)


def from_digits(digits: Tensor, dtype: torch.dtype) -> Tensor:
    return (digits.long() << _shifts(digits.shape[-1], digits)).sum(-1).to(dtype)


def _shifts(count: int, like: Tensor) -> Tensor:
    return torch.arange(0, 16 * count, 16, device=like.device)


def buckets_of(pieces: Sequence[Tensor]) -> Iterator[list[int]]:
    """The positions of the pieces in each bucket."""
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for index, piece in enumerate(pieces):
        size = piece.numel() * piece.dtype.itemsize
        members, filled = filling.get(piece.dtype, ([], 0))
        if members and filled + size > BUCKET_BYTES:
            yield members
            members, filled = [], 0
        members.append(index)
        filling[piece.dtype] = members, filled + size
    yield from (members for members, _ in filling.values())


def _cat(pieces: list[Tensor]) -> Tensor:
    return torch.cat(pieces, -1).contiguous()


def _copies(bucket: Tensor, sizes: list[int]) -> list[Tensor]:
    return torch.ops.aten.split_with_sizes_copy.default(bucket, sizes, -1)


def _empty_copies(bucket: Tensor, sizes: list[int]) -> list[Tensor]:
    return [bucket.new_empty(*bucket.shape[:-1], size) for size in sizes]


_join = define("join(Tensor[] pieces) -> Tensor", _cat, _cat)
_split_copies = define(
    "split_copies(Tensor bucket, int[] sizes) -> Tensor[]", _copies, _empty_copies
)
