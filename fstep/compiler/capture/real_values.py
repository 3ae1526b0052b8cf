"""Computing what a node of the running trace is for the real call, with torch's own kernels."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes

from fstep.compiler.ops import written_arguments
from fstep.compiler.passes.alias_analysis import is_operation
from fstep.compiler.rng import mersenne, opaque


class RealValues:
    """An interpreter for parts of a graph that is still being recorded. Make it before the trace.

    Args:
        inputs: The real value of each of the graph's inputs.
        closed_over: Each closed-over tensor with the fake in its place, as the trace finds them.
    """

    def __init__(self, inputs: Sequence[Any], closed_over: Mapping[int, Sequence[Tensor]]) -> None:
        self._inputs, self._closed_over = inputs, closed_over
        self._keys = (
            torch._C._dispatch_tls_local_include_set(),
            torch._C._dispatch_tls_local_exclude_set(),
        )
        self._root: Any = None
        self.times: dict[fx.Node, int] = {}  # The inputs come first.
        self._writers: dict[StorageWeakRef, list[fx.Node]] = defaultdict(list)

    def catch_up(self, tracer: fx.Tracer) -> list[fx.Node]:
        """Take note of the nodes that have been recorded since the last call, and return them."""
        self._root, new = tracer.root, []
        for node in reversed(tracer.graph.nodes):
            if node in self.times:
                break
            new.append(node)
        for node in (new := new[::-1]):
            self.times[node] = len(self.times)
            if is_operation(node):
                for written in written_arguments(node.target, node.args, node.kwargs):
                    for storage in storages_of(written):
                        self._writers[storage].append(node)
        return new

    def ancestors(self, nodes: Iterable[fx.Node], *, of_generators: bool = True) -> set[fx.Node]:
        """The nodes, and all that they are computed from, through writes into views too.

        Without `of_generators`, a draw does not count as coming from the draws before it.
        """
        found = set(nodes)
        waiting = list(found)
        while waiting:
            node, sources = waiting.pop(), set[fx.Node]()
            is_cut = not of_generators and is_draw(node)
            fx.map_arg(node.args[1:] if is_cut else (node.args, node.kwargs), sources.add)
            for storage in storages_of(node):
                sources.update(self._writers.get(storage, ()))
            waiting += sources - found
            found |= sources
        return found

    def is_closed_over(self, node: fx.Node) -> bool:
        return node.op == "get_attr" and isinstance(self._traced(node), FakeTensor)

    def compute(self, nodes: Sequence[fx.Node], step: int | None = None) -> list[Any]:
        """The nodes' values. Call it inside `untraced`. With `step`, the draws are that step's."""
        work = sorted(self.ancestors(nodes), key=self.times.__getitem__)
        last_use = {source: node for node in work for source in node.all_input_nodes}
        values: dict[fx.Node, Any] = {}
        given: dict[int, Any] = {}  # Each use of a closed-over tensor has a node of its own.
        for node in work:
            if node.op == "call_function":
                args: Any = fx.map_arg(node.args, values.__getitem__)
                kwargs: Any = fx.map_arg(node.kwargs, values.__getitem__)
                if step is not None and is_draw(node) and _starts_from_key(node):
                    args = [args[0][0], torch.tensor(step, device="cpu"), args[0][2]], *args[1:]
                values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
            else:
                values[node] = given.setdefault(id(self._traced(node)), self._input(node))
            for source in node.all_input_nodes:
                if last_use[source] is node and source not in nodes:
                    del values[source]
        return [values[node] for node in nodes]

    @contextmanager
    def untraced(self) -> Iterator[None]:
        """A context in which torch computes as it did before the trace, even inside a kernel."""
        tracing = sys.gettrace()
        sys.settrace(None)
        try:
            with (
                _disable_current_modes(),
                torch._C.DisableTorchFunction(),
                torch._C._ForceDispatchKeyGuard(*self._keys),
                torch._C._DisableAutocast(),  # The graph has its casts already.
                torch.no_grad(),
            ):
                yield
        finally:
            sys.settrace(tracing)

    def _input(self, node: fx.Node) -> Any:
        value = self._inputs[self.times[node]] if node.op == "placeholder" else self._traced(node)
        if isinstance(value, FakeTensor):
            value = next(real for real, fake in self._closed_over.values() if fake is value)
        is_written = any(storage in self._writers for storage in storages_of(node))
        return value.clone() if is_written else value

    def _traced(self, node: fx.Node) -> Any:
        is_held = node.op == "get_attr"
        return getattr(self._root, str(node.target)) if is_held else node.meta.get("val")


def storages_of(node: fx.Node) -> list[StorageWeakRef]:
    """That of the node's tensor. Each of several results has a node of its own."""
    value: Any = node.meta.get("val")
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return [StorageWeakRef(value.untyped_storage())] if is_dense else []


def _starts_from_key(draw: fx.Node) -> bool:
    return draw.target is not opaque.draw and len(draw.args[0]) == 3  # type: ignore[arg-type]


def is_draw(node: fx.Node) -> bool:
    """Whether the node seeds the generators or draws. Its first argument is a key or a state."""
    return node.target in (opaque.seed, opaque.draw, mersenne.sample)
