"""Named arrays to and from an Orbax checkpoint."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from fstep.checkpoint.arrays import Array
from fstep.checkpoint.errors import CheckpointError
from fstep.checkpoint.orbax_import import import_orbax, in_use

_MISREAD = re.compile(r"[*?[\\\ud800-\udfff]|^/(gs|s3|az|hf)/")
_user: dict[str, int] = {}


def write(folder: Path, arrays: Mapping[str, Array]) -> None:
    """Write arrays, which must not change meanwhile, into a new folder."""
    with _session() as ocp, _plainly_named(folder) as path:
        ocp.save(path, {_key(name): array for name, array in arrays.items()})
    # Orbax can report success for what it then cannot open.
    read(folder, [min(arrays, key=lambda name: arrays[name].nbytes)])


def read(folder: Path, names: list[str]) -> dict[str, Array]:
    """The named arrays, in their stored shapes and dtypes."""
    if not names:
        return {}
    with _session() as ocp, _plainly_named(folder) as path:
        arrays = ocp.load(path, {_key(name): np.ndarray for name in names})
    return {name: arrays[_key(name)] for name in names}


def claim_for_this_process() -> None:
    """Orbax's threads do not survive a fork, and it would abort the child that needed them."""
    if _user.setdefault("pid", os.getpid()) != os.getpid():
        raise CheckpointError(
            "This process was forked from one that had used a checkpoint, and Orbax cannot run in "
            'it. Save and restore in the parent, or start the child with the "spawn" method.'
        )


@contextmanager
def _session() -> Iterator[Any]:
    claim_for_this_process()
    ocp = import_orbax()
    context = ocp.Context()
    context.memory.deepcopy_host_arrays = False
    context.array.saving.use_compression = False  # It takes three times as long, to save 7%.
    context.array.saving.ocdbt_target_data_file_size = 0  # To split an array, Orbax copies it.
    context.asynchronous.create_directories_asynchronously = False
    context.asynchronous.timeout_secs = 7 * 24 * 3600  # A slow disk is no reason to lose a save.
    context.pytree.loading.partial_load = True
    with in_use, context:
        yield ocp


@contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """Orbax reads a path as a glob, so that what it saves under `[a]` is never found again, and
    it takes the folder /s3 for the cloud. Such paths are shown to it through a link."""
    if not _MISREAD.search(folder.as_posix()):
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        link = Path(temporary, "checkpoint")
        link.symlink_to(folder.parent, target_is_directory=True)
        yield link / folder.name


def _key(name: str) -> str:
    return quote(name, safe="/%", errors="surrogatepass")
