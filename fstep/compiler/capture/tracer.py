"""The compiler's side of `fstep.core.tracing`."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import proxy_tensor
from torch.utils._python_dispatch import _disable_current_modes

from fstep.compiler.capture.loops import Loops
from fstep.compiler.capture.reads import Reads
from fstep.compiler.passes.alias_analysis import AliasAnalysis
from fstep.core.history import keeps_history
from fstep.core.internals import is_dense

Row = Sequence[Tensor]


class FxTracer:
    """The tracer that labels and repeats nodes in the graph that `make_fx` is recording.

    Each node gets `meta["is_update"]`, which is false outside of all scopes.
    """

    def __init__(self, reads: Reads, loops: Loops) -> None:
        self.watch, self.loop = reads.watch, loops.record
        mode: Any = proxy_tensor.get_proxy_mode()
        self._tracer = mode.tracer
        self._graph: fx.Graph = mode.tracer.graph
        self._is_update = False

    @contextmanager
    def scope(self, *, is_update: bool) -> Iterator[None]:
        self._label()
        before, self._is_update = self._is_update, is_update
        try:
            yield
        finally:
            self._label()
            self._is_update = before

    def written_among(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        aliases: Any = AliasAnalysis(self._graph)
        return {k: x for k, x in tensors.items() if not aliases.is_constant(self._node_of(x))}

    def depends_on_inputs(self, tensor: Tensor) -> bool:
        """Whether the tensor was computed from the traced function's arguments."""
        node = self._node_of(torch.func.debug_unwrap(tensor))
        return node is None or any(x.op == "placeholder" for x in ancestors([node]))

    def _label(self) -> None:
        for node in itertools.takewhile(lambda n: "is_update" not in n.meta, self._latest()):
            node.meta["is_update"] = self._is_update

    def _latest(self) -> Iterator[fx.Node]:
        return iter(reversed(self._graph.nodes))

    def map(self, function: Callable[..., Any], rows: Sequence[Row]) -> list[Any]:
        """Tracing an operation takes far longer than copying its node. So the function is traced
        for the first row of each kind, and its nodes are copied for the others."""
        with torch._C.DisableTorchFunction():
            kinds = [self._kind_of(row) for row in rows]
        traced: dict[Any, tuple[Row, list[fx.Node], Any]] = {}
        results = []
        for row, kind in zip(rows, kinds, strict=True):
            if kind in traced:
                with torch._C.DisableTorchFunction(), _disable_current_modes():
                    results.append(self._repeat(*traced[kind], row))
                continue
            last = next(self._latest())
            results.append(function(*row))
            nodes = list(itertools.takewhile(lambda n: n is not last, self._latest()))  # noqa: B023
            if kind is not None and all(map(_suits_any_shape, nodes)):
                traced[kind] = row, nodes[::-1], results[-1]
        return results

    def _kind_of(self, row: Row) -> Any:
        """Equal for rows that give the same nodes. `None` for one that must be traced itself."""
        first = row[0]
        if keeps_history() or not all(type(x) is FakeTensor for x in row):
            return None
        nodes = [self._node_of(x) for x in row]
        if None in nodes or len(set(nodes)) < len(nodes) or not first.ndim:
            return None
        layout = (first.shape, first.stride())
        if not (type(first.numel()) is int and first.numel() > 1 and is_dense(first)) or any(
            x.requires_grad or x.is_complex() or (x.ndim and (x.shape, x.stride()) != layout)
            for x in row
        ):
            return None
        return tuple((x.dtype, x.device, x.ndim == 0) for x in row)

    def _node_of(self, tensor: Tensor) -> fx.Node | None:
        slot = proxy_tensor.get_proxy_slot(tensor, self._tracer, None)
        return None if slot is None else slot.proxy.node

    def _repeat(self, first: Row, nodes: Sequence[fx.Node], result: Any, row: Row) -> Any:
        copies = {self._node_of(a): self._node_of(b) for a, b in zip(first, row, strict=True)}
        values = {self._node_of(old): new for old, new in zip(first, row, strict=True)}
        for node in nodes:
            if any(source in copies for source in node.all_input_nodes):
                args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: copies.get(n, n))
                copy = copies[node] = self._graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
                copy.meta["val"] = values[node] = _fake_like(node.meta["val"], row[0])

        def counterpart(tensor: Tensor) -> Tensor:
            node = self._node_of(tensor)
            if node not in values:
                return tensor
            value = values[node]
            if self._node_of(value) is None:
                proxy = fx.Proxy(copies[node], self._tracer)  # type: ignore[arg-type]
                proxy_tensor.track_tensor(value, proxy, constant=None, tracer=self._tracer)
            return value

        return counterpart(result) if isinstance(result, Tensor) else (*map(counterpart, result),)


def ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes, and all that they are computed from."""
    found = set(nodes)
    waiting = list(found)
    while waiting:
        sources = set(waiting.pop().all_input_nodes) - found
        found |= sources
        waiting += sources
    return found


def _suits_any_shape(node: fx.Node) -> bool:
    op: Any = node.target
    is_pointwise = torch.Tag.pointwise in getattr(op, "tags", ()) and not op._schema.is_mutable
    is_norm = op is torch.ops.aten.linalg_vector_norm.default and len(node.args) <= 2
    return is_pointwise or is_norm or op is torch.ops.aten._to_copy.default


def _fake_like(value: FakeTensor, leaf: Tensor) -> FakeTensor:
    """`value` as it would be for another leaf."""
    shape, strides = (leaf.shape, leaf.stride()) if value.ndim else ((), ())
    outline = torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
    return FakeTensor(value.fake_mode, outline, value.device)
