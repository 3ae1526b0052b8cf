"""Results that a call leaves out where its graph shows them to be unchanged."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from fstep.core import nest


@dataclass(frozen=True)
class _Changes:
    new: Mapping[str, Any]
    old: Mapping[str, Any]


def changes(new: Mapping[str, Tensor], old: Mapping[str, Tensor]) -> Any:
    """For a traced function's result. The compiled one has a dict there, of what is not `old`."""
    return _Changes(dict(new), {name: old[name] for name in new})


def without_unchanged(result: Any, graph: fx.Graph) -> Any:
    """A trace's result with its `changes` worked out. Outputs that are dropped become `None`."""
    (end,) = graph.find_nodes(op="output")
    outputs = list(end.args[0])

    def resolved(node: Any) -> Any:
        if not isinstance(node, _Changes):
            items = nest.children(node)
            return nest.rebuild(node, {k: resolved(x) for k, x in items.items()}) if items else node
        kept = {}
        for name, new in node.new.items():
            old = node.old[name].position
            if outputs[new.position] is outputs[old]:
                outputs[new.position] = None
            else:
                kept[name] = new
            outputs[old] = None
        return kept

    result = resolved(result)
    end.args = (outputs,)
    return result
