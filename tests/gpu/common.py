from contextlib import contextmanager, nullcontext

import torch

import fstep
from tests.gpu import mock
from tests.support import batches, train

ROUTES = ["eager", "compiled", "graph"]


def on_gpu(data):
    return fstep.to_device(data, "cuda")


def floats(count=4, size=6):
    return on_gpu([batch | {"x": batch["x"].float()} for batch in batches(count, size)])


def routed(step, route):
    if route == "eager":
        return step
    return fstep.compile(step, donate=True, fullgraph=True, cuda_graphs=route == "graph")


@contextmanager
def no_wait():
    """Fails if the host waits for the device. Gives the mock's counts, or `None` without it."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        with mock.counting() if mock.IS_LOADED else nullcontext() as counts:
            yield counts
    finally:
        torch.cuda.set_sync_debug_mode("default")
    if counts is not None:
        assert (counts.waits, counts.downloads, counts.pageable_copies) == (0, 0, 0)


@contextmanager
def replays_only(replays=1, *, generators=0):
    """Apart from plain copies in and out, and the two launches with which torch seeds each
    generator that one of its own kernels draws from."""
    with no_wait() as counts:
        yield
    if counts is not None:
        assert (counts.replays, counts.launches - counts.copies) == (replays, 2 * generators)


def steady(step, route, data, *, generators=0):
    """The state after all of `data`. By the last batch, nothing is left to set up."""
    step = routed(step, route)
    with mock.counting() if mock.IS_LOADED else nullcontext() as counts:
        state = train(step, data[:-1])
    assert counts is None or counts.captured_uploads == 0
    with replays_only(generators=generators) if route == "graph" else no_wait():
        return train(step, data[-1:], state)
