"""A leaf as stretches of rows, which different ranks hold and write."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from fstep.checkpoint.arrays import Spec, torch_dtype
from fstep.checkpoint.checksums import joined
from fstep.distributed.sharding import SubmeshSharding, ranks_of, sharding_of


class Piece(NamedTuple):
    """Some rows of a leaf. `shard` is the folder that has their values, unless none has.

    If they are packed with other leaves' there, `offset` is the entry at which they start.
    """

    rows: range
    crc32: int
    shard: str | None
    offset: int | None = None


class Leaf(NamedTuple):
    """A tensor of the state. Its `crc32` is that of the whole, however it is cut."""

    spec: Spec
    crc32: int
    pieces: tuple[Piece, ...]

    @property
    def is_saved(self) -> bool:
        return self.pieces[0].shard is not None


def shard_name(rank: int) -> str:
    return f"shard_{rank}"


def writer_of(file: str) -> int:
    """The rank in whose shard a checkpoint's file is."""
    return int(file.partition("/")[0].removeprefix("shard_"))


def all_rows(shape: tuple[int, ...]) -> range:
    """A scalar counts as one row."""
    return range(shape[0] if shape else 1)


def rows_held(leaf: Tensor) -> range:
    sharding = sharding_of(leaf)
    return sharding.rows(leaf.shape[0]) if sharding and leaf.numel() else all_rows(leaf.shape)


def is_carry(name: str) -> bool:
    return name.partition("/")[0] == "carry"


def is_written_by(rank: int, name: str, leaf: Tensor) -> bool:
    """Of the ranks that hold the same rows, the first writes them. Each writes its own carry."""
    sharding = sharding_of(leaf)
    if sharding is None or not leaf.numel():
        return rank == 0 or is_carry(name)
    if isinstance(sharding, SubmeshSharding):
        return bool(rows_held(leaf)) and rank == min(ranks_of(sharding.mesh))
    places = zip(sharding.mesh.get_coordinate(), sharding.placements(), strict=True)
    is_first = not any(position for position, placement in places if placement.is_replicate())
    return bool(rows_held(leaf)) and is_first and 0 in ranks_of(sharding.mesh)


def has_replicas(name: str, leaf: Tensor) -> bool:
    """Whether other ranks may hold what this one holds, and should then have the same bits."""
    if (sharding := sharding_of(leaf)) is None:
        return not is_carry(name)
    is_among_all = sharding.mesh.size() == dist.get_world_size()
    return not (is_among_all and all(placement.is_shard() for placement in sharding.placements()))


def spec_of_rows(spec: Spec, rows: range) -> Spec:
    return Spec(spec.dtype, (len(rows), *spec.shape[1:])) if spec.shape else spec


def size_of(spec: Spec, rows: range) -> int:
    return len(rows) * math.prod(spec.shape[1:]) * torch_dtype(spec.dtype).itemsize


def leaf_of(spec: Spec, pieces: Iterable[Piece]) -> Leaf | None:
    """The leaf that the pieces make up, or `None` if rows are missing. Repeats are dropped."""
    pieces, chain, end = list(pieces), list[Piece](), 0
    if len(pieces) == 1 and pieces[0].rows == all_rows(spec.shape):  # Most leaves.
        return Leaf(spec, pieces[0].crc32, tuple(pieces))
    for piece in sorted(pieces, key=lambda piece: (piece.rows.start, -piece.rows.stop)):
        if piece.rows.start == end and (piece.rows or not chain):
            chain.append(piece)
            end = piece.rows.stop
    if not chain or end != len(all_rows(spec.shape)):
        return None
    return Leaf(spec, joined((p.crc32, size_of(spec, p.rows)) for p in chain), tuple(chain))
