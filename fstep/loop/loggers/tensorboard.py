"""TensorBoard's event files."""

import importlib.util
import io
import itertools
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fstep.loop.loggers.base import Logger
from fstep.loop.loggers.values import Histogram, Image


class TensorBoardLogger(Logger):
    """A logger that writes numbers, text, histograms and images to a TensorBoard event file.

    A row is one event, and is in the file when `log` returns. (torch's `SummaryWriter` makes an
    event of each number, and holds them back for up to two minutes.) Give a resumed run the same
    directory. Each member of a sweep gets a folder in it, so one chart shows all their curves.

    Args:
        directory: The local folder in which to make the file.

    Raises:
        ModuleNotFoundError: The `tensorboard` package is not installed.
        ValueError: `directory` is a URL.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise ModuleNotFoundError(
                "TensorBoardLogger needs the tensorboard package: pip install tensorboard"
            )
        if "://" in os.fspath(directory):
            raise ValueError(f"TensorBoardLogger writes to a local folder, not to {directory!r}.")
        self.directory = Path(directory).expanduser().absolute()
        self._records: Any = None
        self._members: list[TensorBoardLogger] = []

    def write_members(
        self, row: dict[str, Any], members: Sequence[dict[str, Any]], step: int
    ) -> None:
        for index in range(len(self._members), len(members)):
            self._members.append(TensorBoardLogger(self.directory / f"member_{index}"))
            self._members[-1]._world = self._world
        for logger, own in zip(self._members, members, strict=False):
            if own:
                logger.write(own, step)
        if row:
            self.write(row, step)

    def write(self, row: dict[str, Any], step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]

        event = Event(wall_time=time.time(), step=step)
        for name, value in row.items():
            if isinstance(value, float | int):
                event.summary.value.add(tag=name, simple_value=value)
            elif fields := self._attempt(f"log {name!r}", _fields, value):
                event.summary.value.add(tag=name, **fields)
        try:
            if self._records is None:
                self._records = _new_file(self.directory)
                first = Event(wall_time=event.wall_time, file_version="brain.Event:2")
                self._records.write(first.SerializeToString())
            self._records.write(event.SerializeToString())
            self._records.flush()
        except BaseException:  # Readers stop at half a record, so the next needs a new file.
            self.close()
            raise

    def close(self) -> None:
        for logger in self._members:
            logger.close()
        records, self._records = self._records, None
        if records is not None:
            self._attempt("write", records.close)


def _new_file(directory: Path) -> Any:
    from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

    directory.mkdir(parents=True, exist_ok=True)
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)  # Files are read in the order of names.
    path = directory / f"events.out.tfevents.{seconds:010}.{nanoseconds:09}.{os.getpid()}"
    return RecordWriter(path.open("xb"))


def _fields(value: Histogram | Image | str) -> dict[str, Any]:
    if isinstance(value, Histogram):
        return {"histo": _histogram(value)}
    if isinstance(value, Image):
        import PIL.Image

        PIL.Image.fromarray(value.pixels).save(png := io.BytesIO(), format="png")
        image = dict(zip(("height", "width", "colorspace"), value.pixels.shape, strict=True))
        return {"image": {**image, "encoded_image_string": png.getvalue()}}
    # TensorBoard renders Markdown. In a fence longer than any inside it, text stays text.
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", value))])
    text = f"{fence}\n{value}\n{fence}".encode(errors="replace")
    return {
        "tensor": {"dtype": "DT_STRING", "string_val": [text]},
        "metadata": {"plugin_data": {"plugin_name": "text"}},
    }


def _histogram(histogram: Histogram) -> dict[str, Any]:
    middles = [low / 2 + high / 2 for low, high in itertools.pairwise(histogram.edges)]
    pairs = list(zip(histogram.counts, middles, strict=True))
    return {
        "min": histogram.edges[0],
        "max": histogram.edges[-1],
        "num": sum(histogram.counts),
        "sum": sum(count * middle for count, middle in pairs),
        "sum_squares": sum(count * middle * middle for count, middle in pairs),
        "bucket_limit": histogram.edges[1:],
        "bucket": histogram.counts,
    }
