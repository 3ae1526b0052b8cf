"""One block of memory for a run's temporary tensors, kept from call to call.

The allocator would hand large ones back to the system, and each step would fault them in again.
"""

import math
import mmap
from collections.abc import Mapping
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch

from .sizes import content

Key = TypeVar("Key")

ALIGNMENT = 64


def place_symbolic(
    sizes: Mapping[Key, Any], lifetimes: Mapping[Key, range]
) -> tuple[dict[Key, Any], Any]:
    """`place`, for sizes that may be symbolic. Those that are multiples of one unit share a part
    of the arena, whose plan then holds for any value of the unit. The fixed ones come first."""
    parts: dict[Any, dict[Key, int]] = {1: {}}
    for key, size in sizes.items():
        if isinstance(size, int):
            parts[1][key] = size
        else:
            if (factor := content(size)) > 8 * ALIGNMENT:  # So that it joins the other wide ones.
                size = size // factor * (factor + -factor % ALIGNMENT)
            lines = content(size) // math.gcd(content(size), ALIGNMENT)
            unit = size // lines
            unit = (unit if content(unit) == ALIGNMENT else unit + ALIGNMENT - 1) // ALIGNMENT
            parts.setdefault(unit, {})[key] = lines * ALIGNMENT
    offsets, end = dict[Key, Any](), 0
    for unit, part in parts.items():
        starts, length = place(part, lifetimes)
        offsets |= {key: end + start * unit for key, start in starts.items()}
        end += length * unit
    return offsets, end


def place(sizes: Mapping[Key, int], lifetimes: Mapping[Key, range]) -> tuple[dict[Key, int], int]:
    """Each one's offset, and the size of the whole. The largest come first, each into the lowest
    gap that is free throughout its life."""
    keys = sorted(sizes, key=lambda key: -sizes[key])
    births = np.array([lifetimes[key].start for key in keys])
    deaths = np.array([lifetimes[key].stop for key in keys])
    starts, ends = np.zeros((2, len(keys)), dtype=np.int64)
    for i, key in enumerate(keys):
        size = -(-sizes[key] // ALIGNMENT) * ALIGNMENT
        others = np.flatnonzero((births[:i] < deaths[i]) & (deaths[:i] > births[i]))
        others = others[np.argsort(starts[others])]
        floors = np.maximum.accumulate(np.append(0, ends[others]))
        fits = np.append(starts[others] - floors[:-1] >= size, True)
        starts[i] = floors[fits.argmax()]
        ends[i] = starts[i] + size
    return dict(zip(keys, starts.tolist(), strict=True)), int(ends.max(initial=0))


class Arena:
    """A block of memory for temporaries. `views` holds each user's tensors in it."""

    def __init__(self, size: int) -> None:
        self.size = size
        # Private, so that a forked child has its own.
        memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            try:  # noqa: SIM105
                memory.madvise(mmap.MADV_HUGEPAGE)
            except OSError:  # A kernel without huge pages.
                pass
        self.storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        self.address = self.storage.data_ptr()
        self.views: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


# A run takes one out and puts it back, so all graphs share one unless they run at the same time.
idle: list[Arena] = []


def take(size: int) -> Arena:
    try:
        if (arena := idle.pop()).size >= size:
            return arena
        del arena
    except IndexError:
        pass
    try:
        return Arena(size)
    except OSError as error:
        raise MemoryError(f"Cannot allocate {size:,} bytes for a step's temporaries.") from error
