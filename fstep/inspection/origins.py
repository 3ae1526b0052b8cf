"""Following NaNs and infinities from the operation that makes them to wherever they spread.

The first one to appear is often harmless, as an attention mask is. So none is blamed on sight:
each tensor remembers where its own came from, and only those that spoil a result are asked.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fstep.core import nest
from fstep.core.internals import TorchDispatchMode
from fstep.core.numerics import is_inexact
from fstep.inspection.sites import Site

Kinds = tuple[str, ...]

_TAKES_MASKS = ("softmax", "attention", "exp")
_OVERWRITES = ("copy_", "fill_", "zero_")


@dataclass(frozen=True)
class Origin:
    """The place at which a value stopped being finite.

    Attributes:
        order: Its place in time.
        is_constant: It was written down, as in `masked_fill(mask, -inf)`, and not computed.
        mask: The origin of infinities that were harmless until they got here.
    """

    site: Site
    kinds: Kinds
    order: int
    is_constant: bool = False
    mask: "Origin | None" = None


def kinds_in(value: Any) -> Kinds:
    """Which of "nan", "inf" and "-inf" a tensor, array or number holds, in that order."""
    if isinstance(value, float | np.floating):
        return () if math.isfinite(value) else (str(float(value)),)
    library: Any
    if isinstance(value, np.ndarray) and value.dtype.kind in "fc":
        value, library = np.stack([value.real, value.imag]), np
    elif isinstance(value, Tensor) and is_inexact(value):
        value, library = _real_values(value), torch
    else:
        return ()
    if library.isfinite(value).all():
        return ()
    tests = {"nan": library.isnan, "inf": library.isposinf, "-inf": library.isneginf}
    return tuple(kind for kind, test in tests.items() if test(value).any())


def _real_values(tensor: Tensor) -> Tensor:
    if tensor.is_meta:
        return torch.zeros(())
    if tensor.is_nested or tensor.layout != torch.strided:
        tensor = tensor.to_dense() if tensor.is_mkldnn or tensor.is_sparse else tensor.values()
    if tensor.is_complex():
        return torch.stack([tensor.real, tensor.imag])
    return tensor.float() if tensor.itemsize == 1 else tensor


class Origins(TorchDispatchMode):
    """A dispatch mode that records the origin of every value that is not finite."""

    def __init__(self, locate: Callable[[str], Site]) -> None:
        super().__init__()
        self._locate = locate
        self._clock = itertools.count()
        self._by_memory: WeakKeyDictionary[Any, Origin] = WeakKeyDictionary()
        self._by_sparse = WeakTensorKeyDictionary()
        self._numbers: list[Origin] = []

    def declare(self, site: Site, leaf: Any) -> None:
        """Name an input."""
        if kinds := kinds_in(leaf):
            origin = Origin(site, kinds, next(self._clock))
            if isinstance(leaf, Tensor):
                table, key = self._entry(leaf)
                table[key] = origin
            else:
                self._numbers.append(origin)

    def of(self, tensor: Tensor) -> Origin | None:
        table, key = self._entry(tensor)
        return table.get(key)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        site = self._locate(name)
        if op.is_view:
            return op(*args, **kwargs)
        inputs = [(x, kinds_in(x)) for _, x in nest.named_leaves((args, kwargs))]
        ignores_first = name in _OVERWRITES or name.startswith("new_") or name.endswith("_like")
        sources = [(self._source(x, ks, site), ks) for x, ks in inputs[ignores_first:] if ks]
        result = op(*args, **kwargs)
        if name.startswith(("empty", "new_empty")):
            return result.zero_()  # Whatever was in that memory might look like a NaN.
        # Not every operation returns what it writes: BatchNorm's statistics are only inputs.
        written = [x for x, held in inputs if kinds_in(x) != held]
        for _, tensor in nest.named_leaves((result, written)):
            if isinstance(tensor, Tensor) and (kinds := kinds_in(tensor)):
                self._note(tensor, self._origin(name, site, kinds, sources))
        return result

    def _source(self, value: Any, kinds: Kinds, site: Site) -> Origin:
        if isinstance(value, Tensor) and (known := self.of(value)):
            return known
        # Arrays and numbers become tensors out of sight, so they are known by their values only.
        given = (origin for origin in self._numbers if set(kinds) <= set(origin.kinds))
        return next(given, None) or Origin(site, kinds, next(self._clock), is_constant=True)

    def _origin(
        self, name: str, site: Site, kinds: Kinds, sources: list[tuple[Origin, Kinds]]
    ) -> Origin:
        """That of the likeliest source, unless a mask cannot account for the result."""
        if not sources:
            return Origin(site, kinds, next(self._clock))
        source, held = min(sources, key=lambda pair: _innocence(*pair))
        is_mask = source.is_constant and "nan" not in held and name != "neg"
        is_mask |= held == ("-inf",) and any(word in name for word in _TAKES_MASKS)
        if is_mask and not set(kinds) <= set(held):
            return Origin(site, kinds, next(self._clock), mask=source)
        return source

    def _note(self, tensor: Tensor, origin: Origin) -> None:
        table, key = self._entry(tensor)
        is_part = key is not tensor and tensor.nbytes < key.nbytes()
        if is_part and key in table:
            origin = min(table[key], origin, key=lambda each: _innocence(each, each.kinds))
        table[key] = origin

    def _entry(self, tensor: Tensor) -> tuple[Any, Any]:
        """By memory, so that views and detached tensors share their origin."""
        if tensor.layout == torch.strided:
            return self._by_memory, tensor.untyped_storage()
        return self._by_sparse, tensor


def _innocence(origin: Origin, held: Kinds) -> tuple[bool, bool, int]:
    return origin.is_constant and "nan" not in held, held == ("-inf",), origin.order
