"""A checkpoint's leaves, checked and put in the places of a state's."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fstep.checkpoint.all_ranks import on_all_ranks
from fstep.checkpoint.arrays import spec_of, torch_dtype
from fstep.checkpoint.carry import with_room_for_carry
from fstep.checkpoint.checksums import checksum
from fstep.checkpoint.directory import Directory, Entry
from fstep.checkpoint.errors import WrongLeafError
from fstep.checkpoint.leaf_names import named_tensors, with_tensors
from fstep.checkpoint.manifest import Manifest
from fstep.checkpoint.pieces import Piece, is_carry, leaf_of, rows_held
from fstep.checkpoint.reader import Wanted, read_leaves
from fstep.core import FrozenDict, Selector, TrainState, listing, selected
from fstep.core.shapes import compiled_shapes
from fstep.distributed.sharding import local_part
from fstep.distributed.world import World


@dataclass(frozen=True)
class RestoreReport:
    """The names of the leaves that a partial restore took, and of those that it left.

    Attributes:
        step: The step of the checkpoint.
        restored: The leaves that now have the checkpoint's values.
        left_out: The leaves that keep the values of `like`.
        unused: The checkpoint's leaves that were not read.
    """

    step: int
    restored: tuple[str, ...]
    left_out: tuple[str, ...]
    unused: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"Restored {len(self.restored)} leaves from step {self.step}.\n"
            f"  left out of the state: {listing(self.left_out)}\n"
            f"  unused in the checkpoint: {listing(self.unused)}"
        )


def restore_all(directory: Directory, world: World, entry: Entry, like: TrainState) -> TrainState:
    with on_all_ranks(world, f"the check of {entry.path.name}"):
        manifest = directory.verify(entry, afresh=True, among=world).seen_by(world)
        skips_carry = manifest.carry_is_foreign_to(world)
        like = like if skips_carry else with_room_for_carry(like, manifest)
        targets = named_tensors(like)
    sources = {k: k for k in (*targets, *manifest.leaves) if not (skips_carry and is_carry(k))}
    state = with_tensors(like, _load(directory, world, entry, manifest, targets, sources))
    if len(manifest.shapes) == world.size:
        compiled_shapes(state).update(copy.deepcopy(manifest.shapes[world.rank]))
    if skips_carry:
        warnings.warn(_foreign_carry(entry, manifest, world), stacklevel=6)
    return state


def restore_some(
    directory: Directory,
    world: World,
    entry: Entry,
    like: TrainState,
    only: Selector,
    skip: Selector,
) -> tuple[TrainState, RestoreReport]:
    """Restore the selected leaves from one checkpoint.

    Only the leaves that are read need be sound, so weights outlive damage elsewhere.
    """
    with on_all_ranks(world, f"the choice of leaves from {entry.path.name}"):
        manifest, targets = directory.manifest(entry).seen_by(world), named_tensors(like)
        chosen = _chosen(manifest, targets, only, skip)
    skips_carry = manifest.carry_is_foreign_to(world)
    sources = {k: source for k, source in chosen.items() if not (skips_carry and is_carry(k))}
    tensors = _load(directory, world, entry, manifest, targets, sources)
    used = set(sources.values())
    if sources != chosen:
        warnings.warn(_foreign_carry(entry, manifest, world), stacklevel=5)
    return with_tensors(like, tensors), RestoreReport(
        entry.step,
        restored=tuple(sources),
        left_out=tuple(name for name in targets if name not in sources),
        unused=tuple(name for name in manifest.leaves if name not in used),
    )


def _chosen(
    manifest: Manifest, targets: Mapping[str, Tensor], only: Selector, skip: Selector
) -> dict[str, str]:
    """The leaves that the selectors take, each with the stored one that it is to come from."""
    sources = {name: _source(name, manifest) for name in targets}
    taken = set(sources.values())
    sources |= {name: name for name in manifest.leaves if name not in taken}
    outlines = {
        name: torch.empty(leaf.spec.shape, dtype=torch_dtype(leaf.spec.dtype), device="meta")
        for name, leaf in manifest.leaves.items()
    }
    candidates = FrozenDict(
        {name: targets[name] if name in targets else outlines[name] for name in sources},
        {name: (name.partition("/")[0], name.rpartition("/")[2]) for name in sources},
    )
    chosen = set(selected(only, candidates, "only")) - set(selected(skip, candidates, "skip"))
    if not chosen:
        raise ValueError(f"only={only!r} and skip={skip!r} leave nothing to restore.")
    return {name: source for name, source in sources.items() if name in chosen}


def _foreign_carry(entry: Entry, manifest: Manifest, world: World) -> str:
    return (
        f"The carry is not restored, and stays that of the state you gave. A carry goes with one "
        f"rank's batches, and {entry.path} has those of {manifest.ranks} ranks, not {world.size}."
    )


def _source(name: str, manifest: Manifest) -> str:
    """A weight that was trained may be frozen now, and the reverse."""
    field, _, key = name.partition("/")
    if field in ("params", "frozen") and name not in manifest.leaves:
        other = f"{'frozen' if field == 'params' else 'params'}/{key}"
        return other if other in manifest.leaves else name
    return name


def _load(
    directory: Directory,
    world: World,
    entry: Entry,
    manifest: Manifest,
    targets: Mapping[str, Tensor],
    sources: Mapping[str, str],
) -> dict[str, Tensor]:
    """New tensors for `targets`. `sources` has the stored leaf that each is to come from."""
    with on_all_ranks(world, f"the comparison with {entry.path.name}") as held:
        _require_fit(entry, manifest, targets, sources)
        wanted = {k: Wanted(s, manifest.leaves[s], targets[k]) for k, s in sources.items()}
        held.local = {
            name: Piece(rows_held(like), checksum(local_part(like)), None)
            for name, (_, leaf, like) in wanted.items()
            if name.startswith("frozen/") or not leaf.is_saved
        }
    # Frozen weights that are right already go on sharing the module's memory.
    for name in held.local:
        if _is_stored(wanted[name], held.local[name], [pieces.get(name) for pieces in held.all]):
            del wanted[name]
    try:
        with on_all_ranks(world, f"the reading of {entry.path.name}"):
            tensors = _read(directory, entry, wanted)
    except WrongLeafError:
        directory.condemn(entry, manifest)
        raise
    return tensors


def _is_stored(wanted: Wanted, local: Piece, everyones: list[Piece | None]) -> bool:
    """Whether a leaf has the stored values. Its checksum needs all rows, but none from a replica
    of this rank, which may differ."""
    others = [piece for piece in everyones if piece is not None and piece.rows != local.rows]
    whole = leaf_of(wanted.leaf.spec, [local, *others])
    return whole is not None and whole.crc32 == wanted.leaf.crc32


def _read(directory: Directory, entry: Entry, wanted: Mapping[str, Wanted]) -> dict[str, Tensor]:
    if absent := [name for name, request in wanted.items() if not request.leaf.is_saved]:
        raise ValueError(
            f"The checkpoint {entry.path} was saved with save_frozen=False, and on other frozen "
            f"weights than these: {listing(absent)}. Load the same base model first, or accept "
            'this one with restore_partial(like=state, skip="frozen").'
        )
    try:
        return read_leaves(entry.path, wanted)
    except WrongLeafError:
        raise
    except Exception:
        directory.verify(entry, afresh=True)  # Says so, if damage is the cause.
        raise


def _require_fit(
    entry: Entry, manifest: Manifest, targets: Mapping[str, Tensor], sources: Mapping[str, str]
) -> None:
    """Orbax itself would ignore a wrong shape and cast a wrong dtype."""
    wrong = []
    for name, source in sources.items():
        stored = manifest.leaves[source].spec if source in manifest.leaves else "absent"
        expected = spec_of(targets[name]) if name in targets else "absent"
        if stored != expected:
            wrong.append(f"\n  {name} is {stored} in the checkpoint and {expected} in the state")
    if wrong:
        rest = f"\n  and {len(wrong) - 40} more" if len(wrong) > 40 else ""
        raise ValueError(
            f"The checkpoint {entry.path} does not fit this state:{''.join(wrong[:40])}{rest}\n"
            "Make the state with the model and transform that it was saved from, or choose the "
            "leaves to take with restore_partial(like=state, only=..., skip=...)."
        )
