"""A checkpoint's leaves, checked and put in the places of a state's."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fstep.checkpoint import orbax_io
from fstep.checkpoint.arrays import checksum, from_numpy, placed_like, spec_of, torch_dtype
from fstep.checkpoint.carry import with_room_for_carry
from fstep.checkpoint.directory import Directory, Entry
from fstep.checkpoint.errors import damaged
from fstep.checkpoint.manifest import SHARD, Manifest
from fstep.checkpoint.naming import named_tensors, with_tensors
from fstep.core.frozen import FrozenDict
from fstep.core.messages import listing
from fstep.core.selectors import Selector, selected
from fstep.core.state import TrainState


@dataclass(frozen=True)
class RestoreReport:
    """What a partial restore did, by the names of the leaves.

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


def restore_all(directory: Directory, entry: Entry, like: TrainState) -> TrainState:
    manifest = directory.verify(entry, afresh=True)
    like = with_room_for_carry(like, manifest)
    own = named_tensors(like)
    sources = {name: name for name in (*own, *manifest.leaves)}
    return with_tensors(like, _load(directory, entry, manifest, own, sources))


def restore_some(
    directory: Directory, entry: Entry, like: TrainState, only: Selector, skip: Selector
) -> tuple[TrainState, RestoreReport]:
    """Only the leaves that are read need be sound, so weights outlive damage elsewhere."""
    manifest, own = directory.manifest(entry), named_tensors(like)
    sources = {name: _source(name, manifest) for name in own}
    taken = set(sources.values())
    sources |= {name: name for name in manifest.leaves if name not in taken}
    outlines = {
        name: torch.empty(leaf.spec.shape, dtype=torch_dtype(leaf.spec.dtype), device="meta")
        for name, leaf in manifest.leaves.items()
    }
    candidates = FrozenDict(
        {name: own[name] if name in own else outlines[name] for name in sources},
        {name: (name.partition("/")[0], name.rpartition("/")[2]) for name in sources},
    )
    chosen = set(selected(only, candidates, "only")) - set(selected(skip, candidates, "skip"))
    if not chosen:
        raise ValueError(f"only={only!r} and skip={skip!r} leave nothing to restore.")
    sources = {name: source for name, source in sources.items() if name in chosen}
    tensors, used = _load(directory, entry, manifest, own, sources), set(sources.values())
    return with_tensors(like, tensors), RestoreReport(
        entry.step,
        restored=tuple(sources),
        left_out=tuple(name for name in own if name not in chosen),
        unused=tuple(name for name in manifest.leaves if name not in used),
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
    entry: Entry,
    manifest: Manifest,
    own: Mapping[str, Tensor],
    sources: Mapping[str, str],
) -> dict[str, Tensor]:
    """New tensors for `own`. `sources` has the stored leaf that each is to come from."""
    _require_fit(entry, manifest, own, sources)
    # Frozen weights that are right already go on sharing the module's memory.
    wanted = {
        name: manifest.leaves[source]
        for name, source in sources.items()
        if not (name.startswith("frozen/") or manifest.leaves[source].shard is None)
        or checksum(own[name]) != manifest.leaves[source].crc32
    }
    if absent := [name for name, leaf in wanted.items() if leaf.shard is None]:
        raise ValueError(
            f"The checkpoint {entry.path} was saved with save_frozen=False, and on other frozen "
            f"weights than these: {listing(absent)}. Load the same base model first, or accept "
            'this one with restore_partial(like=state, skip="frozen").'
        )
    try:
        arrays = orbax_io.read(entry.path / SHARD, [sources[k] for k in wanted if own[k].numel()])
    except Exception:
        directory.verify(entry, afresh=True)  # Says so, if damage is the cause.
        raise
    tensors = {}
    for name, leaf in wanted.items():
        array = arrays.pop(sources[name], np.empty(0))  # One by one, to hold a single copy.
        values = from_numpy(array, leaf.spec) if array.nbytes == own[name].nbytes else None
        if values is None or checksum(values) != leaf.crc32:
            directory.condemn(entry, manifest)
            raise damaged(entry.path, f"{sources[name]} does not match its checksum")
        tensors[name] = placed_like(own[name], values)
    return tensors


def _require_fit(
    entry: Entry, manifest: Manifest, own: Mapping[str, Tensor], sources: Mapping[str, str]
) -> None:
    """Orbax itself would ignore a wrong shape and cast a wrong dtype."""
    wrong = []
    for name, source in sources.items():
        stored = manifest.leaves[source].spec if source in manifest.leaves else "absent"
        expected = spec_of(own[name]) if name in own else "absent"
        if stored != expected:
            wrong.append(f"\n  {name} is {stored} in the checkpoint and {expected} in the state")
    if wrong:
        rest = f"\n  and {len(wrong) - 40} more" if len(wrong) > 40 else ""
        raise ValueError(
            f"The checkpoint {entry.path} does not fit this state:{''.join(wrong[:40])}{rest}\n"
            "Make the state with the model and transform that it was saved from, or choose the "
            "leaves to take with restore_partial(like=state, only=..., skip=...)."
        )
