"""`fstep.json`: what a checkpoint holds, and the checksums that vouch for it."""

import functools
import json
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fstep.checkpoint import disk, extras
from fstep.checkpoint.arrays import Spec
from fstep.checkpoint.errors import CheckpointError, damaged
from fstep.checkpoint.pieces import Leaf, Piece, all_rows, is_carry, shard_name
from fstep.core.shapes import CompiledShapes
from fstep.distributed.world import World

FORMAT = 3
FILE_NAME = "fstep.json"


@dataclass(frozen=True)
class Manifest:
    """A checkpoint's table of contents.

    Attributes:
        extras: Each rank's, in its encoded form. Format 1 has one, whoever wrote it.
        files: Every other file of the checkpoint.
        carries: Each rank's, if there were several. That of one process is among the `leaves`.
        shapes: Those that each rank has compiled graphs for, if any has.
    """

    step: int
    metrics: Mapping[str, float]
    extras: tuple[Any, ...]
    leaves: Mapping[str, Leaf]
    files: Mapping[str, disk.Digest]
    carries: tuple[Mapping[str, Leaf], ...] = ()
    shapes: tuple[CompiledShapes, ...] = ()

    @property
    def ranks(self) -> int:
        return len(self.extras)

    def place_of(self, world: World) -> int:
        """The rank whose carry and extra this one sees."""
        return world.rank if world.size == self.ranks else 0

    def seen_by(self, world: World) -> "Manifest":
        """With one rank's carry among the leaves."""
        carry = self.carries[self.place_of(world)] if self.carries else {}
        return replace(self, leaves={**self.leaves, **carry})

    def carry_is_foreign_to(self, world: World) -> bool:
        """A carry goes with one rank's batches, and means nothing to another number of ranks."""
        return world.size != self.ranks and (any(self.carries) or any(map(is_carry, self.leaves)))

    def write(self, folder: Path) -> None:
        content = {
            "format": self._oldest_format(),
            "step": self.step,
            "metrics": extras.encode(self.metrics, "metrics"),
            "leaves": _encoded(self.leaves),
            "files": {name: digest._asdict() for name, digest in self.files.items()},
        }
        if content["format"] == 1:
            content["extra"] = self.extras[0]
        else:
            ranks = zip(self.carries or ({},), self.extras, strict=True)
            content["ranks"] = [{"carry": _encoded(carry), "extra": x} for carry, x in ranks]
        if any(self.shapes):
            content["shapes"] = self.shapes
        text = json.dumps({**content, "crc32": _checksum(content)}, allow_nan=False)
        (folder / FILE_NAME).write_bytes(text.encode() + b"\n")

    @staticmethod
    def read(folder: Path) -> "Manifest":
        with disk.reading(folder, FILE_NAME):
            text = (folder / FILE_NAME).read_bytes()
        try:
            content, is_intact = _parsed(text)
            if (version := content["format"]) > FORMAT:
                raise CheckpointError(
                    f"The checkpoint {folder} is in format {version}, which is newer than this "
                    f"version of fstep can read (up to {FORMAT}). Upgrade fstep."
                )
            if not is_intact:
                raise damaged(folder, f"{FILE_NAME} does not match its checksum")
            ranks = content["ranks"] if version > 1 else []
            return Manifest(
                content["step"],
                extras.decode(content["metrics"]),
                tuple(record["extra"] for record in ranks or [content]),
                _Decoded(content["leaves"]),
                {name: disk.Digest(**record) for name, record in content["files"].items()},
                tuple(_Decoded(record["carry"]) for record in ranks),
                tuple(content.get("shapes", ())),
            )
        except (ValueError, KeyError, TypeError) as error:
            raise damaged(folder, f"{FILE_NAME} is cut short or garbled") from error

    def _oldest_format(self) -> int:
        """The first that can hold this checkpoint, so that the most versions open it."""
        leaves = (leaf for table in (self.leaves, *self.carries) for leaf in table.values())
        if any(piece.offset is not None for leaf in leaves for piece in leaf.pieces):
            return 3
        return 1 if self._fits_format_1() else 2

    def _fits_format_1(self) -> bool:
        """Whether rank 0 has all that there is."""
        shards = [[piece.shard for piece in leaf.pieces] for leaf in self.leaves.values()]
        is_on_first = all(names in ([None], [shard_name(0)]) for names in shards)
        has_one_extra = len(set(map(json.dumps, self.extras))) == 1
        return self.ranks == 1 or (is_on_first and has_one_extra and not any(self.carries))


def _encoded(leaves: Mapping[str, Leaf]) -> dict[str, Any]:
    def place(pieces: tuple[Piece, ...]) -> dict[str, Any]:
        if len(pieces) > 1:
            return {"pieces": list(map(listed, pieces))}
        _, _, shard, offset = pieces[0]
        return {"shard": shard} if offset is None else {"shard": shard, "offset": offset}

    def listed(piece: Piece) -> list[Any]:
        offset = [] if piece.offset is None else [piece.offset]
        return [piece.shard, piece.rows.start, piece.rows.stop, piece.crc32, *offset]

    return {
        name: {**leaf.spec._asdict(), "crc32": leaf.crc32, **place(leaf.pieces)}
        for name, leaf in leaves.items()
    }


class _Decoded(Mapping[str, Leaf]):
    """Leaves that are decoded when asked for. Most readers of a manifest want none of them."""

    def __init__(self, records: Mapping[str, Any]) -> None:
        self._records = records

    def __getitem__(self, name: str) -> Leaf:
        record = self._records[name]
        spec, crc32 = Spec(record["dtype"], tuple(record["shape"])), record["crc32"]
        if "pieces" in record:
            pieces = [Piece(range(a, b), c, shard, *at) for shard, a, b, c, *at in record["pieces"]]
        else:
            pieces = [Piece(all_rows(spec.shape), crc32, record["shard"], record.get("offset"))]
        return Leaf(spec, crc32, tuple(pieces))

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)


@functools.lru_cache(maxsize=8)
def _parsed(text: bytes) -> tuple[Any, bool]:
    """The content, and whether it matches its checksum. Each save reads the last few again."""
    content = dict(json.loads(text))
    return content, content.pop("crc32", None) == _checksum(content)


def _checksum(content: Any) -> int:
    return zlib.crc32(json.dumps(content, separators=(",", ":")).encode())
