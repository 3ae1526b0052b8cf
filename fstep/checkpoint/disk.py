"""Files: their checksums, and changes to them that survive a power cut."""

import errno
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fstep.checkpoint.errors import damaged

_BLOCK = 1 << 20
_SIGNS_OF_DAMAGE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EIO, errno.EBADMSG)


class Digest(NamedTuple):
    """The size and the checksum of a file."""

    size: int
    crc32: int


class Digests:
    """Checksums of files. A large file is read again only if it has been touched."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], tuple[tuple[int, ...], Digest]] = {}

    def of(self, path: Path, *, afresh: bool = False) -> Digest:
        status = path.stat()
        known = self._known.get((status.st_dev, status.st_ino))
        if known and known[0] == _version(status) and not afresh:
            return known[1]
        crc32 = 0
        with path.open("rb") as file:
            while block := file.read(_BLOCK):
                crc32 = zlib.crc32(block, crc32)
        digest = Digest(status.st_size, crc32)
        self._remember(status, digest)
        return digest

    def trust(self, path: Path, digest: Digest) -> None:
        """Take the word of the rank that has just written the file."""
        self._remember(path.stat(), digest)

    def _remember(self, status: os.stat_result, digest: Digest) -> None:
        if status.st_size == digest.size > _BLOCK:
            self._known[status.st_dev, status.st_ino] = (_version(status), digest)


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def reading(folder: Path, name: str) -> Iterator[None]:
    """A context that reports a failure to read a checkpoint's file.

    A lost file is damage. A lack of permission or of memory is not, and must skip nothing.
    """
    try:
        yield
    except OSError as error:
        if error.errno not in _SIGNS_OF_DAMAGE:
            raise
        raise damaged(folder, f"{name} cannot be read ({error.strerror})") from error


def files_in(folder: Path) -> list[str]:
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def make_folder(folder: Path) -> None:
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync(path.parent)


def rename(source: Path, target: Path) -> None:
    source.rename(target)
    sync(target.parent)


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems.
            raise
    finally:
        os.close(descriptor)
