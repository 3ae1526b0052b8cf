"""Work on files that fails on all ranks or on none."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fstep.distributed.world import RankError

_KINDS = (FileNotFoundError, OSError, TypeError, ValueError)


@contextmanager
def together(exchange: Callable[[Any, str], list[Any]], what: str) -> Iterator[None]:
    """A context without collectives, at whose end the ranks meet and raise any one's error."""
    try:
        yield
    except Exception as error:
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), RankError)
        exchange((kind, str(error)), what)  # The error itself might not pickle.
        raise
    for rank, fault in enumerate(exchange(None, what)):
        if fault is not None:
            raise fault[0](f"On rank {rank}: {fault[1]}")
