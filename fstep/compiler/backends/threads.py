"""The choice of one thread for small graphs.

Handing a few microseconds of work to a second core gains nothing, and on a busy machine each
hand-over can stall for longer than the whole step.
"""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from fstep.compiler.ops import Kernels
from fstep.compiler.passes.nodes import PRODUCTS

LARGEST_TENSOR = 2**15  # Entries. Below this, ATen's own kernels stay on one thread too.
LARGEST_PRODUCT = 2**21  # Multiplications.


def threads_for(graph: fx.Graph, off: frozenset[str]) -> int:
    return 1 if "serial" not in off and is_small(graph) else torch.get_num_threads()


def is_small(graph: fx.Graph) -> bool:
    for node in graph.nodes:
        if not isinstance(value := node.meta.get("val"), Tensor):
            continue
        work, limit = value.numel(), LARGEST_TENSOR
        if node.target in PRODUCTS and isinstance(work, int) and work <= limit:
            work, limit = work * node.args[-1].meta["val"].shape[-2], LARGEST_PRODUCT
        if not (value.is_cpu and isinstance(work, int) and work <= limit):
            return False
    return True


def with_serial_products(kernels: Kernels) -> Kernels:
    """MKL threads even tiny products. `torch.set_num_threads` is slow, and affects all threads."""
    set_threads = _mkl_setter()
    if set_threads is None:
        return kernels

    def call(arguments: list[Any]) -> Any:
        before = set_threads(1)
        try:
            return kernels(arguments)
        finally:
            set_threads(before)

    return call


@functools.cache
def _mkl_setter() -> Callable[[int], int] | None:
    try:
        library = ctypes.PyDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
        return library.MKL_Set_Num_Threads_Local
    except (OSError, AttributeError):  # A build without MKL, or another platform.
        return None
