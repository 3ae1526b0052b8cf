"""Finding the operator and the line that a wrong result is likely to come from."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from fstep.compiler.backends.base import Context, lower
from fstep.compiler.backends.cuda.graph_pool import GraphPool
from fstep.compiler.barrier import barrier
from fstep.compiler.capture.sources import NodeSource
from fstep.compiler.capture.trace import Trace
from fstep.compiler.capture.tracer import ancestors
from fstep.compiler.options import Options
from fstep.compiler.passes.alias_analysis import AliasAnalysis
from fstep.compiler.runtime.executable import rewrite
from fstep.compiler.verification.comparison import relative_error
from fstep.compiler.verification.graphs import GraphCheck, gradient_name
from fstep.compiler.verification.memory import free_host_memory
from fstep.compiler.verification.properties import bytes_of, epsilon_of
from fstep.compiler.verification.result import Difference, Verification
from fstep.core import listing


def with_cause(
    check: GraphCheck, retrace: Callable[[], Trace], options: Options, awaits_update: bool
) -> Verification:
    """Run a check. If values differ, look for the cause in a new trace of the function."""
    if (result := check.run(awaits_update)).differences:
        with suppress(Exception), torch.inference_mode(False):  # It is only a hint.
            options = replace(options, cuda_graphs=False)
            return replace(
                result, cause=_likely_cause(retrace(), check, result.differences, options)
            )
    return result


def _likely_cause(
    trace: Trace, check: GraphCheck, differences: Sequence[Difference], options: Options
) -> str | None:
    """Compile the suspects again, each as an output, and name the first that is wrong.

    A fault that needs two operators in one kernel does not show then. Its suspects are named if
    they are few.
    """
    if trace.guards.unwatched:
        return f"that the loss reads {listing(trace.guards.unwatched)}, which is compiled in"
    suspects = _suspects(trace, {difference.leaf for difference in differences})
    sources = list(dict.fromkeys(node.meta["source"] for node in suspects))
    if len(sources) > 1 and (node := _first_wrong(trace.module, suspects, check, options)):
        sources = [node.meta["source"]]
    lines = {source.line for source in sources}
    if len(lines) != 1 and not 0 < len(sources) <= 4:
        return None
    places = [f"{_operators(sources, line)} at {line}" for line in sorted(lines)]
    return ", or ".join(places)


def _operators(sources: Sequence[NodeSource], line: str) -> str:
    names = [source.operator for source in sources if source.line == line]
    return names[0] if len(names) == 1 else f"one of {listing(names)}"


def _suspects(trace: Trace, wrong: set[str]) -> list[fx.Node]:
    """The user's operations that lead to a wrong gradient, and to no right one."""
    graph = trace.module.graph
    (mark,) = graph.find_nodes(op="call_function", target=barrier)
    gradients = dict(zip(map(gradient_name, trace.gradients), mark.args[0], strict=False))
    nodes = [node for node in graph.nodes if node.meta.get("source") and _computes(node)]
    if wrong.isdisjoint(gradients):
        return nodes
    leading = ancestors(node for name, node in gradients.items() if name in wrong)
    if trace.backward_passes == 1:  # An earlier pass leads to all of the last one's gradients.
        leading -= ancestors(node for name, node in gradients.items() if name not in wrong)
    is_loss_right = all(name in gradients or name.startswith("state.") for name in wrong)
    return [
        n for n in nodes if n in leading and (n.meta["source"].is_backward or not is_loss_right)
    ]


def _computes(node: fx.Node) -> bool:
    value = node.meta.get("val")
    is_view = getattr(node.target, "is_view", False) or "empty" in str(node.target)
    return isinstance(value, Tensor) and value.is_floating_point() and not is_view


def _first_wrong(
    module: fx.GraphModule, nodes: Sequence[fx.Node], check: GraphCheck, options: Options
) -> fx.Node | None:
    values = [node.meta["val"] for node in nodes]
    if 4 * sum(map(bytes_of, values)) > free_host_memory():
        return None
    module.graph.output_node().args = (list(nodes),)
    module.graph.set_codegen(fx.graph.CodeGen())
    module.graph.eliminate_dead_code()
    module.recompile()
    with check.without_effects(), torch.no_grad():
        expected: Any = module.forward(*check.inputs)
    aliases = AliasAnalysis(module.graph)
    backends = rewrite(module.graph, aliases, options)
    code = lower(backends, module, Context(options, aliases, frozenset(), GraphPool())).run
    with check.without_effects(), torch.no_grad():
        errors = list(map(relative_error, code(list(check.inputs)), expected))
    limit = math.sqrt(epsilon_of(values))
    return next((node for node, error in zip(nodes, errors, strict=True) if error > limit), None)
