"""A mock of two CUDA devices, on which a CUDA build of torch runs without a GPU.

Inductor, Triton and `ptxas` really compile. Kernels do nothing, so no result has a meaning. What
the mock shows is what the host asks of a device: `counting` reads that.
"""

import ctypes
import os
from contextlib import contextmanager
from dataclasses import dataclass, fields

IS_LOADED = "fstep-mock-gpu" in os.environ.get("LD_PRELOAD", "")


@dataclass
class Counts:
    """What all threads have asked of the devices.

    Attributes:
        launches: Kernels, and copies and fills within a device, outside of CUDA graphs.
        replays: Launches of CUDA graphs.
        waits: Times that the host waited for a device, a stream or an event.
        copies: Those of the launches that are plain copies within a device.
        uploads: Copies from the host to a device.
        downloads: Copies from a device to the host.
        pageable_copies: Uploads and downloads whose host memory was not pinned.
        captured_uploads: Uploads inside a capture, which every replay would repeat.
        reserved_bytes: Memory taken from the driver.
    """

    launches: int = 0
    replays: int = 0
    waits: int = 0
    copies: int = 0
    uploads: int = 0
    downloads: int = 0
    pageable_copies: int = 0
    captured_uploads: int = 0
    reserved_bytes: int = 0


@contextmanager
def counting():
    """Gives `Counts` that afterwards hold what happened inside."""
    counts = Counts()
    before = {field.name: _variable(field.name).value for field in fields(Counts)}
    yield counts
    for name, start in before.items():
        setattr(counts, name, _variable(name).value - start)


def devices_used():
    """The devices on which this process has opened a context."""
    return {index for index in range(2) if _variable("devices_used").value >> index & 1}


@contextmanager
def stuck():
    """Inside, no work on a device ends, as when a rank is lost, unless NCCL is aborted."""
    _variable("is_stuck", ctypes.c_int).value = 1
    try:
        yield
    finally:
        _variable("is_stuck", ctypes.c_int).value = 0


def _variable(name, kind=ctypes.c_long):
    return kind.in_dll(ctypes.CDLL("libcuda.so.1"), name)
