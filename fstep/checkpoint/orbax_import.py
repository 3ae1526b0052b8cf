"""Importing Orbax, while keeping it and JAX from changing the process that they are guests in.

Where there is no option for it, this reaches into their private names. If one of those goes away,
the nuisance comes back and a test fails, but checkpoints still work.
"""

import asyncio
import functools
import logging
import sys
import threading
from importlib import import_module
from typing import Any

# Held while Orbax works for us. It tells its operations apart by one global counter.
in_use = threading.Lock()


@functools.cache
def import_orbax() -> Any:
    """Orbax's v1 API."""
    with in_use:
        _spare_the_log()
        orbax = import_module("orbax.checkpoint")
        _confine_jax()
        _finish_failed_writes(orbax.type_handlers.NumpyHandler)
    return orbax.v1


def _spare_the_log() -> None:
    class LoggingWithoutBasicConfig:
        def __getattr__(self, name: str) -> Any:
            return (lambda **options: None) if name == "basicConfig" else getattr(logging, name)

    # absl calls logging.basicConfig() at every message, after which the user's call does nothing.
    vars(import_module("absl.logging"))["logging"] = LoggingWithoutBasicConfig()
    # Orbax logs dozens of lines for a save, and hundreds for an error that it also raises.
    logging.getLogger("absl").addFilter(
        lambda record: not (in_use.locked() and "orbax" in record.pathname)
    )


def _confine_jax() -> None:
    # Orbax starts JAX's back ends, and the one for GPUs would take most of their memory.
    config = import_module("jax").config
    if not config.jax_platforms:
        config.update("jax_platforms", "cpu")
    # JAX would warn at every fork of a DataLoader, though the workers never run it.
    if bridge := sys.modules.get("jax._src.xla_bridge"):
        vars(bridge)["_at_fork_handler_installed"] = True


def _finish_failed_writes(handler: Any) -> None:
    """When one array fails, Orbax closes its event loop under the others, which go on writing."""
    serialize: Any = getattr(handler, "_background_serialize", None)

    async def serialize_to_the_end(*arguments: Any, **options: Any) -> Any:
        try:
            return await serialize(*arguments, **options)
        except Exception:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            await asyncio.gather(*others, return_exceptions=True)
            raise

    handler._background_serialize = serialize_to_the_end
