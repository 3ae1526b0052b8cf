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

# The blocks that no tensor uses, by size: those given back since `age`, and those from before.
_recent: defaultdict[int, list[mmap.mmap]] = defaultdict(list)
_older: dict[int, list[mmap.mmap]] = {}


def empty_buffer(like: Tensor, *shape: int) -> Tensor:
    """`like.new_empty(shape)`. Once no tensor uses its memory, the next buffer may."""
    size = torch.Size(shape).numel() * like.itemsize
    if not like.is_cpu or size < _SMALLEST:
        return like.new_empty(shape)
    idle = _recent[size] or _older.get(size)
    # A copy on write, so that a forked child has its own.
    block = idle.pop() if idle else mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    loan = memoryview(block)
    weakref.finalize(loan, lambda: _recent[size].append(block))
    return torch.frombuffer(loan, dtype=like.dtype).view(shape)


def age() -> None:
    """Free the blocks that nothing has used since the last call."""
    _older.clear()
    _older.update(_recent)
    _recent.clear()


def free() -> None:
    _older.clear()
    _recent.clear()
