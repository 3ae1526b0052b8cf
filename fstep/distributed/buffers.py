"""The host memory that transfers use again and again.

The C allocator either faults a large buffer in at every step, or scatters such buffers over a heap
that it cannot give back. An accelerator's allocator keeps its blocks by itself.
"""

import mmap
import weakref
from collections import defaultdict

import torch
from torch import Tensor

_SMALLEST = 2**20  # Bytes.

idle: defaultdict[int, list[mmap.mmap]] = defaultdict(list)  # By size.


def empty_buffer(like: Tensor, *shape: int) -> Tensor:
    """`like.new_empty(shape)`. Its memory becomes `idle` once no tensor uses it."""
    size = torch.Size(shape).numel() * like.itemsize
    if not like.is_cpu or size < _SMALLEST:
        return like.new_empty(shape)
    # A copy on write, so that a forked child has its own.
    block = idle[size].pop() if idle[size] else mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    loan = memoryview(block)
    weakref.finalize(loan, idle[size].append, block).atexit = False
    return torch.frombuffer(loan, dtype=like.dtype).view(shape)
