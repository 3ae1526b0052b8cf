"""Handing a graph to Inductor."""

import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor, fx
from torch._guards import TracingContext, tracing
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.exc import InvalidCxxCompiler

from fstep.compiler.capture.trace import Trace
from fstep.compiler.passes import LOWERED_PASSES


def has_compiler() -> bool:
    try:
        get_cpp_compiler()
    except (InvalidCxxCompiler, OSError, RuntimeError):
        return False
    return True


def lower(trace: Trace) -> Callable[..., Any]:
    """The graph as compiled code, from Inductor's disk cache if it is there."""
    module = trace.module
    module.graph.set_codegen(fx.graph.CodeGen())
    module.recompile()
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    values = [node.meta.get("val") for node in module.graph.nodes]
    dtypes = {value.dtype for value in values if isinstance(value, Tensor)}
    settings = {
        "post_grad_custom_pre_pass": _LoweredPasses(),
        # A fused kernel would keep fp32 between operations, and so hide an overflow of fp16.
        "emulate_precision_casts": torch.float16 in dtypes,
    }
    with (
        torch._inductor.config.patch(settings),
        tracing(TracingContext(trace.fake_mode)),
        torch._C._DisableAutocast(),  # The graph has its casts already.
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
    ):
        return torch._inductor.standalone_compile(
            module, inputs, dynamic_shapes="from_tracing_context"
        )


class _LoweredPasses(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        for rewrite in LOWERED_PASSES:
            rewrite(graph)

    def uuid(self) -> str:
        """Part of the disk cache's key, so that a changed pass is never served stale."""
        sources = sorted(Path(__file__).with_name("passes").glob("*.py"))
        names = [rewrite.__name__.encode() for rewrite in LOWERED_PASSES]
        return hashlib.sha256(b"".join([*names, *map(Path.read_bytes, sources)])).hexdigest()
