"""The part of a save that runs in the background."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from fstep.checkpoint import disk
from fstep.checkpoint.all_ranks import on_all_ranks
from fstep.checkpoint.background import Job
from fstep.checkpoint.directory import Directory, Entry
from fstep.checkpoint.errors import CheckpointError, reason_of, unshared
from fstep.checkpoint.lock import WriteLock
from fstep.checkpoint.manifest import Manifest
from fstep.checkpoint.retention import Retention, in_force
from fstep.checkpoint.shards import ShardMetadata, drifted, manifest_of, write_shard
from fstep.core import listing
from fstep.distributed.world import RankError, World

# The connection that all saves of these ranks use, and the last job that was given it.
_lines: WeakKeyDictionary[World, tuple[World, Job[Any]]] = WeakKeyDictionary()
_turn = threading.Lock()  # Checkpointers of one process may share a directory.


@dataclass(frozen=True)
class Snapshot:
    """A copy of a state that is waiting to be written.

    All that a rank writes. It shares nothing with the loop. `wait` returns once `tensors` have
    arrived from their devices.
    """

    step: int
    tensors: Mapping[str, Tensor]
    share: ShardMetadata
    metrics: Mapping[str, float]
    wait: Callable[[], None]


def start_in_order(job: Job[list[str]], world: World, work: Callable[[World], list[str]]) -> None:
    """Start a save's job, after the one before it.

    Ranks run their saves in the order of the calls, over a connection that the loop leaves alone.
    One serves every checkpointer, since a process group's sockets stay open for good.
    """
    if world.size == 1:
        job.start(lambda: work(world))
        return
    line, previous = _lines.get(world) or (world.another(), Job())
    _lines[world] = line, job

    def after_previous() -> list[str]:
        previous.join()
        return work(line)

    job.start(after_previous)


def save(snapshot: Snapshot, directory: Directory, retention: Retention, world: World) -> list[str]:
    """Write a checkpoint, and only then delete others. Returns warnings for the caller."""
    try:
        return _save(snapshot, directory, retention, world)
    except RankError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"Saving step {snapshot.step} in {directory.path} failed: "
            f"{reason_of(error).removesuffix('.')}. The earlier checkpoints are as they were. "
            "Remove the cause, such as a full disk, and save again."
        ) from error


def _save(
    snapshot: Snapshot, directory: Directory, retention: Retention, world: World
) -> list[str]:
    """Rank 0 makes a draft, all write into it, and rank 0 publishes it."""
    step, leads = snapshot.step, world.rank == 0
    snapshot.wait()
    with ExitStack() as held:
        with on_all_ranks(world, f"the start of the save of step {step}") as drafts:
            disk.make_folder(directory.path)
            if leads:
                held.enter_context(_turn)
                held.enter_context(closing(WriteLock(directory.path)))  # Its owner may be gone.
                drafts.local = held.enter_context(directory.draft(step)).name
        draft = directory.path / drafts.all[0]
        with on_all_ranks(world, f"the writing of step {step}") as shares:
            if not draft.is_dir():
                raise unshared(directory.path)
            shares.local = write_shard(
                draft, world.rank, snapshot.share, snapshot.tensors, directory.digests
            )
        with on_all_ranks(world, f"the end of the save of step {step}") as notes:
            if leads:
                manifest = manifest_of(step, snapshot.metrics, shares.all)
                notes.local = _drift(shares.all) + _publish(draft, manifest, directory, retention)
    directory.note_position(step)
    return notes.all[0]


def _publish(
    draft: Path, manifest: Manifest, directory: Directory, retention: Retention
) -> list[str]:
    step, precious, repeated = manifest.step, None, None
    if old := next(in_force(directory, directory.entries(step)), None):
        before = directory.manifest(old)
        has_other_weights = _values(before, "params/") != _values(manifest, "params/")
        if _values(before) == _values(manifest):
            repeated, manifest = old, _merged(before, manifest)
        elif has_other_weights or old in retention.best_of(directory):
            precious = old
    if not directory.goes_on_to(step):
        entries = directory.entries()
        if next(in_force(directory, entries), repeated) != repeated:
            directory.strangers.update(entries)

    for name, digest in manifest.files.items():
        directory.digests.trust(draft / name, digest)  # Or retention would read every shard.
    manifest.write(draft)
    new = directory.publish(draft, step)
    try:
        return _tidy(directory, retention, new, precious)
    except OSError as error:
        return [f"Step {step} was saved, but an old checkpoint could not be deleted: {error}"]


def _merged(before: Manifest, now: Manifest) -> Manifest:
    """A state that is saved again keeps the metrics and the extras that are not given again."""
    extras = tuple(
        before.extras[before.place_of(World(rank, now.ranks))] if extra is None else extra
        for rank, extra in enumerate(now.extras)
    )
    return replace(now, metrics={**before.metrics, **now.metrics}, extras=extras)


def _drift(shares: Sequence[ShardMetadata]) -> list[str]:
    if not (names := drifted(shares)):
        return []
    return [
        f"The ranks hold different values of {listing(names)}, and the checkpoint has those of the "
        "first. Make the step with mesh=..., and change a state in the same way on every rank."
    ]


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


def _values(manifest: Manifest, prefix: str = "") -> dict[tuple[int, str], Any]:
    return {
        (place, name): (leaf.spec, leaf.crc32)
        for place, leaves in enumerate([manifest.leaves, *manifest.carries])
        for name, leaf in leaves.items()
        if name.startswith(prefix)
    }
