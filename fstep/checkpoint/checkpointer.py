"""Saving a run as it goes, and taking it up again."""

import operator
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from torch import Tensor

from fstep.checkpoint import extras, orbax_io, saving
from fstep.checkpoint.arrays import spec_of
from fstep.checkpoint.background import Job
from fstep.checkpoint.directory import Directory, Entry
from fstep.checkpoint.errors import CheckpointError, DamagedError
from fstep.checkpoint.manifest import FILE_NAME, SHARD, Leaf, Manifest
from fstep.checkpoint.naming import named_tensors
from fstep.checkpoint.orbax_import import import_orbax
from fstep.checkpoint.restoring import RestoreReport, restore_all, restore_some
from fstep.checkpoint.retention import Retention, in_force
from fstep.checkpoint.scores import read_scores
from fstep.checkpoint.staging import FrozenChecksums, Staging
from fstep.core.messages import listing
from fstep.core.selectors import Selector
from fstep.core.state import TrainState, require_state

Result = TypeVar("Result")


class Checkpointer:
    """The checkpoints of one run, in one directory.

        with fstep.Checkpointer("runs/a") as checkpoints:
            state = checkpoints.resume(state)
            ...
            checkpoints.save(state)

    Every method first waits for the save that is running, and raises if that one failed.

    Args:
        directory: A local or mounted folder. The first save creates it.
        keep: How many of the last checkpoints stay. `None` keeps all.
        best: The name of a metric given to `save`, by which the best checkpoints stay too.
        mode: Whether the best value is the "min" or the "max".
        keep_best: How many of the best stay.
        save_frozen: If false, only checksums of `state.frozen` are stored, and a restore takes
            those weights from the state that it is given.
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
        self._save_frozen = save_frozen
        self._staging, self._frozen = Staging(), FrozenChecksums()
        self._job: Job[list[str]] | None = None
        self._resumed: Manifest | None = None
        self._warned: set[str] = set()
        import_orbax()  # It takes seconds, which the first save should not.

    @property
    def directory(self) -> Path:
        return self._directory.path

    def resume(self, state: TrainState) -> TrainState:
        """The newest sound checkpoint in the form of `state`, or `state` if none was ever saved.

        Damaged ones are skipped with a warning. If all are damaged, that is an error.
        """
        require_state(state)
        self.wait()
        self._resumed = None
        if self._directory.entries():
            entry, state = self._restored(state, None)
            self._resumed = self._directory.manifest(entry)
        for entry in self._directory.half_written():
            if self._resumed is None or entry.step > self._resumed.step:
                message = f"Skipping {entry.path}, a half-written checkpoint of step {entry.step}."
                warnings.warn(message, stacklevel=2)
        with self._staging.lock, suppress(MemoryError, TypeError):  # A save will report these.
            self._staging.prepare(self._stored(named_tensors(state)))
        return state

    def save(
        self, state: TrainState, metrics: Mapping[str, Any] | None = None, extra: Any = None
    ) -> None:
        """Copy the state and write it in the background. It may be donated at once.

        `metrics` are numbers, among them the one that `best` names. `extra` is small data of your
        own. When the same state is saved again, it keeps those that are not given again.
        """
        orbax_io.claim_for_this_process()
        tensors, scores = named_tensors(state), read_scores(metrics)
        extra = extras.encode(extra, "extra")
        if (step := int(state.step.max())) < 0:  # A sweep's state has a step for each member.
            raise ValueError(f"state.step is {step}, but checkpoints are numbered from 0.")
        stored = self._stored(tensors)
        unsaved = {
            name: Leaf(spec_of(tensor), self._frozen.of(name, tensor), None)
            for name, tensor in tensors.items()
            if name not in stored
        }
        with self._staging.lock:
            self.wait()
            copies = self._staging.copy(stored)
            snapshot = saving.Snapshot(step, copies, unsaved, scores, extra)
            self._job, self._resumed = Job(), None
            self._job.start(lambda: saving.save(snapshot, self._directory, self._retention))
        if scores and (best := self._retention.best) is not None and best not in scores:
            self._warn_once(
                f"The metrics given to `save` lack {best!r}, so this checkpoint cannot be the "
                f"best. They are {listing(map(repr, scores))}."
            )

    def restore(self, *, like: TrainState, step: int | None = None) -> TrainState:
        """The state at `step`, or the newest sound one, with the devices and strides of `like`.

        The two must agree in names, shapes and dtypes, but for the carry, which may have changed
        its shape or have begun as `None`. `like` is not changed.
        """
        require_state(like)
        return self._restored(like, step)[1]

    def restore_partial(
        self,
        *,
        like: TrainState,
        step: int | None = None,
        only: Selector = "*",
        skip: Selector = (),
    ) -> tuple[TrainState, RestoreReport]:
        """`like` with some of its leaves restored, and a report of what was left out.

        The selectors know a leaf by its whole name, such as "opt_state/ema/params/head.weight",
        by its first part and by its last. So `only=["params", "frozen", "buffers"]` takes the
        weights, and `skip="head.*"` leaves out a head with its moments and averages.
        """
        require_state(like)
        return self._newest(step, lambda e: restore_some(self._directory, e, like, only, skip))[1]

    def extra(self, step: int | None = None) -> Any:
        """The `extra` of a checkpoint: by default the one just resumed from, or else the newest
        sound one. `None` if there is none."""
        manifest = self._manifest(step)
        return None if manifest is None else extras.decode(manifest.extra)

    def metrics(self, step: int | None = None) -> dict[str, float]:
        """The metrics of a checkpoint, which is chosen as for `extra`."""
        manifest = self._manifest(step)
        return {} if manifest is None else dict(manifest.metrics)

    def steps(self) -> list[int]:
        """The steps that have a sound checkpoint, in order. The first call reads them all."""
        self.wait()
        return sorted(entry.step for entry in in_force(self._directory, self._directory.entries()))

    def best_step(self) -> int | None:
        """The step of the best sound checkpoint. `None` if none has a finite value of `best`."""
        if self._retention.best is None:
            raise ValueError('best_step needs a metric, as in Checkpointer(..., best="loss").')
        self.wait()
        return next((entry.step for entry in self._retention.best_of(self._directory)), None)

    def wait(self) -> None:
        """Return once the last save is safe on the disk."""
        if self._job is not None and self._job.is_unclaimed:
            for note in self._job.claim():
                self._warn_once(note)

    def close(self) -> None:
        """Wait, and free the memory that saves copy into. The checkpointer can still be used."""
        try:
            self.wait()
        finally:
            self._staging.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Checkpointer({str(self.directory)!r})"

    def _restored(self, like: TrainState, step: int | None) -> tuple[Entry, TrainState]:
        entry, state = self._newest(step, lambda e: restore_all(self._directory, e, like), depth=4)
        self._directory.note_position(entry.step)
        return entry, state

    def _stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        keeps_all = self._save_frozen
        return {k: t for k, t in tensors.items() if keeps_all or not k.startswith("frozen/")}

    def _manifest(self, step: int | None) -> Manifest | None:
        self.wait()
        if step is None and (self._resumed is not None or not self._directory.entries()):
            return self._resumed
        return self._newest(step, self._directory.verify, depth=4)[1]

    def _newest(
        self, step: int | None, read: Callable[[Entry], Result], depth: int = 3
    ) -> tuple[Entry, Result]:
        """The newest checkpoint, of `step` or of all, that `read` finds no damage in."""
        self.wait()
        step = None if step is None else operator.index(step)
        entries, faults = self._directory.entries(step), []
        for entry in entries:
            try:
                result = read(entry)
            except DamagedError as fault:
                if not os.path.lexists(entry.path):  # Its run, in another process, has moved on.
                    return self._newest(step, read, depth + 1)
                faults.append(str(fault))
                continue
            for text in faults:
                warnings.warn(f"{text} Skipping it for {entry.path.name}.", stacklevel=depth)
            return entry, result
        which = "" if step is None else f" of step {step}"
        if not entries:
            others = sorted({entry.step for entry in self._directory.entries()})
            raise FileNotFoundError(
                f"There is no checkpoint{which} in {self.directory}. The steps there: "
                f"{listing(map(str, others), 20)}."
            )
        raise CheckpointError(
            f"No checkpoint{which} in {self.directory} is sound.\n  " + "\n  ".join(faults) + "\n"
            "Nothing was deleted. Bring back a copy, or move them away to start over."
        )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=3)


def _checked_path(directory: str | os.PathLike[str]) -> Path:
    text = os.fspath(directory)
    if not text or "://" in text:
        raise ValueError(f"directory must be the path of a local or mounted folder, not {text!r}.")
    path = Path(text).expanduser().resolve()  # Orbax needs that, and the program may chdir.
    nearest = next(place for place in (path, *path.parents) if place.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"Checkpoints cannot go in {path}: {nearest} is a file.")
    if (path / FILE_NAME).exists() and (path / SHARD).exists():
        raise ValueError(
            f"{path} is a single checkpoint. Give the directory that holds it, {path.parent}, "
            "and choose it with restore(like=state, step=...)."
        )
    return path
