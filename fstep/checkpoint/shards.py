"""One rank's share of a checkpoint, and the manifest that all the shares make up."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from fstep.checkpoint import disk, orbax_io
from fstep.checkpoint.arrays import Spec, spec_of, to_numpy
from fstep.checkpoint.checksums import FrozenChecksums, array_checksum, fingerprints
from fstep.checkpoint.errors import CheckpointError
from fstep.checkpoint.manifest import Manifest
from fstep.checkpoint.packing import pack
from fstep.checkpoint.pieces import (
    Leaf,
    Piece,
    has_replicas,
    is_carry,
    is_written_by,
    leaf_of,
    rows_held,
    shard_name,
)
from fstep.core import listing
from fstep.core.shapes import CompiledShapes
from fstep.distributed.sharding import local_part
from fstep.distributed.world import World


@dataclass(frozen=True)
class ShardMetadata:
    """A rank's description of its state. `pieces` and `files` are complete once it is written."""

    specs: Mapping[str, Spec]
    rows: Mapping[str, range]
    fingerprints: Mapping[str, int]
    pieces: Mapping[str, Piece]
    extra: Any
    shapes: CompiledShapes
    files: Mapping[str, disk.Digest] = field(default_factory=dict)


class SavePlanner:
    """The planner that chooses which leaves and rows this rank writes."""

    def __init__(self, world: World, save_frozen: bool) -> None:
        self._world, self._save_frozen, self._frozen = world, save_frozen, FrozenChecksums()

    def to_write(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: x for name, x in self._written_here(tensors).items() if self._is_saved(name)}

    def share(
        self, tensors: Mapping[str, Tensor], extra: Any, shapes: CompiledShapes
    ) -> ShardMetadata:
        # What is stored comes first in a manifest.
        specs = {k: spec_of(tensors[k]) for k in sorted(tensors, key=self._is_saved, reverse=True)}
        rows = {name: rows_held(leaf) for name, leaf in tensors.items()}
        replicated = {
            name: local_part(leaf)
            for name, leaf in tensors.items()
            if self._world.size > 1 and has_replicas(name, leaf)
        }
        unsaved = {
            name: Piece(rows[name], self._frozen.of(name, part), None)
            for name, part in self._written_here(tensors).items()
            if not self._is_saved(name)
        }
        return ShardMetadata(
            specs, rows, fingerprints(replicated), unsaved, extra, copy.deepcopy(shapes)
        )

    def _written_here(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        rank = self._world.rank
        return {k: local_part(leaf) for k, leaf in tensors.items() if is_written_by(rank, k, leaf)}

    def _is_saved(self, name: str) -> bool:
        return self._save_frozen or not name.startswith("frozen/")


def write_shard(
    draft: Path,
    rank: int,
    share: ShardMetadata,
    tensors: Mapping[str, Tensor],
    digests: disk.Digests,
) -> ShardMetadata:
    """Put a rank's tensors on the disk, in a folder of its own."""
    shard = shard_name(rank)
    parts = {name: to_numpy(part) for name, part in tensors.items()}
    # Orbax refuses empty arrays, and the manifest says all that there is to say of them.
    arrays, offsets = pack({name: part for name, part in parts.items() if part.size}, share.specs)
    pieces = {
        name: Piece(share.rows[name], array_checksum(part), shard, offsets.get(name))
        for name, part in parts.items()
    }
    files = {}
    if arrays:
        orbax_io.write(folder := draft / shard, arrays)
        files = {f"{shard}/{name}": digests.of(folder / name) for name in disk.files_in(folder)}
        for path in (*folder.rglob("*"), folder):
            disk.sync(path)
    return replace(share, pieces={**share.pieces, **pieces}, files=files)


def manifest_of(
    step: int, metrics: Mapping[str, float], shares: Sequence[ShardMetadata]
) -> Manifest:
    extras = tuple(share.extra for share in shares)
    shapes = tuple(share.shapes for share in shares)
    files = {name: digest for share in shares for name, digest in share.files.items()}
    if len(shares) == 1:
        return Manifest(step, metrics, extras, _leaves(shares[0].specs, shares), files, (), shapes)
    common = [{k: spec for k, spec in share.specs.items() if not is_carry(k)} for share in shares]
    for rank, specs in enumerate(common):
        if others := sorted({name for name, _ in specs.items() ^ common[0].items()}):
            raise CheckpointError(
                f"The states of ranks 0 and {rank} differ in the form of {listing(others)}. Ranks "
                "that each train their own model make their checkpointers within fstep.alone()"
            )
    carries = tuple(
        _leaves({k: spec for k, spec in of_rank.specs.items() if is_carry(k)}, [of_rank])
        for of_rank in shares
    )
    return Manifest(step, metrics, extras, _leaves(common[0], shares), files, carries, shapes)


def drifted(shares: Sequence[ShardMetadata]) -> list[str]:
    """The leaves of which two ranks hold the same rows with other bits."""
    seen: dict[tuple[str, range], set[int]] = {}
    for share in shares:
        for name, value in share.fingerprints.items():
            seen.setdefault((name, share.rows[name]), set()).add(value)
    return list(dict.fromkeys(name for (name, _), values in seen.items() if len(values) > 1))


def _leaves(specs: Mapping[str, Spec], shares: Sequence[ShardMetadata]) -> dict[str, Leaf]:
    leaves = {}
    for name, spec in specs.items():
        leaf = leaf_of(spec, (share.pieces[name] for share in shares if name in share.pieces))
        if leaf is None:
            raise CheckpointError(
                f"Some rows of {name} are on ranks that take no part in this save. Make the "
                "checkpointer after the process group and outside fstep.alone(), or save "
                "fstep.unshard(state)"
            )
        leaves[name] = leaf
    return leaves
