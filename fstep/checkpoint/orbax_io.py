"""Named arrays to and from an Orbax checkpoint."""

import functools
import logging
import os
import re
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from fstep.checkpoint.arrays import Array
from fstep.checkpoint.errors import CheckpointError
from fstep.core import patches

_MISREAD = re.compile(r"[*?[\\\ud800-\udfff]|^/(gs|s3|az|hf)/")
_user: dict[str, int] = {}

# Held while Orbax works for us. It tells its operations apart by one global counter.
in_use = threading.Lock()


@functools.cache
def import_orbax() -> Any:
    """Orbax's v1 API, set up so that it and JAX leave the rest of the process alone."""
    with in_use:
        patches.keep_absl_from_configuring_logging()
        # Orbax logs dozens of lines for a save, and hundreds for an error that it also raises.
        logging.getLogger("absl").addFilter(
            lambda record: not (in_use.locked() and "orbax" in record.pathname)
        )
        orbax, jax = import_module("orbax.checkpoint"), import_module("jax")
        # Orbax starts JAX's back ends, and the one for GPUs would take most of their memory.
        jax.config.update("jax_platforms", jax.config.jax_platforms or "cpu")
        patches.silence_jax_fork_warning()
        patches.finish_failed_writes(orbax.type_handlers.NumpyHandler)
    return orbax.v1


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
