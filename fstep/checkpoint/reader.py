"""The rows that a rank holds, out of the pieces that other ranks wrote."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fstep.checkpoint import orbax_io
from fstep.checkpoint.arrays import blank_like, from_numpy
from fstep.checkpoint.checksums import array_checksum
from fstep.checkpoint.errors import WrongLeafError
from fstep.checkpoint.packing import array_name
from fstep.checkpoint.pieces import Leaf, Piece, rows_held, size_of, spec_of_rows
from fstep.distributed.sharding import local_part, with_local_part

_BYTES_AT_ONCE = 1 << 28


class Wanted(NamedTuple):
    """A stored leaf by its name, and the tensor whose place it takes."""

    source: str
    leaf: Leaf
    like: Tensor


def read_leaves(folder: Path, wanted: Mapping[str, Wanted]) -> dict[str, Tensor]:
    """Read this rank's rows of the wanted leaves.

    A piece is read only if it has rows of this rank's, but then whole, to be checked.
    """
    parts = {name: blank_like(local_part(request.like)) for name, request in wanted.items()}
    for shard, pieces in _batches(wanted):
        stored = {
            name: array_name(wanted[name].source, wanted[name].leaf.spec, piece.offset)
            for name, piece in pieces.items()
        }
        arrays = orbax_io.read(folder / shard, list(dict.fromkeys(stored.values())))
        for name, piece in pieces.items():
            source, leaf, like = wanted[name]
            spec = spec_of_rows(leaf.spec, piece.rows)
            if piece.offset is None:
                array = arrays.pop(source, np.empty(0))
            else:
                array = arrays[stored[name]][piece.offset : piece.offset + math.prod(spec.shape)]
            fits = array.nbytes == size_of(leaf.spec, piece.rows)
            if not fits or array_checksum(array) != piece.crc32:
                raise WrongLeafError(
                    f"The checkpoint {folder} is damaged: {source} does not match its checksum."
                )
            rows, values = rows_held(like), from_numpy(array, spec)
            common = _overlap(rows, piece.rows)
            _cut(parts[name], rows, common).copy_(_cut(values, piece.rows, common))
    return {name: with_local_part(wanted[name].like, part) for name, part in parts.items()}


def _batches(wanted: Mapping[str, Wanted]) -> Iterator[tuple[str, dict[str, Piece]]]:
    """Few reads, but none so large that a rank would hold a state that only all can hold."""
    filling: dict[str, tuple[dict[str, Piece], int]] = {}
    for name, (_, leaf, like) in wanted.items():
        rows = rows_held(like)
        for piece in leaf.pieces:
            size = size_of(leaf.spec, piece.rows)
            if piece.shard is None or not size or not _overlap(rows, piece.rows):
                continue
            pieces, filled = filling.get(piece.shard, ({}, 0))
            if pieces and filled + size > _BYTES_AT_ONCE:
                yield piece.shard, pieces
                pieces, filled = {}, 0
            pieces[name] = piece
            filling[piece.shard] = pieces, filled + size
    yield from ((shard, pieces) for shard, (pieces, _) in filling.items())


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _cut(tensor: Tensor, held: range, rows: range) -> Tensor:
    return tensor if rows == held else tensor[rows.start - held.start : rows.stop - held.start]
