"""Whether this installation can compile at all."""

import importlib
import shutil

import torch

from fstep.compiler.garbage_collection import seldom_collecting

# The private names that a call uses. One that only compiling uses fails that compilation alone.
_AT_EVERY_CALL = (
    *("_is_any_autocast_enabled", "_DisableAutocast", "_get_deterministic_algorithms"),
    *("_set_deterministic_algorithms", "_set_grad_enabled", "_storage_Use_Count"),
)
_NO_COMPILER = (
    "fstep.compile found no C++ compiler, which torch needs to compile. Install one: "
    "`apt install g++` on Debian or Ubuntu, `xcode-select --install` on macOS, the Visual Studio "
    "Build Tools on Windows. Or name yours in the environment variable CXX."
)


def obstacle() -> str | None:
    """What is missing, and how to get it."""
    try:
        for name in _AT_EVERY_CALL:
            getattr(torch._C, name)
        with seldom_collecting():
            importlib.import_module("fstep.compiler.compiled")
        names = importlib.import_module("torch._inductor.config").cpp.cxx
    except (ImportError, AttributeError, TypeError) as error:
        return (
            f"fstep.compile uses a private part of torch that torch {torch.__version__} has "
            f"changed ({error}). Upgrade fstep, or install a torch that its README names."
        )
    names = [names] if isinstance(names, str) else names
    return None if any(name and shutil.which(name) for name in names) else _NO_COMPILER
