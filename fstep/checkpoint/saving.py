"""The part of a save that runs in the background."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from fstep.checkpoint import disk, orbax_io
from fstep.checkpoint.arrays import checksum, spec_of, to_numpy
from fstep.checkpoint.directory import Directory, Entry
from fstep.checkpoint.errors import CheckpointError
from fstep.checkpoint.manifest import SHARD, Leaf, Manifest
from fstep.checkpoint.retention import Retention, in_force

_TENSORSTORE_DETAILS = re.compile(r" \[[a-z_ ]+='.*", re.DOTALL)


@dataclass(frozen=True)
class Snapshot:
    """All that a save writes. It shares nothing with the loop."""

    step: int
    tensors: Mapping[str, Tensor]
    unsaved: Mapping[str, Leaf]
    metrics: Mapping[str, float]
    extra: Any


def save(snapshot: Snapshot, directory: Directory, retention: Retention) -> list[str]:
    """Write a checkpoint, and only then delete others. Returns warnings for the caller."""
    step = snapshot.step
    try:
        disk.make_folder(directory.path)
        with disk.sole_writer(directory.path):
            return _save(snapshot, directory, retention)
    except Exception as error:
        reason = _TENSORSTORE_DETAILS.sub("", str(error)) or type(error).__name__
        raise CheckpointError(
            f"Saving step {step} in {directory.path} failed: {reason}. The earlier checkpoints "
            "are as they were. Remove the cause, such as a full disk, and save again."
        ) from error


def _save(snapshot: Snapshot, directory: Directory, retention: Retention) -> list[str]:
    step = snapshot.step
    leaves = {k: Leaf(spec_of(t), checksum(t), SHARD) for k, t in snapshot.tensors.items()}
    manifest = Manifest(step, snapshot.metrics, snapshot.extra, {**leaves, **snapshot.unsaved}, {})
    precious, repeated = None, None
    if old := next(in_force(directory, directory.entries(step)), None):
        before = directory.manifest(old)
        has_other_weights = _values(before, "params/") != _values(manifest, "params/")
        if _values(before) == _values(manifest):
            repeated = old
            extra = before.extra if manifest.extra is None else manifest.extra
            manifest = replace(
                manifest, metrics={**before.metrics, **manifest.metrics}, extra=extra
            )
        elif has_other_weights or old in retention.best_of(directory):
            precious = old
    if not directory.goes_on_to(step):
        entries = directory.entries()
        if next(in_force(directory, entries), repeated) != repeated:
            directory.strangers.update(entries)

    with directory.draft(step) as draft:
        # Orbax refuses empty arrays, and the manifest says all that there is to say of them.
        arrays = {name: to_numpy(t) for name, t in snapshot.tensors.items() if t.numel()}
        orbax_io.write(draft / SHARD, arrays)
        files = {name: directory.digests.of(draft / name) for name in disk.files_in(draft)}
        replace(manifest, files=files).write(draft)
        new = directory.publish(draft, step)
    directory.note_position(step)

    try:
        return _tidy(directory, retention, new, precious)
    except OSError as error:
        return [f"Step {step} was saved, but an old checkpoint could not be deleted: {error}"]


def _tidy(
    directory: Directory, retention: Retention, new: Entry, precious: Entry | None
) -> list[str]:
    notes = []
    if directory.strangers:
        notes.append(
            f"{directory.path} holds checkpoints that this run did not resume from. Call `resume` "
            "to go on with them, or give a new run its own directory. None is deleted: those that "
            f"would be go to {directory.shelter}. Until then, `best_step` may choose one."
        )
    if precious is not None and precious not in directory.strangers:
        notes.append(
            f"Step {new.step} was saved again with other values. The checkpoint that it replaces "
            "had other weights or was among the best, and is now in "
            f"{directory.set_aside(precious)}."
        )
    for entry in directory.entries(new.step):
        if entry != new:
            directory.delete(entry)
    directory.simplify_name(new)
    retention.prune(directory, new.step)
    later = [entry for entry in directory.entries() if entry.step > new.step]
    if ahead := next(in_force(directory, later), None):
        notes.append(
            f"This run is behind {ahead.path}, which `resume` would take. Later checkpoints stay "
            "until the run reaches them: move them away, or give the run its own directory."
        )
    return notes


def _values(manifest: Manifest, prefix: str = "") -> dict[str, Any]:
    leaves = manifest.leaves.items()
    return {name: (leaf.spec, leaf.crc32) for name, leaf in leaves if name.startswith(prefix)}
