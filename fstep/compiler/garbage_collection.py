"""A pause for Python's garbage collector.

Importing Dynamo and tracing make millions of objects that live on, and Python's collector would
spend a third of the time going over them again and again.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def seldom_collecting() -> Iterator[None]:
    before = gc.get_threshold()
    gc.set_threshold(before[0] and 200_000, *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)
