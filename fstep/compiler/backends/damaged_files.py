"""Removing what a full disk or a killed process has left unfinished in Inductor's cache.

Inductor takes any file that exists for a whole one, and loading a library that is cut short kills
the process with SIGBUS. Once such a file is gone, Inductor makes it again.
"""

import contextlib
import functools
import struct
import time
from pathlib import Path

_SETTLED = 2  # Seconds. Another process may still be writing a younger file.


def remove_damaged() -> None:
    """Look through the cache, unless this process has done so."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir  # A slow import.

    _remove_from(cache_dir())


@functools.cache
def _remove_from(cache: str) -> None:
    for path in Path(cache).glob("??/*.so"):
        with contextlib.suppress(OSError):
            if _is_settled(path) and _is_cut_short(path):
                with_its_source = path.parent.glob(f"{path.name.partition('.')[0]}.*")
                for file in filter(_is_settled, with_its_source):
                    file.unlink()


def _is_settled(path: Path) -> bool:
    return time.time() - path.stat().st_mtime > _SETTLED


def _is_cut_short(library: Path) -> bool:
    """An ELF file ends with its table of sections, and its header says where that is."""
    with library.open("rb") as file:
        header = file.read(64)
        if len(header) < 64 or not header.startswith(b"\x7fELF\x02\x01"):
            return len(header) < 64 or not any(header)  # Other formats are left alone.
        start, size, count = struct.unpack_from("<Q10xHH", header, 40)
        file.seek(start + size * (count - 1))
        last = file.read(size)
    return len(last) < size or not any(last)
