"""All that is CUDA's own."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fstep.compiler.ops import Kernels

Run = Callable[[], Sequence[Tensor]]


class Runtime:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.generator_devices = [torch.device("cpu"), device]
        self._stream = torch.cuda.Stream(device)

    def warm_up(self, kernels: Kernels, inputs: list[Tensor]) -> Sequence[Tensor]:
        """Libraries set themselves up at their first use of a stream. A capture comes later."""
        current = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                return kernels(inputs)
        finally:
            current.wait_stream(self._stream)

    def capture(self, kernels: Kernels, inputs: list[Tensor]) -> Run:
        """Runs nothing now. The result repeats the kernels on the same memory, its outputs' too."""
        graph = torch.cuda.CUDAGraph()
        # Another thread may be feeding the next batch.
        capturing = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        # A capture that fails does not put the stream back.
        restoring = torch.cuda.stream(torch.cuda.current_stream(self.device))
        with torch.cuda.device(self.device), restoring, capturing:
            outputs = kernels(inputs)

        def replay() -> Sequence[Tensor]:
            graph.replay()
            return outputs

        return replay
