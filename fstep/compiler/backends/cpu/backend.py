"""The back end for graphs on the CPU."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from fstep.compiler.backends.base import Context, Lowered
from fstep.compiler.backends.threads import threads_for, with_serial_products
from fstep.compiler.errors import Unsupported, summary
from fstep.compiler.options import Options
from fstep.compiler.passes import PASSES
from fstep.compiler.passes.nodes import symbols_of, tensors_of

from . import cache
from .replay import Replay


class ReplayBackend:
    """The back end that records Inductor's kernel calls once, and replays them without Python."""

    passes = PASSES

    def accepts(self, graph: fx.Graph, options: Options) -> bool:
        return "replay" not in options.without and sys.platform == "linux"

    def compile(self, module: fx.GraphModule, context: Context) -> Lowered:
        if not _is_plain(module):
            raise Unsupported("it has tensors that are not plain CPU ones")
        off = context.options.without
        threads = threads_for(module.graph, off)
        try:
            key = cache.key_of(module, sorted(off), threads)
            if (linked := cache.load(key)) is None:
                from fstep.compiler.backends.cpu.link import link  # A slow import.

                cache.store(key, linked := link(module, context.aliases, off, threads))
            # An entry from the disk brings its assumptions along.
            if not linked.guards.hold_for(symbols_of(module.graph)):
                raise Unsupported("its kernels are for other sizes")
            replay = Replay(linked)
        except Unsupported:
            raise
        except Exception as error:
            raise Unsupported("it failed", _FAILED.format(summary(error))) from error
        is_serial = threads == 1 and replay.calls_products
        run = with_serial_products(replay) if is_serial else replay
        inputs = module.graph.find_nodes(op="placeholder")
        places = [place for place, node in enumerate(inputs) if not tensors_of(node)]

        def peak(sizes: Sequence[int]) -> int:
            return replay.peak(dict(zip(places, sizes, strict=True)))

        script = linked.script
        repeat = None if script.loop is None else replay.repeat
        return Lowered("CPU replay", run, None if script.allocations is None else peak, repeat)


_FAILED = (
    f"fstep's own CPU back end failed with torch {torch.__version__} ({{}}). "
    "Inductor's takes its place: more slowly, with the same results to rounding."
)


def _is_plain(module: fx.GraphModule) -> bool:
    """Whether all tensors in the graph are dense ones on the CPU."""
    for node in module.graph.nodes:
        if node.op == "get_attr" and type(getattr(module, node.target)) is not Tensor:
            return False
        if not all(x.is_cpu and x.layout == torch.strided for x in tensors_of(node)):
            return False
    return True
