"""The table that `compiled.report()` gives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from fstep.compiler.memory.lives import in_units
from fstep.core import describe, listing, nest

_MOST_ROWS = 200


@dataclass(frozen=True)
class Row:
    """The way in which one stage runs for one kind of batch.

    Attributes:
        stage: "step" for the whole function, or the name of a stage.
        batch: The dtypes and shapes of the batch's tensors.
        rung: The rung of the ladder that runs it.
        backend: The back end that has compiled it.
        seconds: The time spent on tracing and compiling it.
        peak: The bytes that its graph is planned to hold at most on its device, if it is a graph.
        inputs: Those among them that the state, the batch and closed-over tensors take.
        reason: What keeps it off a higher rung, with the user's line.
        assertions: The user's lines whose checks of a tensor's value are part of the graph.
    """

    stage: str
    batch: str
    rung: str = ""
    backend: str = ""
    seconds: float = 0.0
    peak: int | None = None
    inputs: int | None = None
    reason: str | None = None
    assertions: Sequence[str] = ()


class Report:
    """A table of how a compiled function runs each kind of batch that it has seen.

    Attributes:
        rows: A `Row` for each stage and kind of batch, up to 200.
    """

    def __init__(self) -> None:
        self._rows: dict[tuple[str, str], Row] = {}

    @property
    def rows(self) -> list[Row]:
        return sorted(self._rows.values(), key=lambda row: row.stage != "step")

    def note(self, stage: str, batch: Any, *, seconds: float = 0.0, **fields: Any) -> None:
        """Add to what is known of a stage and this kind of batch."""
        key = stage, "any" if stage == "update" else _kind_of(batch)
        if key in self._rows or len(self._rows) < _MOST_ROWS:
            row = self._rows.get(key) or Row(*key)
            self._rows[key] = replace(row, seconds=row.seconds + seconds, **fields)

    def __repr__(self) -> str:
        if not self._rows:
            return "Nothing has been compiled: the function has not been called yet."
        table = [("stage", "rung", "back end", "compile time", "planned peak", "batch")]
        table += [
            (row.stage, row.rung, row.backend, f"{row.seconds:.1f} s", _peak_of(row), row.batch)
            for row in self.rows
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        header, *lines = ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)
        text = [header]
        for row, line in zip(self.rows, lines, strict=True):
            text += [line, *([f"    No higher rung, since {row.reason}."] if row.reason else [])]
            text += [f"    The graph checks {place}." for place in dict.fromkeys(row.assertions)]
        return "\n".join(text)


def _peak_of(row: Row) -> str:
    if row.peak is None or row.inputs is None or not row.rung.startswith("graph"):
        return ""
    return f"{in_units(row.peak)} ({in_units(row.inputs)} of inputs)"


def _kind_of(batch: Any) -> str:
    leaves = nest.named_leaves(batch, "batch")
    return listing((f"{k} {describe(x)}" for k, x in leaves if isinstance(x, Tensor)), most=8)
