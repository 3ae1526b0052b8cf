"""The back end that takes any graph: Inductor as `torch.compile` uses it."""

from torch import fx

from fstep.compiler.backends.base import Context, Lowered
from fstep.compiler.backends.threads import threads_for, with_serial_products
from fstep.compiler.options import Options
from fstep.compiler.passes import PASSES


class InductorBackend:
    """The back end that runs Inductor's kernels from Inductor's own Python wrapper."""

    passes = PASSES

    def accepts(self, graph: fx.Graph, options: Options) -> bool:
        return True

    def compile(self, module: fx.GraphModule, context: Context) -> Lowered:
        from fstep.compiler.backends.inductor.compilation import compile_stock  # A slow import.

        off = context.options.without
        threads = threads_for(module.graph, off)
        kernels = compile_stock(module, off, threads)
        return Lowered("Inductor", with_serial_products(kernels) if threads == 1 else kernels)
