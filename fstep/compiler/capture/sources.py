"""Which operator and which line of the user's code each node of a trace comes from."""

import itertools
import sys
from types import FrameType
from typing import Any, NamedTuple

from torch.fx.experimental import proxy_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fstep.compiler.capture.reads import is_model_code
from fstep.core.internals import latest_node_number, running_node


class NodeSource(NamedTuple):
    """An operator as the user's code has called it, or the node that differentiates it."""

    operator: str
    line: str
    is_backward: bool


class Sources(TorchDispatchMode):
    """A dispatch mode that gives the nodes from user code a `NodeSource`, as `meta["source"]`.

    It also labels the nodes of a backward pass, with `meta["is_backward"]`.
    """

    def __init__(self) -> None:
        super().__init__()
        mode: Any = proxy_tensor.get_proxy_mode()
        self._nodes = mode.tracer.graph.nodes
        self._lines: dict[int, str | None] = {}  # By the number of an autograd node.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracing = sys.gettrace()
        sys.settrace(None)  # `Reads` has nothing to see below here, and would slow all of it down.
        try:
            if op.namespace == "prim":
                return op(*args, **(kwargs or {}))
            last, source = next(iter(reversed(self._nodes))), self._source_of(op)
            result = op(*args, **(kwargs or {}))
            labels = {"source": source, "is_backward": running_node() is not None}
            for node in itertools.takewhile(lambda node: node is not last, reversed(self._nodes)):
                node.meta |= labels
            return result
        finally:
            sys.settrace(tracing)

    def _source_of(self, op: Any) -> NodeSource | None:
        line = users_line(sys._getframe(1))
        if (node := running_node()) is None:
            self._lines.setdefault(latest_node_number(), line)
            return NodeSource(op.overloadpacket.__name__, line, False) if line else None
        line = line or self._lines.get(node.number)
        return NodeSource(node.name, line, True) if line else None


def users_line(frame: FrameType | None) -> str | None:
    """The innermost line that is neither torch's nor fstep's, within the trace."""
    while frame is not None and frame.f_globals.get("__name__") != "fstep.compiler.capture.trace":
        module = str(frame.f_globals.get("__name__"))
        if is_model_code(module) and not module.startswith("torch."):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return None
