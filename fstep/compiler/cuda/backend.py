"""From a graph on one GPU to code that runs it."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from fstep.compiler import gate
from fstep.compiler.backend import lower
from fstep.compiler.cuda.graphs import Graphed, Uncapturable
from fstep.compiler.cuda.parts import Parts
from fstep.compiler.cuda.runtime import Runtime, on_device
from fstep.compiler.cuda.split import accelerators_in, can_split, split
from fstep.compiler.cuda.transfers import upload
from fstep.compiler.options import Options
from fstep.compiler.passes.memory import Memory
from fstep.core.messages import FallbackWarning


def suits(graph: fx.Graph, options: Options) -> bool:
    """Whether the graph is one for this back end."""
    if {device.type for device in accelerators_in(graph)} != {"cuda"}:
        return False
    if options.cuda_graphs and not can_split(graph):
        warn_uncaptured("it uses several GPUs, or checks indices on the host")
    return can_split(graph)


class CudaCode:
    """Called like compiled code. It runs the host's part, and then launches or replays the rest.

    Args:
        lasting: The inputs that are expected at the same address in every call.
        runtime: For CUDA graphs, whose memory it shares.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        memory: Memory,
        options: Options,
        lasting: frozenset[int],
        runtime: Runtime,
    ) -> None:
        self._split = own = split(module, memory)
        with on_device(own.device):
            self._parts = Parts(
                own.remote,
                memory,
                own.device,
                lambda part: lower(part, memory, options.without),
                multi_tensor="multi_tensor" not in options.without,
            )
        self._graphed = None
        if options.cuda_graphs and own.obstacle is None:
            self._graphed = Graphed(own, self._parts, lasting, runtime)
        elif options.cuda_graphs and own.obstacle is not None:
            warn_uncaptured(own.obstacle)

    def __call__(self, values: list[Any]) -> list[Tensor]:
        own = self._split
        values += own.host.forward(*values)
        with on_device(own.device):
            values += self._run(list(map(values.__getitem__, own.feeds)))
        gate.progress.has_opened = True
        for old, new in own.host_writes.items():
            values[old].copy_(values[new])
        return list(map(values.__getitem__, own.outputs))

    def _run(self, feeds: list[Any]) -> Sequence[Any]:
        if self._graphed is not None:
            try:
                return self._graphed(feeds)
            except Uncapturable as reason:
                self._graphed = None
                warn_uncaptured(str(reason))
        for place in self._split.uploads:
            feeds[place] = upload(feeds[place], self._split.device)
        return self._parts(feeds)


def warn_uncaptured(reason: str) -> None:
    message = f"This step cannot be one CUDA graph: {reason}. It runs compiled, without one."
    warnings.warn(message, FallbackWarning, stacklevel=1)
