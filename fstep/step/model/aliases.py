"""Finding a model's tensors that share memory without being one object."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn


def overlapping(tensors: Mapping[str, Tensor], changing: Collection[str]) -> list[tuple[str, str]]:
    """The pairs that have an entry in common, and of which at least one is `changing`."""
    by_storage = defaultdict(list)
    for name, x in tensors.items():
        if type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and x.numel():
            by_storage[x.device, x.untyped_storage().data_ptr()].append(name)
    return [
        (a, b)
        for (_, address), names in by_storage.items()
        for a, b in itertools.combinations(names if address else (), 2)
        if (a in changing or b in changing) and _overlap(tensors[a], tensors[b])
    ]


def _overlap(a: Tensor, b: Tensor) -> bool:
    (start, end), (other_start, other_end) = _span(a), _span(b)
    if end <= other_start or other_end <= start:
        return False
    if a.dtype != b.dtype or (a.is_contiguous() and b.is_contiguous()):
        return True
    # They may interleave, as two sets of a matrix's columns do.
    marks = torch.zeros(max(end, other_end) // a.itemsize, dtype=torch.bool, device="cpu")
    marks.as_strided(a.shape, a.stride(), a.storage_offset()).fill_(True)
    return bool(marks.as_strided(b.shape, b.stride(), b.storage_offset()).any())


def _span(x: Tensor) -> tuple[int, int]:
    """The bytes of its storage from its first entry to its last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    start = int(x.storage_offset())
    return start * x.itemsize, (start + last + 1) * x.itemsize
