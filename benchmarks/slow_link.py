"""A slower link between ranks, made within each process: collectives end when they would on it."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# For each call, its argument whose size counts, and how often (ranks - 1) / ranks of that is sent.
_COLLECTIVES = {
    "all_reduce": ("tensor", 0, 2),
    "all_to_all_single": ("input", 1, 1),
    "all_gather_into_tensor": ("output_tensor", 0, 1),
    "all_gather_single": ("output_tensor", 0, 1),
    "reduce_scatter_tensor": ("input", 1, 1),
    "reduce_scatter_single": ("input", 1, 1),
}


@dataclass
class DelayedWork:
    work: Any
    end: float

    def wait(self) -> bool:
        if self.work is not None:
            self.work.wait()
        time.sleep(max(0.0, self.end - time.perf_counter()))
        return True


@dataclass
class SlowLink:
    """A link that carries one message at a time, and uses no processor for it.

    Attributes:
        rate: Bytes a second.
        overlaps: If not, a collective that is started is waited for at once.
    """

    rate: float
    latency: float = 1e-3
    overlaps: bool = True
    free_at: float = 0.0

    def install(self) -> None:
        """Delay this process's collectives from now on. DDP needs `ddp_hook` too."""
        ranks = dist.get_world_size()
        for name, (keyword, position, times) in _COLLECTIVES.items():
            if hasattr(dist, name):
                share = times * (ranks - 1) / ranks
                setattr(dist, name, self._delayed(getattr(dist, name), keyword, position, share))
        dist.isend = self._delayed(dist.isend, "tensor", 0, 1)

    def ddp_hook(self, _: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        """DDP's own all-reduce, which it would otherwise call from C++."""
        gradients = bucket.buffer().div_(dist.get_world_size())
        delayed = dist.all_reduce(gradients, async_op=True)
        rest = DelayedWork(None, delayed.end)
        return delayed.work.get_future().then(lambda _: rest.wait() and gradients)

    def _delayed(self, call: Callable[..., Any], keyword: str, position: int, share: float) -> Any:
        @functools.wraps(call)
        def delayed(*args: Any, **kwargs: Any) -> Any:
            size = (kwargs[keyword] if keyword in kwargs else args[position]).nbytes * share
            if call.__name__ == "all_to_all_single" and len(args) > 2:  # It sends itself nothing.
                size = args[position].nbytes
            self.free_at = max(self.free_at, time.perf_counter()) + size / self.rate
            work = DelayedWork(call(*args, **kwargs), self.free_at + self.latency)
            if work.work is None or not self.overlaps:
                DelayedWork(None, work.end).wait()
            return work.work and work

        return delayed
