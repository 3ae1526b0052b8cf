"""Capturing and replaying with torch's CUDA graphs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fstep.compiler.ops import Kernels
from fstep.compiler.rng.opaque import drawing_from

# Takes the seeds of the generators that the graph draws from.
ReplayFunction = Callable[[Sequence[int]], None]


class GraphPool:
    """The stream and the memory pool that the graphs of one compiled function share.

    One replay's results are copied out before the next begins, so they may run in any order.
    """

    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._latest: dict[torch.device, torch.cuda.CUDAGraph] = {}  # It keeps the pool alive.

    def warm_up(self, kernels: Kernels, inputs: list[Tensor], device: torch.device) -> list[Tensor]:
        """Libraries set themselves up at their first use of a stream. A capture comes later."""
        current, stream = torch.cuda.current_stream(device), self._stream(device)
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream):
                results = list(kernels(inputs))
        finally:
            current.wait_stream(stream)
        for result in results:
            result.record_stream(current)
        return results

    def capture(
        self, kernels: Kernels, inputs: list[Tensor], seeds: Sequence[int], device: torch.device
    ) -> tuple[ReplayFunction, Sequence[Tensor]]:
        """Runs nothing now. Returns what repeats the kernels, and where their outputs then are."""
        graph = torch.cuda.CUDAGraph()
        generators = {seed: torch.Generator(device).manual_seed(seed) for seed in seeds}
        if torch.__version__ < "2.14":
            for generator in generators.values():
                graph.register_generator_state(generator)
        pool = self._latest[device].pool() if device in self._latest else None
        # Another thread may be feeding the next batch.
        capturing = torch.cuda.graph(graph, pool, self._stream(device), "thread_local")
        # A capture that fails does not put the stream back.
        restoring = torch.cuda.stream(torch.cuda.current_stream(device))
        with restoring, capturing, drawing_from(generators):
            outputs = kernels(inputs)
        self._latest[device] = graph
        in_order = [generators[seed] for seed in seeds]

        def replay(seeds: Sequence[int]) -> None:
            for generator, seed in zip(in_order, seeds, strict=True):
                generator.manual_seed(seed)
            graph.replay()

        return replay, outputs

    def _stream(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        return self._streams[device]


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
