"""Choosing how a graph runs: replayed, if it is on the CPU and has fixed shapes, or stock."""

import logging
import sys
import warnings

import torch
from torch import Tensor, fx

from fstep.compiler.cpu import cache
from fstep.compiler.cpu.replay import Replay
from fstep.compiler.cpu.steps import Unrecordable
from fstep.compiler.errors import summary
from fstep.compiler.ops import Kernels
from fstep.compiler.passes.memory import Memory
from fstep.compiler.passes.nodes import is_symbolic, tensors_of
from fstep.compiler.threads import is_small, with_serial_products
from fstep.core.messages import FallbackWarning

logger = logging.getLogger("fstep")


def lower(module: fx.GraphModule, memory: Memory, off: frozenset[str]) -> Kernels:
    is_serial = "serial" not in off and is_small(module.graph)
    threads = 1 if is_serial else torch.get_num_threads()
    kernels: Kernels | None = None
    failure = None
    if "replay" not in off and sys.platform == "linux" and _is_fixed(module):
        try:
            kernels = _replayed(module, memory, off, threads)
        except Unrecordable as reason:
            logger.debug("A graph cannot be replayed: %s.", reason)
        except Exception as error:
            logger.debug("A graph could not be linked.", exc_info=True)
            failure = summary(error)
    if kernels is None:
        from fstep.compiler.inductor import compile_stock

        kernels = compile_stock(module, off, threads)
    if failure:  # Inductor has just managed, so the fault was in neither it nor the graph.
        message = (
            f"fstep's own CPU back end failed with torch {torch.__version__} ({failure}). "
            "Inductor's takes its place: more slowly, with the same results to rounding."
        )
        warnings.warn(message, FallbackWarning, stacklevel=1)
    needs_blas = not isinstance(kernels, Replay) or kernels.calls_products
    return with_serial_products(kernels) if is_serial and needs_blas else kernels


def _replayed(module: fx.GraphModule, memory: Memory, off: frozenset[str], threads: int) -> Replay:
    key = cache.key_of(module, sorted(off), threads)
    if (linked := cache.load(key)) is None:
        from fstep.compiler.cpu.link import link

        cache.store(key, linked := link(module, memory, off, threads))
    return Replay(linked)


def _is_fixed(module: fx.GraphModule) -> bool:
    """Whether all in the graph is a CPU tensor whose shape is known now."""
    for node in module.graph.nodes:
        if node.op == "get_attr" and type(getattr(module, node.target)) is not Tensor:
            return False
        is_plain = all(x.is_cpu and x.layout == torch.strided for x in tensors_of(node))
        if not is_plain or is_symbolic(node):
            return False
    return True
