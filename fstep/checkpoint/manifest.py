"""`fstep.json`: what a checkpoint holds, and the checksums that vouch for it."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fstep.checkpoint import disk, extras
from fstep.checkpoint.arrays import Spec
from fstep.checkpoint.errors import CheckpointError, damaged

FORMAT = 1
FILE_NAME = "fstep.json"
SHARD = "shard_0"


class Leaf(NamedTuple):
    """A tensor of the state. `shard` is the folder that has its values, unless none has."""

    spec: Spec
    crc32: int
    shard: str | None


@dataclass(frozen=True)
class Manifest:
    """`extra` is in its encoded form. `files` has every other file of the checkpoint."""

    step: int
    metrics: Mapping[str, float]
    extra: Any
    leaves: Mapping[str, Leaf]
    files: Mapping[str, disk.Digest]

    def write(self, folder: Path) -> None:
        content = {
            "format": FORMAT,
            "step": self.step,
            "metrics": extras.encode(self.metrics, "metrics"),
            "leaves": {
                name: {**leaf.spec._asdict(), "crc32": leaf.crc32, "shard": leaf.shard}
                for name, leaf in self.leaves.items()
            },
            "files": {name: digest._asdict() for name, digest in self.files.items()},
            "extra": self.extra,
        }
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
            return Manifest(
                content["step"],
                extras.decode(content["metrics"]),
                content["extra"],
                {
                    name: Leaf(Spec(own["dtype"], tuple(own["shape"])), own["crc32"], own["shard"])
                    for name, own in content["leaves"].items()
                },
                {name: disk.Digest(**own) for name, own in content["files"].items()},
            )
        except (ValueError, KeyError, TypeError) as error:
            raise damaged(folder, f"{FILE_NAME} is cut short or garbled") from error


def _checksum(content: Any) -> int:
    return zlib.crc32(json.dumps(content, separators=(",", ":")).encode())
