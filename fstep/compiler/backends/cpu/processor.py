"""What kind of CPU this is. Kernels are chosen by that and by shapes, never by timing them, so
that a resumed run makes the same choices."""

import functools
import platform
from pathlib import Path
from typing import NamedTuple

import torch

_DESCRIBING = ("vendor_id", "cpu family", "model", "flags", "CPU part", "Features")


class Processor(NamedTuple):
    """A description of this CPU."""

    machine: str
    vectors: str
    details: tuple[str, ...]

    @property
    def has_builtin_kernels(self) -> bool:
        return self.vectors in ("AVX2", "AVX512")

    @property
    def is_amd(self) -> bool:
        return any("AuthenticAMD" in line for line in self.details)


@functools.cache
def processor() -> Processor:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    details = {line for line in lines if line.partition(":")[0].strip() in _DESCRIBING}
    vectors = torch.backends.cpu.get_cpu_capability()
    return Processor(platform.machine(), vectors, tuple(sorted(details)))
