"""`fstep.json`: what a checkpoint holds, and the checksums that vouch for it."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fstep.checkpoint import disk, extras
from fstep.checkpoint.arrays import Spec
from fstep.checkpoint.errors import CheckpointError, damaged
from fstep.checkpoint.pieces import Leaf, Piece, all_rows, is_carry, shard_name
from fstep.distributed.world import World

FORMAT = 2
FILE_NAME = "fstep.json"


@dataclass(frozen=True)
class Manifest:
    """A checkpoint's table of contents.

    Attributes:
        extras: Each rank's, in its encoded form. Format 1 has one, whoever wrote it.
        files: Every other file of the checkpoint.
        carries: Each rank's, if there were several. That of one process is among the `leaves`.
    """

    step: int
    metrics: Mapping[str, float]
    extras: tuple[Any, ...]
    leaves: Mapping[str, Leaf]
    files: Mapping[str, disk.Digest]
    carries: tuple[Mapping[str, Leaf], ...] = ()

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
            "format": 1 if self._fits_format_1() else 2,
            "step": self.step,
            "metrics": extras.encode(self.metrics, "metrics"),
            "leaves": _encoded(self.leaves),
            "files": {name: digest._asdict() for name, digest in self.files.items()},
        }
        if content["format"] == 1:
            content["extra"] = self.extras[0]
        else:
            ranks = zip(self.carries, self.extras, strict=True)
            content["ranks"] = [{"carry": _encoded(carry), "extra": x} for carry, x in ranks]
        text = json.dumps({**content, "crc32": _checksum(content)}, allow_nan=False)
        (folder / FILE_NAME).write_bytes(text.encode() + b"\n")

    @staticmethod
    def read(folder: Path) -> "Manifest":
        with disk.reading(folder, FILE_NAME):
            text = (folder / FILE_NAME).read_bytes()
        try:
            content = json.loads(text)
            if (version := content["format"]) > FORMAT:
                raise CheckpointError(
                    f"The checkpoint {folder} is in format {version}, which is newer than this "
                    f"version of fstep can read (up to {FORMAT}). Upgrade fstep."
                )
            if content.pop("crc32") != _checksum(content):
                raise damaged(folder, f"{FILE_NAME} does not match its checksum")
            ranks = content["ranks"] if version > 1 else []
            return Manifest(
                content["step"],
                extras.decode(content["metrics"]),
                tuple(record["extra"] for record in ranks or [content]),
                _decoded(content["leaves"]),
                {name: disk.Digest(**record) for name, record in content["files"].items()},
                tuple(_decoded(record["carry"]) for record in ranks),
            )
        except (ValueError, KeyError, TypeError) as error:
            raise damaged(folder, f"{FILE_NAME} is cut short or garbled") from error

    def _fits_format_1(self) -> bool:
        """Whether rank 0 has all that there is."""
        shards = [[piece.shard for piece in leaf.pieces] for leaf in self.leaves.values()]
        is_on_first = all(names in ([None], [shard_name(0)]) for names in shards)
        has_one_extra = len(set(map(json.dumps, self.extras))) == 1
        return self.ranks == 1 or (is_on_first and has_one_extra and not any(self.carries))


def _encoded(leaves: Mapping[str, Leaf]) -> dict[str, Any]:
    def place(pieces: tuple[Piece, ...]) -> dict[str, Any]:
        if len(pieces) == 1:
            return {"shard": pieces[0].shard}
        return {"pieces": [[p.shard, p.rows.start, p.rows.stop, p.crc32] for p in pieces]}

    return {
        name: {**leaf.spec._asdict(), "crc32": leaf.crc32, **place(leaf.pieces)}
        for name, leaf in leaves.items()
    }


def _decoded(leaves: Mapping[str, Any]) -> dict[str, Leaf]:
    def leaf(record: Mapping[str, Any]) -> Leaf:
        spec = Spec(record["dtype"], tuple(record["shape"]))
        if "pieces" in record:
            pieces = [Piece(range(a, b), crc32, shard) for shard, a, b, crc32 in record["pieces"]]
        else:
            pieces = [Piece(all_rows(spec.shape), record["crc32"], record["shard"])]
        return Leaf(spec, record["crc32"], tuple(pieces))

    return {name: leaf(record) for name, record in leaves.items()}


def _checksum(content: Any) -> int:
    return zlib.crc32(json.dumps(content, separators=(",", ":")).encode())
