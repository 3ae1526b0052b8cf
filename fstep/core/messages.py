"""Pieces of error messages and warnings."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from fstep.core import nest


class FallbackWarning(UserWarning):
    """Part of a compiled function takes a slower route. The results are the same."""


def describe(value: Any) -> str:
    """A few words on a value, for error messages."""
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if (items := nest.children(value)) is not None:
        return f"a {type(value).__name__} with entries {listing(map(repr, items))}"
    return "None" if value is None else f"a {type(value).__name__}"


def listing(names: Iterable[str], most: int = 6) -> str:
    """Some names and a count of the rest, for error messages."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest if names else "(none)"
