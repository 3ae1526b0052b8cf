"""Many tensors in few collectives. The buckets follow from their order and shapes alone."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fstep.distributed.collectives import EffectToken, Group

BUCKET_BYTES = 2**25


def in_buckets(collective: Callable[[Tensor], Tensor], pieces: Sequence[Tensor]) -> list[Tensor]:
    """`collective` of each piece. They are joined, and parted again, along the last dimension."""
    results = list(pieces)
    for bucket in _buckets(pieces):
        members = [pieces[index] for index in bucket]
        result = collective(torch.cat(members, -1) if len(members) > 1 else members[0].contiguous())
        parts = result.split([piece.shape[-1] for piece in members], -1)
        for index, part in zip(bucket, parts, strict=True):
            results[index] = part
    return results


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


def _buckets(pieces: Sequence[Tensor]) -> Iterator[list[int]]:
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
