"""State of the whole process that a trace may touch: generators outside torch, and caches."""

import functools
import gc
import pickle
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import sympy.core.random

from fstep.compiler.capture.reachable import holds_fake
from fstep.core import patches

_CACHE = type(functools.cache(len))
_TRACERS_OWN = (sympy.core.random.rng, getattr(sympy.core.random, "_assumptions_rng", None))


class GlobalState:
    """A snapshot of each of Python's and NumPy's generators, wherever it is kept."""

    def __init__(self) -> None:
        # After `gc.freeze()`, the collector no longer lists even the default ones.
        objects = [*gc.get_objects(), vars(random)["_inst"], np.random.get_bit_generator()]
        kinds = {
            kind
            for kind in set(map(type, objects))
            if issubclass(kind, (random.Random, np.random.BitGenerator, _CACHE))
            and not issubclass(kind, random.SystemRandom)
        }
        found = {id(x): x for x in objects if type(x) in kinds and x not in _TRACERS_OWN}.values()
        self._generators = [(x, _state(x)) for x in found if type(x) is not _CACHE]
        caches = [x for x in found if type(x) is _CACHE]
        self._caches = [
            (cache, cache.cache_info().misses)
            for cache in caches
            if not str(cache.__module__).startswith(("torch.", "sympy."))
        ]

    @contextmanager
    def watch(self) -> Iterator[set[int]]:
        """Gives a set that afterwards holds the id of each source of randomness that was used."""
        used: set[int] = set()
        before = [_state(generator) for generator, _ in self._generators]
        thread = threading.get_ident()

        def note_entropy() -> None:
            used.update([id(random)] if threading.get_ident() == thread else [])

        try:
            with patches.entropy_watched(note_entropy):
                yield used
        finally:
            for (generator, _), state in zip(self._generators, before, strict=True):
                used.update([id(generator)] if _state(generator) != state else [])
            for cache, misses in self._caches:
                if cache.cache_info().misses != misses and holds_fake(cache):
                    cache.cache_clear()

    def rewind(self, used: set[int]) -> None:
        """Give back the numbers that tracing took from these generators."""
        for generator, state in self._generators:
            if id(generator) not in used:
                continue
            if isinstance(generator, random.Random):
                generator.setstate(state)
            else:
                generator.state = pickle.loads(state)


def _state(generator: Any) -> Any:
    """In a form that `==` can compare."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    return pickle.dumps(generator.state)
