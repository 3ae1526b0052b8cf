"""Telling whether tensors have the same bits, without having them side by side."""

import functools
import zlib
from collections.abc import Iterable, Mapping
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor

from fstep.checkpoint.arrays import Array, bytes_of


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(bytes_of(tensor).cpu().numpy().data)


def array_checksum(array: Array) -> int:
    return zlib.crc32(array.ravel().view("uint8").data)


def joined(parts: Iterable[tuple[int, int]]) -> int:
    """The CRC-32 of a whole, from that of each part and its number of bytes.

    >>> joined([(zlib.crc32(b"ab"), 2), (zlib.crc32(b"cde"), 3)]) == zlib.crc32(b"abcde")
    True
    """
    (crc, _), *rest = parts
    for part in rest:
        crc = import_module("zlib_ng.zlib_ng").crc32_combine(crc, *part)
    return crc


def fingerprints(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """A sum over each tensor's bits. It is weaker than a checksum, but runs on the tensor's own
    device, and one wait for that serves all."""
    found: dict[str, int] = {}
    for device in {tensor.device for tensor in tensors.values()}:
        sums = {name: _sum_of_bits(x) for name, x in tensors.items() if x.device == device}
        found |= zip(sums, torch.stack(list(sums.values())).tolist(), strict=True)
    return {name: found[name] for name in tensors}


def _sum_of_bits(tensor: Tensor) -> Tensor:
    data = bytes_of(tensor)
    data = data.clone() if data.storage_offset() % 8 else data
    end = len(data) // 8 * 8
    parts = [data[:end]] if end else []
    parts += [F.pad(data[end:], (0, 8 - len(data) % 8))] if end < len(data) or not end else []
    return functools.reduce(torch.add, [part.view(torch.int64).sum() for part in parts])


class FrozenChecksums:
    """Checksums of weights that are large and seldom change.

    A fingerprint, taken at the speed of memory, tells whether a tensor's checksum is still good.
    Its version counter would miss a change through `.data`.
    """

    def __init__(self) -> None:
        self._known: dict[str, tuple[tuple[int, int], int]] = {}

    def of(self, name: str, tensor: Tensor) -> int:
        data = bytes_of(tensor)
        if data.numel() % 8 or data.storage_offset() % 8:
            return checksum(data)
        witness = (tensor.data_ptr(), int(_sum_of_bits(data)))
        if name not in self._known or self._known[name][0] != witness:
            self._known[name] = (witness, checksum(data))
        return self._known[name][1]
