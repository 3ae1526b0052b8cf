"""Named arrays to and from an Orbax checkpoint. The only module that imports Orbax."""

import functools
import logging
import os
import sys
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

_turn = threading.Lock()  # Orbax tells its operations apart by one global counter.
_first_user: list[int] = []


def write(folder: Path, arrays: Mapping[str, Array]) -> None:
    """Write arrays, which must not change meanwhile, into a new folder."""
    with _session() as ocp:
        ocp.save(folder, {_key(name): array for name, array in arrays.items()})


def read(folder: Path, names: list[str]) -> dict[str, Array]:
    """The named arrays, in their stored shapes and dtypes."""
    if not names:
        return {}
    with _session() as ocp:
        arrays = ocp.load(folder, {_key(name): np.ndarray for name in names})
    return {name: arrays[_key(name)] for name in names}


def require_usable() -> None:
    """Orbax's threads do not survive a fork, and it would abort the child that needed them."""
    if _first_user and _first_user[0] != os.getpid():
        raise CheckpointError(
            "This process was forked from one that had used a checkpoint, and Orbax cannot run in "
            'it. Save and restore in the parent, or start the child with the "spawn" method.'
        )


@functools.cache
def load_orbax() -> Any:
    """Import Orbax, and keep it and JAX from changing the process that they are guests in."""
    # absl calls logging.basicConfig() at every message, after which the user's call does nothing.
    vars(import_module("absl.logging"))["logging"] = _LoggingWithoutBasicConfig()
    if logging.getLogger("absl").level == logging.NOTSET:
        logging.getLogger("absl").setLevel(logging.WARNING)  # A save logs dozens of lines at INFO.

    jax, orbax = import_module("jax"), import_module("orbax.checkpoint")
    # Orbax starts JAX's back ends, and the one for GPUs would take most of their memory.
    if not jax.config.jax_platforms:
        jax.config.update("jax_platforms", "cpu")
    # JAX would warn at every fork of a DataLoader, though the workers never run it.
    if bridge := sys.modules.get("jax._src.xla_bridge"):
        vars(bridge)["_at_fork_handler_installed"] = True
    return orbax.v1


@contextmanager
def _session() -> Iterator[Any]:
    require_usable()
    _first_user[:] = [os.getpid()]
    ocp = load_orbax()
    context = ocp.Context()
    context.memory.deepcopy_host_arrays = False
    context.array.saving.use_compression = False  # It takes three times as long, to save 7%.
    context.array.saving.ocdbt_target_data_file_size = 0  # To split an array, Orbax copies it.
    context.asynchronous.create_directories_asynchronously = False
    context.asynchronous.timeout_secs = 7 * 24 * 3600  # A slow disk is no reason to lose a save.
    context.pytree.loading.partial_load = True
    with _turn, context:
        yield ocp


def _key(name: str) -> str:
    return quote(name, safe="/%", errors="surrogatepass")


class _LoggingWithoutBasicConfig:
    def __getattr__(self, name: str) -> Any:
        return (lambda **options: None) if name == "basicConfig" else getattr(logging, name)
