"""Saving a run as it goes, and taking it up again."""

import operator
import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, cast

from fstep.checkpoint import extras, orbax_io, writer
from fstep.checkpoint.all_ranks import on_all_ranks
from fstep.checkpoint.background import Job, fatal_at_exit
from fstep.checkpoint.directory import Directory, Entry
from fstep.checkpoint.latest import agreed_entries, newest
from fstep.checkpoint.leaf_names import named_tensors
from fstep.checkpoint.lock import WriteLock
from fstep.checkpoint.manifest import FILE_NAME, Manifest
from fstep.checkpoint.pieces import shard_name
from fstep.checkpoint.restore import RestoreReport, restore_all, restore_some
from fstep.checkpoint.retention import Retention, in_force
from fstep.checkpoint.scores import read_scores
from fstep.checkpoint.shards import SavePlanner
from fstep.checkpoint.staging import Staging
from fstep.checkpoint.tensor_rows import split_by_rows, split_like
from fstep.core import Selector, listing
from fstep.core.members import count_members, members_of, with_members
from fstep.core.shapes import compiled_shapes
from fstep.core.state import TrainState, require_state
from fstep.distributed.world import RankError, World, world


class Checkpointer:
    """The checkpoints of one run, in one directory.

        with fstep.Checkpointer("runs/a") as checkpoints:
            state = checkpoints.resume(state)
            ...
            checkpoints.save(state)

    Every method first waits for the save that is running, and raises if that one failed.

    From the first `save` until `close`, no other process can save in the directory. Any may read.

    If it is made while there is a process group, every rank must call `save`, `lock`, `resume`,
    `restore` and `restore_partial`, with one directory. Any rank may call the others by itself.

    Args:
        directory: A local or mounted folder. The first save creates it.
        keep: How many of the last checkpoints stay. `None` keeps all.
        best: The name of a metric given to `save`, by which the best checkpoints stay too. In a
            sweep, those of each member do.
        mode: Whether the best value is the "min" or the "max".
        keep_best: How many of the best stay.
        save_frozen: If false, only checksums of `state.frozen` are stored, and a restore takes
            those weights from the state that it is given.

    Raises:
        ValueError: An option is out of range, or `directory` is a URL or a single checkpoint.
        NotADirectoryError: A file is in the way of `directory`.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        keep: int | None = 3,
        best: str | None = None,
        mode: Literal["min", "max"] = "min",
        keep_best: int = 1,
        save_frozen: bool = True,
    ) -> None:
        self._retention = Retention(keep, best, mode, keep_best)
        self._directory = Directory(_checked_path(directory))
        self._world = world()
        self._staging, self._planner = Staging(), SavePlanner(self._world, save_frozen)
        self._job: Job[list[str]] | None = None
        self._lock: WriteLock | None = None
        self._resumed: Manifest | None = None
        self._warned: set[str] = set()
        orbax_io.import_orbax()  # It takes seconds, which the first save should not.

    @property
    def directory(self) -> Path:
        return self._directory.path

    @property
    def best(self) -> str | None:
        return self._retention.best

    @property
    def mode(self) -> str:
        return self._retention.mode

    def lock(self) -> None:
        """Keep other processes from saving in the directory, from now until `close`.

        `save` does this too. Call it first to have a second run refused before it trains.

        Raises:
            CheckpointError: Another live process saves there.
        """
        with on_all_ranks(self._world, "a call of `lock`"):
            self.wait()
            self._take_lock()

    def resume(self, state: TrainState) -> TrainState:
        """Take the run up again from the newest sound checkpoint.

        Damaged ones are skipped with a warning. If all are damaged, that is an error.

        Args:
            state: The state to start from if there is none, such as `step.init()`.

        Returns:
            The saved state, with the devices of `state`, or `state` itself if none was ever saved.

        Raises:
            CheckpointError: All checkpoints are damaged, or the newest has a newer format.
            ValueError: The checkpoint does not fit `state`.
        """
        self._begin_restore(state)
        self._resumed = None
        if agreed_entries(self._directory, self._world):
            entry, state = self._restored(state, None)
            self._resumed = self._directory.manifest(entry)
        for entry in self._directory.half_written():
            if self._resumed is None or entry.step > self._resumed.step:
                message = f"Skipping {entry.path}, a half-written checkpoint of step {entry.step}."
                warnings.warn(message, stacklevel=2)
        with self._staging.lock, suppress(MemoryError, TypeError):  # A save will report these.
            self._staging.prepare(self._planner.to_write(named_tensors(state)))
        return state

    def save(
        self, state: TrainState, metrics: Mapping[str, Any] | None = None, extra: Any = None
    ) -> None:
        """Copy the state and write it in the background. It may be donated at once.

        When the same state is saved again, it keeps the metrics and the extra that are not given
        again.

        Args:
            state: The state of the run.
            metrics: Numbers by name, among them the one that `best` names. For a stacked state,
                each may have an entry for each member, which is kept as "<name>/member_<index>".
            extra: Small data of your own: numbers, strings and tensors in dicts and lists.

        Raises:
            CheckpointError: The save before this one has failed, or another live process saves in
                the directory.
            TypeError: A leaf, a metric or `extra` cannot be stored.
            RankError: The ranks are at different steps, or one has died.
        """
        orbax_io.claim_for_this_process()
        with self._staging.lock, fatal_at_exit():
            by_rows = split_by_rows(state)
            with on_all_ranks(self._world, "a call of `save`") as steps:
                tensors, scores = named_tensors(by_rows), read_scores(metrics, count_members(state))
                encoded = extras.encode(extra, "extra")
                share = self._planner.share(tensors, encoded, compiled_shapes(state))
                steps.local = step = _step_of(state)
                self.wait()
                self._take_lock()
                copies = self._staging.copy(self._planner.to_write(tensors))
            if len(set(steps.all)) > 1:
                raise RankError(
                    f"The ranks are saving different steps, {listing(map(str, steps.all))}, so "
                    "nothing is saved. Decide when to save by `state.step`, not by the clock."
                )
            snapshot = writer.Snapshot(step, copies, share, scores, self._staging.wait)
            self._job, self._resumed = Job(), None
            work = partial(writer.save, snapshot, self._directory, self._retention)
            writer.start_in_order(self._job, self._world, work)
        if scores and (best := self.best) and not any(map(self._retention.counts, scores)):
            self._warn_once(
                f"The metrics given to `save` lack {best!r}, so this checkpoint cannot be the "
                f"best. They are {listing(map(repr, scores))}."
            )

    def restore(self, *, like: TrainState, step: int | None = None) -> TrainState:
        """Read a whole state back.

        The two must agree in names, shapes and dtypes, but for the carry, which may have changed
        its shape or have begun as `None`. `like` is not changed.

        Args:
            like: A state of the same step, such as `step.init()`, which gives the structure and the
                devices.
            step: The checkpoint's step. By default, that of the newest sound one.

        Returns:
            The state, with the devices and strides of `like`.

        Raises:
            FileNotFoundError: There is no such checkpoint.
            CheckpointError: It is damaged, or has a newer format.
            ValueError: It does not fit `like`.
        """
        self._begin_restore(like)
        return self._restored(like, step)[1]

    def restore_partial(
        self,
        *,
        like: TrainState,
        step: int | None = None,
        only: Selector = "*",
        skip: Selector = (),
    ) -> tuple[TrainState, RestoreReport]:
        """Read some of a state's leaves back.

        The selectors know a leaf by its whole name, such as "opt_state/ema/params/head.weight",
        by its first part and by its last. So `only=["params", "frozen", "buffers"]` takes the
        weights, and `skip="head.*"` leaves out a head with its moments and averages.

        Args:
            like: A state of the same step, such as `step.init()`, which gives the structure and the
                devices.
            step: The checkpoint's step. By default, that of the newest sound one.
            only: A selector of the leaves to take.
            skip: A selector of those among them to leave out.

        Returns:
            `like` with those leaves restored, and a report of what was left out.

        Raises:
            FileNotFoundError: There is no such checkpoint.
            CheckpointError: A selected leaf is damaged.
            ValueError: A selected leaf does not fit, or none is selected.
        """
        self._begin_restore(like)
        directory, ranks, rows = self._directory, self._world, split_by_rows(like)
        _, (state, report) = newest(
            directory, ranks, step, lambda e: restore_some(directory, ranks, e, rows, only, skip), 3
        )
        return split_like(state, like), report

    def extra(self, step: int | None = None, *, rank: int | None = None) -> Any:
        """Read the `extra` that was given to `save`.

        Args:
            step: The checkpoint's step. By default, that of the one just resumed from, or else of
                the newest sound one.
            rank: Whose extra to read. By default this rank's, or rank 0's if the number of ranks
                has changed.

        Returns:
            The data, or `None` if there is none.

        Raises:
            FileNotFoundError: There is no checkpoint of `step`.
            ValueError: It has no such rank.
        """
        if (manifest := self._manifest(step)) is None:
            return None
        rank = manifest.place_of(self._world) if rank is None else operator.index(rank)
        if rank < 0 or rank >= manifest.ranks > 1:
            raise ValueError(f"The checkpoint has ranks 0 to {manifest.ranks - 1}, and no {rank}.")
        return extras.decode(manifest.extras[rank % manifest.ranks])  # Equal ones are kept once.

    def metrics(self, step: int | None = None) -> dict[str, float]:
        """Read the metrics that were given to `save`.

        Args:
            step: The checkpoint's step, with the same default as for `extra`.

        Returns:
            A float for each name.

        Raises:
            FileNotFoundError: There is no checkpoint of `step`.
        """
        manifest = self._manifest(step)
        return {} if manifest is None else dict(manifest.metrics)

    def steps(self) -> list[int]:
        """List the sound checkpoints. The first call reads them all.

        Returns:
            Their steps, in order.
        """
        self.wait()
        return sorted(entry.step for entry in in_force(self._directory, self._directory.entries()))

    def best_step(self, *, member: int | None = None) -> int | None:
        """Find the best sound checkpoint.

        Args:
            member: Whose, in a sweep. By default, that of the member with the best value of all.

        Returns:
            Its step, or `None` if none has a finite value of `best`.

        Raises:
            ValueError: The checkpointer was made without `best`.
        """
        if self._retention.best is None:
            raise ValueError('best_step needs a metric, as in Checkpointer(..., best="loss").')
        self.wait()
        best = self._retention.best_of(self._directory, member=member)
        return best[0].step if best else None

    def restore_best(self, *, like: TrainState) -> TrainState:
        """Read the best checkpoint back. In a sweep, each member comes from its own best.

        Args:
            like: A state of the same step, as for `restore`.

        Returns:
            The state. A member that has never had a finite value of `best` is as it last was.

        Raises:
            FileNotFoundError: No checkpoint has a finite value of `best`.
            ValueError: The checkpointer was made without `best`, or `like` does not fit.
        """
        require_state(like)
        if (best := self.best_step()) is None:
            raise FileNotFoundError(
                f"No checkpoint in {self.directory} has a finite {self.best!r}."
            )
        if (size := count_members(like)) is None:
            return self.restore(like=like, step=best)
        steps = [self.best_step(member=index) for index in range(size)]
        result: TrainState | None = None
        for step in dict.fromkeys(steps):
            states = self.restore(like=like, step=step)
            rows = [index for index in range(size) if steps[index] == step]
            result = (
                states if result is None else with_members(result, rows, members_of(states, rows))
            )
        return cast(TrainState, result)

    def wait(self) -> None:
        """Return once the last save is safe on the disk.

        Raises:
            CheckpointError: The last save has failed.
        """
        if self._job is not None and self._job.is_unclaimed:
            for note in self._job.claim():
                self._warn_once(note)

    def close(self) -> None:
        """Wait, unlock the directory, and free the memory that saves copy into.

        The checkpointer can still be used.

        Raises:
            CheckpointError: The last save has failed.
        """
        try:
            self.wait()
        finally:
            self._staging.release()
            if self._lock is not None:
                self._lock.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Checkpointer({str(self.directory)!r})"

    def _take_lock(self) -> None:
        if self._world.rank != 0:
            return
        with suppress(OSError):  # The save itself reports a directory that cannot be written.
            self._lock = WriteLock(self.directory)
            if not self._lock.is_supported:
                self._warn_once(
                    f"The file system of {self.directory} has no locks, so a second run that "
                    "saves there would not be refused. Give each run its own directory."
                )

    def _begin_restore(self, like: TrainState) -> None:
        with on_all_ranks(self._world, "a call of `resume` or `restore`"):
            require_state(like)
            self.wait()

    def _restored(self, like: TrainState, step: int | None) -> tuple[Entry, TrainState]:
        directory, ranks, rows = self._directory, self._world, split_by_rows(like)
        entry, state = newest(
            directory, ranks, step, lambda e: restore_all(directory, ranks, e, rows), 4
        )
        directory.note_position(entry.step)
        return entry, split_like(state, like)

    def _manifest(self, step: int | None) -> Manifest | None:
        self.wait()
        if step is None and (self._resumed is not None or not self._directory.entries()):
            return self._resumed
        return newest(self._directory, World(), step, self._directory.verify, 4)[1]

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=3)


def _step_of(state: TrainState) -> int:
    if (step := int(state.step.max())) < 0:  # A sweep's state has a step for each member.
        raise ValueError(f"state.step is {step}, but checkpoints are numbered from 0.")
    return step


def _checked_path(directory: str | os.PathLike[str]) -> Path:
    text = os.fspath(directory)
    if not text or "://" in text:
        raise ValueError(f"directory must be the path of a local or mounted folder, not {text!r}.")
    path = Path(text).expanduser().resolve()  # Orbax needs that, and the program may chdir.
    nearest = next(place for place in (path, *path.parents) if place.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"Checkpoints cannot go in {path}: {nearest} is a file.")
    if (path / FILE_NAME).exists() and (path / shard_name(0)).exists():
        raise ValueError(
            f"{path} is a single checkpoint. Give the directory that holds it, {path.parent}, "
            "and choose it with restore(like=state, step=...)."
        )
    return path
