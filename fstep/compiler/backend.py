"""Handing a graph to Inductor."""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
from torch import Tensor, fx
from torch._guards import TracingContext, tracing
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.exc import InvalidCxxCompiler
from torch._inductor.output_code import CompiledFxGraph

from fstep.compiler.capture.trace import Trace
from fstep.compiler.passes import LOWERED_PASSES
from fstep.compiler.threads import is_small, with_serial_products
from fstep.compiler.workspace import Kernels, with_workspace


def has_compiler() -> bool:
    try:
        get_cpp_compiler()
    except (InvalidCxxCompiler, OSError, RuntimeError):
        return False
    return True


def lower(trace: Trace) -> Kernels:
    """The graph as compiled code, from Inductor's disk cache if it is there."""
    module = trace.module
    module.graph.set_codegen(fx.graph.CodeGen())
    module.recompile()
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    values = [node.meta.get("val") for node in module.graph.nodes]
    tensors = [value for value in values if isinstance(value, Tensor)]
    settings = {
        "post_grad_custom_pre_pass": _LoweredPasses(),
        "cpp.min_chunk_size": 4096,  # Shorter loops are done before a second thread has begun.
        # A fused kernel would keep fp32 between operations, and so hide an overflow of fp16.
        "emulate_precision_casts": any(tensor.dtype == torch.float16 for tensor in tensors),
    }
    is_serial = is_small(module.graph)
    settings |= {"cpp.threads": 1} if is_serial else {}
    outputs = len(module.graph.find_nodes(op="output")[0].args[0])
    with (
        torch._inductor.config.patch(settings),
        tracing(TracingContext(trace.fake_mode)),
        torch._C._DisableAutocast(),  # The graph has its casts already.
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
        _noting_generated_code() as generated,
    ):
        wrapped = torch._inductor.standalone_compile(
            module, inputs, dynamic_shapes="from_tracing_context"
        )
    is_simple = len(generated) == 1 and all(tensor.is_cpu for tensor in tensors)
    direct = with_workspace(generated[0], len(inputs), outputs) if is_simple else None
    kernels = direct or (lambda arguments: wrapped(*arguments))
    return with_serial_products(kernels) if is_serial else kernels


@contextmanager
def _noting_generated_code() -> Iterator[list[Any]]:
    """Collects the functions that Inductor generates or loads, which it only hands out wrapped."""
    generated: list[Any] = []
    post_compile = CompiledFxGraph.post_compile

    def noting(graph: CompiledFxGraph, *args: Any, **kwargs: Any) -> None:
        post_compile(graph, *args, **kwargs)
        generated.append(graph.current_callable)

    with mock.patch.object(CompiledFxGraph, "post_compile", noting):
        yield generated


class _LoweredPasses(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        for rewrite in LOWERED_PASSES:
            rewrite(graph)

    def uuid(self) -> str:
        """Part of the disk cache's key, so that a changed pass is never served stale."""
        sources = sorted(Path(__file__).with_name("passes").glob("*.py"))
        names = [rewrite.__name__.encode() for rewrite in LOWERED_PASSES]
        return hashlib.sha256(b"".join([*names, *map(Path.read_bytes, sources)])).hexdigest()
