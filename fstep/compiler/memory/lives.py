"""The peak of tensors that come and go."""

from collections.abc import Iterable
from itertools import accumulate


def usage(lives: Iterable[tuple[int, int, int]], steps: int) -> list[int]:
    """The bytes in use at each step. A life is a size, and the start and stop of its steps."""
    changes = [0] * (steps + 1)
    for size, start, stop in lives:
        changes[start] += size
        changes[stop] -= size
    return list(accumulate(changes))


def peak_of(lives: Iterable[tuple[int, int, int]]) -> int:
    lives = list(lives)
    return max(usage(lives, max((stop for *_, stop in lives), default=0)))


def in_units(size: float) -> str:
    """A number of bytes, as a person reads it."""
    scale, unit = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / scale:.{2 if size < 10 * scale else 1}f} {unit}"
