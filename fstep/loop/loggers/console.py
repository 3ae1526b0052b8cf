"""A progress bar, a line for each row, and a log file."""

import datetime
import math
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import torch

from fstep.loop.loggers.base import Logger
from fstep.loop.loggers.values import columns_of
from fstep.loop.ranking import Ranking


class ConsoleLogger(Logger):
    """A logger that prints each row as a line. In a terminal, it keeps a progress bar under the
    lines.

    Both also give the time left (once `progress` has a total), examples per second (from a row's
    `examples`), the wait for data against the time in the step (from `data_time` and `step_time`,
    in seconds), and the memory that the process holds on the CPU and at most held on the GPU.

    Args:
        path: A file to which the lines are appended too, with the date and time.
        stream: Where to print. `sys.stderr` by default.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None = None, *, stream: TextIO | None = None
    ) -> None:
        self.path = None if path is None else Path(path).expanduser().absolute()
        self._stream = stream
        self._file: TextIO | None = None
        self._bar: Any = None
        self._total: int | None = None
        self._first: tuple[int, float] | None = None  # The first step seen, and when.
        self._window: tuple[int, float] | None = (0, time.monotonic())  # The last `examples`.
        self._memory, self._memory_due, self._draw_due = "", -math.inf, -math.inf

    def progress(self, step: int, *, total: int | None = None) -> None:
        self._total = total
        if (now := time.monotonic()) >= self._draw_due:
            self._draw_due = now + 0.1
            self._attempt("show progress", self._draw, int(step), now)

    def write(self, row: dict[str, Any], step: int) -> None:
        for table in (value for value in row.values() if isinstance(value, Ranking)):
            for line in table.splitlines():
                self._emit(line)
        row = {
            name: value
            for name, value in row.items()
            if isinstance(value, float | int | str | list) and not isinstance(value, Ranking)
        }
        if not row:
            return
        now = time.monotonic()
        speed = [*self._throughput(row, step, now), *_take_times(row)]
        status = [*speed, self._recent_memory(now)]
        if self._bar is not None and speed:
            loss = [f"loss {_shown(row['loss'])}"] if "loss" in row else []
            self._bar.set_postfix_str(", ".join(loss + status), refresh=False)
        position = f"step {step}" if self._total is None else f"step {step}/{self._total}"
        values = "  ".join([f"{name} {_shown(value)}" for name, value in row.items()])
        self._emit(f"{position} | {values} | {', '.join(self._time_left(step, now) + status)}")

    def write_members(
        self, row: dict[str, Any], members: Sequence[dict[str, Any]], step: int
    ) -> None:
        columns = columns_of(members)
        alike = {name: each[0] for name, each in columns.items() if len(set(each)) == 1}
        if "examples" in columns:  # The speed is that of one member.
            alike["examples"] = max(n for n in columns["examples"] if n is not None)
        self.write(columns | alike | row, step)

    def _emit(self, line: str) -> None:
        self._attempt("print", self._print, line := _inert(line))
        if self.path is not None:
            self._append(self.path, line)

    def close(self) -> None:
        bar, file, self._bar, self._file, self._first = self._bar, self._file, None, None, None
        for opened in (file, bar):
            if opened is not None:
                self._attempt("close", opened.close)

    def _draw(self, step: int, now: float) -> None:
        if self._first is None:
            # Times count from the end of the first step, which may have compiled.
            self._first = step, now
            if self._window is not None and step > self._window[0] + 1:
                self._window = None  # A resumed meter holds examples from before the restart.
            if (stream := self._stream or sys.stderr).isatty():
                from tqdm import tqdm

                self._bar = tqdm(
                    initial=step,
                    total=self._total,
                    file=stream,
                    unit="step",
                    leave=False,
                    dynamic_ncols=True,
                    mininterval=0,
                    miniters=0,
                )
        if self._bar is not None:
            self._bar.total = self._total
            self._bar.update(step - self._bar.n)

    def _print(self, line: str) -> None:
        stream = self._stream or sys.stderr
        if self._bar is None:
            stream.write(f"{line}\n")
        else:
            self._bar.write(line, file=stream)
        stream.flush()

    def _append(self, path: Path, line: str) -> None:
        if self._file is None:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a", encoding="utf-8", buffering=1)
        self._file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n")

    def _throughput(self, row: dict[str, Any], step: int, now: float) -> list[str]:
        examples, window = row.get("examples"), self._window
        if not isinstance(examples, float | int) or (window is not None and step == window[0]):
            return []
        self._window = step, now
        if window is None or now <= window[1]:
            return []
        rate = row.pop("examples") / (now - window[1])
        return [f"{rate:,.0f} examples/s" if rate >= 100 else f"{rate:.3g} examples/s"]

    def _time_left(self, step: int, now: float) -> list[str]:
        if self._total is None or self._first is None or not self._first[0] < step < self._total:
            return []
        seconds = (now - self._first[1]) / (step - self._first[0]) * (self._total - step)
        return [f"ETA {datetime.timedelta(seconds=round(seconds))}"]

    def _recent_memory(self, now: float) -> str:
        if now >= self._memory_due:  # Asking takes as long as a small step.
            self._memory_due = now + 1
            self._memory = self._attempt("measure memory", _memory) or ""
        return self._memory


def _take_times(row: dict[str, Any]) -> list[str]:
    names = [name for name in ("data_time", "step_time") if isinstance(row.get(name), float)]
    return [f"{name.removesuffix('_time')} {_duration(row.pop(name))}" for name in names]


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.2f} s"


def _memory() -> str:
    import psutil

    text = f"CPU {psutil.Process().memory_info().rss / 2**30:.2f} GiB"
    if torch.cuda.is_initialized():
        text += f", GPU {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB"
    return text


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{' '.join('-' if number is None else _shown(number) for number in value)}]"
    if not isinstance(value, float):
        return repr(value)
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"


def _inert(line: str) -> str:
    """Names and text can neither break the line nor give orders to the terminal."""
    if line.isprintable():
        return line
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)
