"""From a graph to a linked script: generate, record, substitute, compile."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import fx
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import CppPythonBindingsCodeCache
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.cpu_vec_isa import pick_vec_isa

from fstep.compiler.backends.inductor import compilation as inductor
from fstep.compiler.errors import Unsupported
from fstep.compiler.passes.alias_analysis import AliasAnalysis
from fstep.compiler.passes.blocks import BlockCall, split_blocks
from fstep.compiler.passes.leaves import Operand, Rolled, roll_leaves
from fstep.compiler.passes.nodes import is_symbolic, symbols_of
from fstep.compiler.size_guards import SizeGuards
from fstep.core import patches

from . import build
from .kernels import substitute
from .recording import Generated, Recording
from .replay import Linked
from .script import write_script
from .steps import Kernel, Value

Generate = Callable[[fx.GraphModule, int], Any]


def link(
    module: fx.GraphModule, aliases: AliasAnalysis, off: frozenset[str], threads: int
) -> Linked:
    """Leaves `module` as it was. Raises `Unsupported` if the graph cannot take this route."""
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    dtype = "float64" if any(x.dtype == torch.float64 and x.ndim for x in tensors) else "float32"
    with ThreadPoolExecutor(1) as background:
        # With an empty cache this tries the compiler out for seconds, and code generation needs it.
        probe = background.submit(pick_vec_isa)
        basics = background.submit(build.basic_library, dtype)
        recording = Recording(inputs, is_symbolic=any(map(is_symbolic, module.graph.nodes)))
        rolled = roll_leaves(module, aliases, threads, enabled="leaves" not in off)
        calls = split_blocks(rolled.main, aliases, enabled="blocks" not in off)
        order = inductor.order_settings(module.graph)
        generate = functools.cache(functools.partial(_generate, off=off, probe=probe, **order))
        results = _record_calls(recording, rolled, calls, generate, threads)
        _record_loops(recording, rolled, results, generate, threads)
        substitute(recording, off, threads)
        script, kernels = write_script(recording)
        builtin = {
            k: background.submit(build.builtin_symbol, k, dtype) for k in kernels if not k.source
        }
        generated = build.generated_libraries([kernel for kernel in kernels if kernel.source])
    symbols = [builtin[k].result() if k in builtin else generated[k] for k in kernels]
    return Linked(
        script, (basics.result(), "replay"), symbols, SizeGuards.of(symbols_of(module.graph))
    )


def _record_calls(
    recording: Recording, rolled: Rolled, calls: list[BlockCall], generate: Generate, threads: int
) -> Sequence[Value]:
    graph = rolled.main.graph
    inputs = [recording.inputs[position] for position in rolled.reads]
    values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in graph.find_nodes(op="get_attr"):
        values[node] = recording.constant(getattr(rolled.main, node.target))
    for call in calls:
        results = recording.run(generate(call.module, threads), [values[x] for x in call.inputs])
        if len(results) != len(call.outputs):
            raise Unsupported("it leaves some of its work to AOTAutograd's wrappers")
        if call is not calls[-1] and any(value.root in inputs for value in results):
            raise Unsupported("a block returns a leaf of the state, which may be overwritten")
        values |= zip(call.outputs, results, strict=True)
    return results


def _record_loops(
    recording: Recording, rolled: Rolled, results: Sequence[Value], generate: Generate, threads: int
) -> None:
    values = [*recording.inputs, *results]
    given = set(recording.inputs)

    def flat(operand: Operand, size: int) -> Value:
        value = values[operand.position]
        is_stale = operand.position >= len(given) and value.root in given
        if is_stale or not value.has_strides(operand.strides):
            raise Unsupported("a gradient is not laid out as it was traced")
        if operand.entry is None:
            return value.view((size,), (1,))
        return value.view((), (), operand.entry)

    for loop in rolled.loops:
        operands = [flat(operand, loop.size) for operand in loop.operands]
        body = generate(loop.body.module, threads if loop.body.is_large else 1)
        made = recording.run(body, [loop.size, *operands])
        if len(set(made)) != loop.body.outputs or not loop.body.admits(loop.size):
            raise Unsupported("a loop over a leaf is not what it was meant to be")
        for value in made:
            if value.root is not value or not value.is_placed:
                raise Unsupported("a loop over a leaf returns one of its operands")
            value.shape, value.stride = loop.shape, loop.strides
        values += made
    recording.outputs = [values[position] for position in rolled.outputs]


def _generate(
    module: fx.GraphModule, threads: int, off: frozenset[str], probe: Future[Any], **settings: Any
) -> Any:
    """Inductor's function for the graph, without AOTAutograd's wrappers. No C++ is compiled."""
    generated = []

    def keeping(*args: Any, **kwargs: Any) -> Any:
        probe.result()
        generated.append(compile_fx_inner(*args, **kwargs))
        return generated[-1]

    def postponed(_: Any, parameters: list[str], source: str) -> Generated:
        return Generated(
            Kernel("", tuple(parameters), source),
            lambda: CppPythonBindingsCodeCache.load_pybinding(parameters, source),
        )

    # The arena shares memory better if Inductor has not tried to.
    settings |= {"allow_buffer_reuse": False, "fx_graph_cache": False}
    with (
        inductor.prepared(module, off, threads, **settings) as inputs,
        patches.cpp_compilation_replaced(AsyncCompile, postponed),
        inductor.without_autograd_cache(),
    ):
        compile_fx(module, inputs, inner_compile=keeping)
    if len(generated) != 1 or not hasattr(generated[0], "current_callable"):
        raise Unsupported("Inductor did not make one function of it")
    return generated[0].current_callable
