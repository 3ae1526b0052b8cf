"""Keeping what a test process has imported out of the way of its tests.

That is millions of objects. Python's collector goes over them again and again, and each trace looks
through them for generators and caches, which takes longer than tracing a small step.
"""

import functools
import gc
import random

import numpy as np

_SOUGHT = (random.Random, np.random.BitGenerator, type(functools.cache(len)))
_unfrozen, _frozen_and_sought = gc.get_objects, []

gc.set_threshold(100_000)  # From here on, so import this module before the large ones.


def freeze():
    """Collect the garbage, and `gc.freeze` the rest. A trace still finds what it looks for."""
    gc.collect()
    objects = _unfrozen()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, _SOUGHT)}
    _frozen_and_sought.extend(x for x in objects if type(x) in kinds)
    gc.freeze()
    gc.get_objects = lambda: _unfrozen() + _frozen_and_sought
