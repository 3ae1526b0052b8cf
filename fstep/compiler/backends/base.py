"""The protocol of a back end."""

import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import fx

from fstep.compiler.backends.cuda.graph_pool import GraphPool
from fstep.compiler.backends.damaged_files import remove_damaged
from fstep.compiler.errors import Unsupported
from fstep.compiler.ops import Kernels
from fstep.compiler.options import Options
from fstep.compiler.passes import Passes
from fstep.compiler.passes.alias_analysis import AliasAnalysis
from fstep.core.messages import FallbackWarning


@dataclass(frozen=True)
class Context:
    """What a back end is told beside the graph.

    Attributes:
        static_inputs: The positions of the inputs that keep their address from call to call.
        graph_pool: The memory that the CUDA graphs of one function share.
    """

    options: Options
    aliases: AliasAnalysis
    static_inputs: frozenset[int]
    graph_pool: GraphPool


class Lowered(NamedTuple):
    """A compiled graph, and the name under which a report shows its back end.

    Attributes:
        peak: If the back end has placed the tensors itself: the bytes of all but the inputs, from
            the values of the symbolic sizes.
        repeat: If the back end can loop: `(inputs, steps, length) -> (stacked outputs, count)`.
            Each run moves each input on by its step in bytes. It stops before a failed check.
    """

    backend: str
    run: Kernels
    peak: Callable[[Sequence[int]], int] | None = None
    repeat: Callable[[list[Any], Sequence[int], int], tuple[list[Any], int]] | None = None


class Backend(Protocol):
    """A way to turn a captured graph into something to call.

    Attributes:
        passes: The rewrites that a graph goes through before it is compiled.
    """

    passes: Passes

    def accepts(self, graph: fx.Graph, options: Options) -> bool:
        """Whether the graph, as it was captured, is of this back end's kind."""

    def compile(self, module: fx.GraphModule, context: Context) -> Lowered:
        """Compile the rewritten graph, or raise `Unsupported`."""


def lower(backends: Sequence[Backend], module: fx.GraphModule, context: Context) -> Lowered:
    """Compile a graph with the first of the back ends that supports it."""
    remove_damaged()
    try:
        return backends[0].compile(module, context)
    except Unsupported as error:
        logging.getLogger("fstep").debug("A back end passed a graph on.", exc_info=True)
        warning = error.warning
    lowered = lower(backends[1:], module, context)
    if warning:  # The next has just managed, so the fault was not in the graph.
        warnings.warn(warning, FallbackWarning, stacklevel=1)
    return lowered
