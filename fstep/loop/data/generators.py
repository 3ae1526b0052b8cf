"""The global random generators of torch, NumPy and Python, which data code draws from."""

import functools
import hashlib
import random
import re
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode


def seeds_for(*key: int | str) -> tuple[int, ...]:
    """Three unrelated 32-bit seeds. Given the same one, torch and NumPy draw the same bits."""
    return struct.unpack("<3I", hashlib.blake2b(repr(key).encode(), digest_size=12).digest())


def seed_generators(*key: int | str) -> None:
    for_torch, for_numpy, for_python = seeds_for(*key)
    torch.default_generator.manual_seed(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_python)


@contextmanager
def seeded_generators(*key: int | str) -> Iterator[None]:
    """A context in which all three global generators draw from `key`."""
    torch.rand(0)  # Seeding is invisible to `BeforeDraws`. This empty draw is not.
    of_torch, of_numpy, of_python = _states()
    try:
        seed_generators(*key)
        yield
    finally:
        torch.default_generator.set_state(of_torch)
        np.random.set_state(of_numpy)
        random.setstate(of_python)


def fingerprint() -> str:
    """A text that changes whenever one of the global generators is drawn from or seeded."""
    of_torch, of_numpy, of_python = _states()
    with np.printoptions(threshold=10_000):
        return repr((of_torch.numpy().tobytes(), of_numpy, of_python))


def _states() -> tuple[torch.Tensor, Any, Any]:
    return torch.default_generator.get_state(), np.random.get_state(legacy=False), random.getstate()


class BeforeDraws(TorchFunctionMode):
    """A function mode that calls `callback` before this thread draws from a default generator."""

    def __init__(self, callback: Callable[[], None]) -> None:
        super().__init__()
        self._callback = callback

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_global = kwargs.get("generator") in (None, torch.default_generator)
        if is_global and _may_draw(getattr(func, "__name__", "")):
            self._callback()
        return func(*args, **kwargs)


# Written in Python, so that the mode sees them and not the operators that they call.
_COMPOSITES = re.compile("dropout|gumbel|rrelu|fractional_max_pool|attention|uniform_")


@functools.cache
def _may_draw(name: str) -> bool:
    operator: Any = getattr(torch.ops.aten, name.partition(".")[0], None)
    overloads = operator.overloads() if hasattr(operator, "overloads") else ()
    tags = [tag for overload in overloads for tag in getattr(operator, overload).tags]
    return torch.Tag.nondeterministic_seeded in tags or bool(_COMPOSITES.search(name))
