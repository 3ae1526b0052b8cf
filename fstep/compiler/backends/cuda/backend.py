"""From a graph on one GPU to code that runs it."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from fstep.compiler import barrier
from fstep.compiler.backends.base import Context, Lowered
from fstep.compiler.backends.inductor.backend import InductorBackend
from fstep.compiler.options import Options
from fstep.compiler.passes import CUDA_PASSES
from fstep.core.messages import FallbackWarning

from .graph_pool import on_device
from .graphs import Graphed, Uncapturable
from .parts import Parts
from .split import accelerators_in, can_split, split
from .transfers import upload


class CudaBackend:
    """The back end for one GPU: Inductor's kernels for the model, multi-tensor kernels for the
    update, and a CUDA graph around both if that is asked for."""

    passes = CUDA_PASSES

    def accepts(self, graph: fx.Graph, options: Options) -> bool:
        if {device.type for device in accelerators_in(graph)} != {"cuda"}:
            return False
        if options.cuda_graphs and not can_split(graph):
            warn_uncaptured("it uses several GPUs, or checks indices on the host")
        return can_split(graph)

    def compile(self, module: fx.GraphModule, context: Context) -> Lowered:
        code = CudaCode(module, context)
        return Lowered("CUDA" if code.graphed is None else "CUDA graph", code)


class CudaCode:
    """A compiled graph that runs the host's part, and then launches or replays the rest."""

    def __init__(self, module: fx.GraphModule, context: Context) -> None:
        aliases, options = context.aliases, context.options
        self._split = halves = split(module, aliases)
        with on_device(halves.device):
            self._parts = Parts(
                halves.remote,
                aliases,
                halves.device,
                lambda part: InductorBackend().compile(part, context).run,
                multi_tensor="multi_tensor" not in options.without,
                gradients=halves.gradients,
            )
        self.graphed = None
        if options.cuda_graphs and halves.obstacle is None:
            self.graphed = Graphed(halves, self._parts, context.static_inputs, context.graph_pool)
        elif options.cuda_graphs and halves.obstacle is not None:
            warn_uncaptured(halves.obstacle)

    def __call__(self, values: list[Any]) -> list[Tensor]:
        halves = self._split
        values += halves.host.forward(*values)
        with on_device(halves.device):
            values += self._run(list(map(values.__getitem__, halves.feeds)))
        barrier.progress.has_passed = True
        for old, new in halves.host_writes.items():
            values[old].copy_(values[new])
        return list(map(values.__getitem__, halves.outputs))

    def _run(self, feeds: list[Any]) -> Sequence[Any]:
        # A check runs on a copy of the state, and a capture is tied to the state's addresses.
        if self.graphed is not None and barrier.progress.observer is None:
            try:
                return self.graphed(feeds)
            except Uncapturable as reason:
                self.graphed = None
                warn_uncaptured(str(reason))
        for place in self._split.uploads:
            feeds[place] = upload(feeds[place], self._split.device)
        return self._parts(feeds)


def warn_uncaptured(reason: str) -> None:
    message = f"This step cannot be one CUDA graph: {reason}. It runs compiled, without one."
    warnings.warn(message, FallbackWarning, stacklevel=1)
