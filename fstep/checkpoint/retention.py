"""Which checkpoints stay: the last few, and the best few by a metric."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, islice
from operator import attrgetter
from typing import Literal

from fstep.checkpoint.directory import Directory, Entry
from fstep.checkpoint.errors import CheckpointError
from fstep.core.checks import optional_number, require_choice, whole_number
from fstep.core.members import member_name


@dataclass(frozen=True)
class Retention:
    """The policy for which checkpoints stay. Its fields are options of `Checkpointer`."""

    keep: int | None
    best: str | None
    mode: Literal["min", "max"]
    keep_best: int

    def __post_init__(self) -> None:
        optional_number("keep", self.keep, 1)
        whole_number("keep_best", self.keep_best, 1)
        require_choice("mode", self.mode, ("min", "max"))
        if self.best is not None and not isinstance(self.best, str):
            raise TypeError(f'best is the name of a metric, such as "loss", not {self.best!r}.')
        if self.best is None and (self.mode, self.keep_best) != ("min", 1):
            raise ValueError('mode and keep_best need a metric to go by, as in best="accuracy".')

    def counts(self, name: str, member: int | None = None) -> bool:
        """Whether checkpoints are ranked by this metric: for one member of a sweep, or for any."""
        if self.best is None or name == self.best:
            return self.best is not None
        number = name.rpartition("_")[2] if member is None else str(member)
        return number.isdigit() and name == member_name(self.best, number)

    def best_of(
        self, directory: Directory, among: Iterable[Entry] | None = None, member: int | None = None
    ) -> list[Entry]:
        """The best sound checkpoints, best first. Of equals the earlier wins.

        In a sweep they are those of one member, or of each.
        """
        if self.best is None:
            return []
        scores: dict[str, dict[Entry, float]] = {}
        for entry in directory.entries() if among is None else among:
            with suppress(CheckpointError, OSError):
                for name, score in directory.manifest(entry).metrics.items():
                    if self.counts(name, member) and math.isfinite(score):
                        scores.setdefault(name, {})[entry] = score if self.mode == "min" else -score
        best: list[tuple[float, Entry]] = []
        for own in scores.values():
            ranked = [entry for _, entry in sorted((score, entry) for entry, score in own.items())]
            best += [(own[e], e) for e in islice(in_force(directory, ranked), self.keep_best)]
        return list(dict.fromkeys(entry for _, entry in sorted(best)))

    def prune(self, directory: Directory, step: int) -> None:
        """Delete what need not stay after a save of `step`. Later steps, from before a rollback,
        stay.
        """
        entries = [entry for entry in directory.entries() if entry.step <= step]
        if self.keep is None or len(entries) <= self.keep:
            return
        kept = {*islice(in_force(directory, entries), self.keep), *self.best_of(directory)}
        # Another run's better checkpoint must not cost this run its own best.
        kept.update(self.best_of(directory, set(entries) - directory.strangers))
        for entry in reversed(entries):
            if entry not in kept:
                directory.delete(entry)


def in_force(directory: Directory, entries: Iterable[Entry]) -> Iterator[Entry]:
    """Those among `entries` that `restore` would take for their step."""
    by_step = {step: list(same) for step, same in groupby(directory.entries(), attrgetter("step"))}
    for entry in entries:
        if entry == next(filter(directory.sound, by_step.get(entry.step, ())), None):
            yield entry
