"""Storing what crosses an optimization barrier. A phase is what lies between two barriers.

Inductor would inline a cheap operation into its readers in a later phase, or join a product with a
later sum. Their operands would then outlive the barrier, in place of their result.
"""

from torch import Tensor, fx

from fstep.compiler.passes.scalars import stored_copy
from fstep.core.ordering import OPTIMIZATION_BARRIER


def phases_of(graph: fx.Graph) -> dict[fx.Node, int]:
    """The number of barriers before each node."""
    phases, count = {}, 0
    for node in graph.nodes:
        count += node.target is OPTIMIZATION_BARRIER
        phases[node] = count
    return phases


def store_across_barriers(graph: fx.Graph) -> None:
    phases = phases_of(graph)
    constants: set[fx.Node] = set()
    for node, phase in phases.items():
        if node.op != "call_function" or not isinstance(node.meta.get("val"), Tensor):
            continue
        tensors = [x for x in node.all_input_nodes if not _is_number(x)]
        if constants.issuperset(tensors):  # Such as zeros, which take no memory until then.
            constants.add(node)
        elif any(phases.get(user, phase) > phase and user.op != "output" for user in node.users):
            copy = stored_copy(node)
            for user in [user for user in node.users if user is not copy and user.op != "output"]:
                user.replace_input_with(node, copy)


def _is_number(node: fx.Node) -> bool:
    return not isinstance(node.meta.get("val"), Tensor | tuple | list)
