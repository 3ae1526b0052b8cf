"""Results that a call leaves out where its graph shows them to be unchanged."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import fx

from fstep.core import nest
from fstep.core.tracing import Changes


@dataclass(frozen=True)
class _Changes:
    """A `Changes` in a traced result, with the graph's outputs in place of its tensors."""

    new: Mapping[str, Any]
    old: Mapping[str, Any]


def as_outputs(as_output: Callable[[Any], Any], result: Any) -> Any:
    """A traced result with `as_output` of each leaf, and of the old values of its `Changes`."""

    def convert(node: Any) -> Any:
        if isinstance(node, Changes):
            return nest.map_leaves(as_output, _Changes(dict(node), node.old))
        return as_output(node)

    return nest.map_leaves(convert, result, is_leaf=lambda node: isinstance(node, Changes))


def without_unchanged(result: Any, graph: fx.Graph) -> Any:
    """A trace's result with its `changes` worked out. Outputs that are dropped become `None`."""
    (end,) = graph.find_nodes(op="output")
    outputs = list(end.args[0])

    def resolved(node: Any) -> Any:
        if not isinstance(node, _Changes):
            return node
        kept = {}
        for name, new in node.new.items():
            old = node.old[name].position
            if outputs[new.position] is outputs[old]:
                outputs[new.position] = None
            else:
                kept[name] = new
            outputs[old] = None
        return kept

    result = nest.map_leaves(resolved, result, is_leaf=lambda node: isinstance(node, _Changes))
    end.args = (outputs,)
    return result
