"""One JSON object a line."""

import json
import math
import os
import time
from pathlib import Path
from typing import Any, BinaryIO

from fstep.loop.loggers.base import Logger

_START = b'{"step": '


class JsonLinesLogger(Logger):
    """A logger that appends each row to a file, as `{"step": ..., "time": ..., name: value, ...}`.

    Every line is strict JSON, in which "NaN", "Infinity" and "-Infinity" have to be strings.
    `float` reads them. A row is in the file when `log` returns.

    Args:
        path: The file. Its folder is made if need be.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self._file: BinaryIO | None = None
        if not self.is_silent:
            self._attempt("write", _mend, self.path)

    def write(self, row: dict[str, Any], step: int) -> None:
        record = {"step": step, "time": time.time()}
        record |= {k: _strict(v) for k, v in row.items() if isinstance(v, float | int | str)}
        record["step"] = step
        if self._file is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            _mend(self.path)
            self._file = self.path.open("ab", buffering=0)
        line = json.dumps(record).encode() + b"\n"
        try:
            while line:
                line = line[self._file.write(line) :]
        except BaseException:  # A full disk or a Ctrl-C may have left half a line.
            self.close()
            _mend(self.path)
            raise

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


def _strict(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _mend(path: Path) -> None:
    """Cut off the half row that a killed process left. Any other last line only gets its end."""
    if not path.is_file():
        return
    with path.open("r+b", buffering=0) as file:
        start, tail = _unfinished_line(file)
        if _is_torn(tail):
            file.truncate(start)
        elif tail:
            file.seek(0, os.SEEK_END)
            file.write(b"\n")


def _unfinished_line(file: BinaryIO) -> tuple[int, bytes]:
    end = start = file.seek(0, os.SEEK_END)
    tail = b""
    while start and b"\n" not in tail:
        start = file.seek(max(0, start - max(4096, len(tail))))
        tail = file.read(end - start)
    tail = tail.rpartition(b"\n")[2]
    return end - len(tail), tail


def _is_torn(tail: bytes) -> bool:
    # After a power cut, a file may end in zeros.
    if not tail or not _START.startswith(tail.rstrip(b"\0")[: len(_START)]):
        return False
    try:
        json.loads(tail)
    except ValueError:
        return True
    return False
