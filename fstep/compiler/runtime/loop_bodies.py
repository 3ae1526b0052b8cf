"""Moving the body of each scan out of a trace, into a graph that is compiled by itself."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from fstep.compiler import barrier, loops
from fstep.compiler.backends.cpu.cache import key_of
from fstep.compiler.capture.arguments import Kind, Plan
from fstep.compiler.capture.loops import Region
from fstep.compiler.capture.trace import FromOutput, StateFromOutputs, Trace
from fstep.compiler.errors import Untraceable
from fstep.compiler.options import Options
from fstep.compiler.passes.alias_analysis import AliasAnalysis
from fstep.compiler.passes.nodes import insert, subgraph, tensors_of
from fstep.core.layout import flatten_fields, layout_of
from fstep.core.state import FIELDS, Store, store_of
from fstep.core.tracing import loops_cut_short


class LoopRunner:
    """The runner of a `loop` operation. The state of its executable is the carried tensors."""

    def __init__(self, executable: Any, trace: Trace) -> None:
        self._executable, self._layout = executable, trace.layout
        self._own = frozenset(range(len(trace.layout.metadata)))

    def __call__(
        self, carried: list[Tensor], scanned: list[Tensor], constants: list[Tensor], length: int
    ) -> list[Tensor]:
        store = Store({}, ([x.clone() for x in carried], self._layout), self._own)
        count, done, parts = 1 if loops_cut_short.get() else length, 0, []
        has_passed = barrier.progress.has_passed  # That of the caller's graph.
        try:
            while done < count:
                rest = {position: x[done:] if done else x for position, x in enumerate(scanned)}
                leaves = [*(x[0] for x in rest.values()), *constants]
                if not (ran := self._executable.repeat(store, leaves, (), rest, count - done)):
                    break
                store, done = store_of(ran[0]), done + ran[2]
                parts.append(ran[1])
            rows = []
            for index in range(done, count):
                state, row = self._executable(store, [*(x[index] for x in scanned), *constants], ())
                store = store_of(state)
                rows.append(row)
        except BaseException as error:
            vars(error).pop("state", None)  # It would be only the carried tensors.
            raise
        finally:
            barrier.progress.has_passed = has_passed
        if rows:
            parts.append([torch.stack(column) for column in zip(*rows, strict=True)])
        parts *= length // count
        stacks = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
        return [*store.flat()[0], *(stack.contiguous() for stack in stacks)]


def compile_bodies(trace: Trace, options: Options, compile: Callable[..., Any]) -> list[LoopRunner]:
    """Leave only its `loop` operation of each scan. The graph needs the result to stay alive.

    Args:
        compile: Makes an executable from a trace, a plan and `options=`.
    """
    bodies, options = [], replace(options, donate=True, cuda_graphs=False, memory_budget=None)
    for region in trace.regions:
        inner, constants = _moved_out(trace, region)
        name = f"{region.call.args[4]}#{key_of(inner.module, sorted(options.without))}"
        region.call.update_arg(2, constants)
        region.call.update_arg(4, name)
        if (body := loops.runners.get(name)) is None:
            plan = Plan([Kind.TENSOR] * (len(region.entries) + len(constants)))
            body = loops.runners[name] = LoopRunner(compile(inner, plan, options=options), inner)
        bodies.append(body)
    return bodies


def _moved_out(trace: Trace, region: Region) -> tuple[Trace, list[fx.Node]]:
    """The trace of one iteration, and the nodes of the caller that are the same in all."""
    graph = trace.module.graph
    work = [node for node in graph.nodes if region in node.meta.get("loops", ())]
    own = {*work, *region.carried, *region.entries}
    constants = list({x: None for node in work for x in node.all_input_nodes if x not in own})
    inputs = [*region.carried, *region.entries, *constants]
    _require_plain(inputs, work)

    checked = [*region.gradients.values(), *filter(None, [region.in_range])]
    module = subgraph(trace.module, inputs, work, [*region.results, *region.outputs, *checked])
    for node in module.graph.nodes:
        node.meta.pop("loops", None)
    count = len(region.results) + len(region.outputs)
    _mark_barrier(module.graph, count, has_check=region.in_range is not None)
    for node in reversed(work):
        if not node.users:
            graph.erase_node(node)
        elif any(source.meta.get("is_looped") for source in node.all_input_nodes):
            raise Untraceable("a value of one iteration of a scan is used outside it")

    values = [node.meta["val"] for node in region.carried]
    _, structures = flatten_fields(dict.fromkeys(FIELDS) | {"carry": tuple(values)})
    state = StateFromOutputs(range(len(values)), structures)
    outputs = [FromOutput(position) for position in range(len(values), count)]
    changes: dict[str, Any] = {"module": module, "layout": layout_of(values, structures)}
    changes |= {"result": (state, outputs), "states": [state], "gradients": list(region.gradients)}
    return replace(trace, **changes, symbols=(), path=(), regions=()), constants


def _require_plain(inputs: Sequence[fx.Node], work: Sequence[fx.Node]) -> None:
    for node in inputs:
        value = node.meta.get("val")
        if not isinstance(value, Tensor) or not all(type(size) is int for size in value.shape):
            raise Untraceable("a scan in a larger function has sizes that vary", "Pad them.")
    aliases = AliasAnalysis(_Nodes(work))  # type: ignore[arg-type]
    if not all(aliases.is_constant(node) for node in inputs if tensors_of(node)):
        raise Untraceable(
            "a scan's function writes into a tensor that it was given, or that is from outside it",
            "Return the new value with `state.replace(carry=...)`.",
        )


class _Nodes:
    def __init__(self, nodes: Sequence[fx.Node]) -> None:
        self.nodes = nodes


def _mark_barrier(graph: fx.Graph, count: int, *, has_check: bool) -> None:
    """Give the barrier what comes after the first `count` outputs: the gradients, and the check."""
    end: Any = graph.output_node()
    outputs, gradients = list(end.args[0][:count]), list(end.args[0][count:])
    in_range = gradients.pop() if has_check else None
    with graph.inserting_before(end):
        mark = insert(graph, barrier.barrier, gradients, in_range, torch.device("cpu"))
    mark.meta["is_update"] = True
    end.args = (outputs,)
