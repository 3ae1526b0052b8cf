"""The arithmetic of a meter: rows of numbers, folded into totals a column at a time."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fstep.core.metrics import REFUSALS
from fstep.core.numerics import cast, finest_float

Number = Tensor | float
# A metric's name, the name of one of its terms if it has several, and how it combines: "mean",
# "sum", "min" or "max".
Key = tuple[str, str | None, str]
Totals = dict[Key, tuple[Any, Any]]  # Each with its weight.
# What a column holds. The third part may also be "scalar", or a mean's "total" or "count". The
# fourth is true for the loop's own values.
Label = tuple[str, str | None, str, bool]
Tables = dict[tuple[Label, ...], list[Sequence[Number]]]  # Steps with the same columns share one.

EXAMPLES: Label = ("examples", None, "scalar", False)
SKIPPED: Label = ("skipped", None, "scalar", False)

_NEUTRAL = {"min": math.inf, "max": -math.inf}
_PLAIN = {float, int, bool, list}
_dtype_and_place = operator.attrgetter("dtype", "is_cpu")


def key_of(label: Label) -> Key:
    name, term, role, _ = label
    if _counts_calls(label):
        return name, term, "sum"
    return name, term, "mean" if role in ("scalar", "total", "count") else role


def _counts_calls(label: Label) -> bool:
    """Whether a column adds up over all steps, the skipped ones too."""
    is_refusal = str(label[0]).startswith(REFUSALS) and label[1:] == SKIPPED[1:]
    return is_refusal or label in (EXAMPLES, SKIPPED)


def fold(totals: Totals, tables: Tables, *, on_host: bool) -> Totals:
    """`totals` with the rows of `tables` in them.

    On the device, nothing waits. On the host it is NumPy's work, whose ops cost far less.
    """
    library: Any = np if on_host else torch
    totals = dict(totals)
    with np.errstate(all="ignore"):
        for labels, rows in tables.items():
            columns = dict(zip(labels, vectors(rows, on_host=on_host), strict=True))
            for key, total, weight in _reduce(columns, library):
                _add(totals, key, (total, weight), on_host=on_host)
    return totals


def joined(parts: Iterable[Totals]) -> Totals:
    """The totals of several meters as one's. They are on the host."""
    totals: Totals = {}
    with np.errstate(all="ignore"):
        for part in parts:
            for key, pair in part.items():
                _add(totals, key, pair, on_host=True)
    return totals


def _add(totals: Totals, key: Key, pair: tuple[Any, Any], *, on_host: bool) -> None:
    if key in totals:
        both, weights = vectors([totals[key], pair], on_host=on_host)
        pair = _combine(key, both), weights.sum(0)
    totals[key] = pair


def vectors(rows: Iterable[Sequence[Number]], *, on_host: bool) -> list[Any]:
    """Each column as int64 or as the finest floats there are, and all in one place."""
    columns = zip(*rows, strict=True)
    return list(map(_read, columns)) if on_host else _together(list(map(_stack, columns)))


def _reduce(columns: Mapping[Label, Any], library: Any) -> Iterator[tuple[Key, Any, Any]]:
    if not columns:
        return
    # In a sweep, a column of the step's has an entry for each step and member.
    if wide := next((column.shape for column in columns.values() if column.ndim == 2), None):
        columns = {
            label: x if x.ndim == 2 or label[3] else library.broadcast_to(x[:, None], wide)
            for label, x in columns.items()
        }
    for label, values in columns.items():
        name, term, role, is_host_value = label
        key, ones = key_of(label), library.ones_like(values, dtype=library.int64)
        weights, accepted = ones, columns[SKIPPED] == 0 if SKIPPED in columns else ones == 1
        accepted = accepted.all(1) if accepted.ndim > values.ndim else accepted
        if role == "count":
            continue
        if role == "total":
            weights = columns[name, term, "count", is_host_value]
        elif role == "scalar" and key[2] == "mean" and not is_host_value:
            weights = columns.get(EXAMPLES, ones)
            values = values * weights
        if not _counts_calls(label):
            # Time passes in a skipped step too.
            counts = accepted | library.isfinite(values) if is_host_value else accepted
            # Selection, unlike a product with 0, lets no NaN through.
            weights = library.where(counts, weights, 0)
            if role in _NEUTRAL and library is torch:
                values = cast(values, finest_float(values.device))
            values = library.where(weights == 0, _NEUTRAL.get(role, 0), values)
        yield key, _combine(key, values), weights.sum(0)


def _combine(key: Key, values: Any) -> Any:
    library: Any = torch if isinstance(values, Tensor) else np
    return getattr(library, {"min": "amin", "max": "amax"}.get(key[2], "sum"))(values, 0)


def _read(numbers: Sequence[Any]) -> np.ndarray:
    if not getattr(numbers[-1], "is_cpu", True):
        numbers = _stack(numbers).tolist()  # One transfer, not one for each number.
    return np.array([n if type(n) in _PLAIN else n.tolist() for n in numbers])


def _stack(numbers: Sequence[Any]) -> Tensor:
    are_tensors = {issubclass(cls, Tensor) for cls in set(map(type, numbers))}
    if are_tensors == {False}:
        return torch.from_numpy(np.array(numbers))
    if are_tensors == {True} and len(set(map(_dtype_and_place, numbers))) == 1:
        return torch.stack(tuple(numbers))
    # Left to itself, `stack` would round an integer to the float beside it.
    return torch.cat(_together([_stack([number]) for number in numbers]))


def _together(tensors: list[Tensor]) -> list[Tensor]:
    """The tensors on one device. Only those on the CPU move, so nothing waits."""
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    if device is None:
        return [_exact(tensor) for tensor in tensors]
    return [_exact(tensor, device).to(device, non_blocking=True) for tensor in tensors]


def _exact(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    is_float = tensor.is_floating_point()
    return cast(tensor, finest_float(device or tensor.device) if is_float else torch.int64)
