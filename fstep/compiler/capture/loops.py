"""Tracing a scan's function once, for all its iterations.

It is traced in the graph of its caller, on stand-ins for the state and one entry of the batches.
A `loop` operation follows it. The executable later moves those nodes into a graph of their own.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch._C import _functorch as functorch
from torch.fx.experimental import proxy_tensor

from fstep.compiler import loops
from fstep.compiler.barrier import LastGradients
from fstep.compiler.capture.bounds import Bounds
from fstep.compiler.capture.reachable import ReachableObjects
from fstep.compiler.errors import Untraceable
from fstep.core import describe, nest
from fstep.core.internals import is_differentiated
from fstep.core.state import Store, TrainState, fields_of, store_of
from fstep.distributed.collectives import is_collective

Body = Callable[[TrainState, Sequence[Tensor]], tuple[TrainState, Any]]

_LEAD_TO_THE_FUNCTION = ("fstep.step.loops", "fstep.step.scan", "fstep.step.sweep")

_unwrap = torch.func.debug_unwrap


@dataclass(eq=False)
class Region:
    """The nodes of one iteration. Each has the region among its `meta["loops"]`.

    Attributes:
        call: The `loop` operation.
        carried: The stand-ins for the leaves that it changes, and `results` their next values.
        entries: The stand-ins for an entry of each scanned tensor.
        outputs: What it gives to be stacked.
        in_range: Whether its indices are, if it checks any on the CPU.
        gradients: Those of the trace's last backward pass, if that is here.
    """

    call: fx.Node
    carried: list[fx.Node]
    results: list[fx.Node]
    entries: list[fx.Node]
    outputs: list[fx.Node]
    in_range: fx.Node | None
    gradients: dict[str, fx.Node] = field(default_factory=dict)


class Loops:
    """The recorder of a trace's scans.

    Attributes:
        regions: Each comes after those inside it.
    """

    def __init__(self, bounds: Bounds, gradients: LastGradients) -> None:
        self._bounds, self._gradients = bounds, gradients
        self.regions: list[Region] = []

    def record(
        self, body: Body, state: TrainState, scanned: Sequence[Tensor], length: int
    ) -> tuple[TrainState, Any]:
        """What `length` calls of `body` give, each with the next entry of the `scanned` tensors."""
        (leaves, layout), members = store_of(state).flat(), _Members(state.step)
        frozen = layout.spans["frozen"]
        before = [x if i in frozen else members.copy(x) for i, x in enumerate(leaves)]
        wholes = [members.stacked(x) for x in scanned]
        entries = [
            members.copy(x[0]) if _is_batched(x) else x[0].clone().contiguous() for x in scanned
        ]
        stand_ins = [x for i, x in enumerate(before) if i not in frozen] + entries
        for tensor in stand_ins:
            _node(tensor).meta["is_looped"] = True

        last, passes = _latest(), self._gradients.count
        objects = _UsersObjects(body)
        with self._bounds.apart() as checks:
            new, outputs = body(TrainState(Store({}, (before, layout))), entries)
            if objects.changes():
                raise Untraceable(
                    "a scan's function changes a Python variable or object from outside it",
                    "Keep what goes from one iteration to the next in `state.carry`.",
                )
            after, given = _leaves_like(new, state), nest.tensors_of(outputs)
            changed = [i for i, x in enumerate(after) if _unwrap(x) is not _unwrap(before[i])]
            _refuse_what_no_loop_does([*after, *given], [i for i in changed if i in frozen])
            results, rows = (
                [members.copy(after[i]) for i in changed],
                list(map(members.copy, given)),
            )
            sound = [check.all() for check in checks]
            in_range = functools.reduce(torch.logical_and, sound) if sound else None
        nodes = list(itertools.takewhile(lambda node: node is not last, _newest_first()))
        if any(map(is_collective, nodes)):
            raise Untraceable("a scan in a larger function has a step with a mesh")

        carried, plain_rows = [_unwrap(before[i]) for i in changed], list(map(_unwrap, rows))
        name = loops.declare(carried, plain_rows)
        is_done, *values = loops.loop(carried, wholes, [], length, name)
        call = _node(is_done).args[0]
        call.meta["is_looped"] = True
        self._bounds.check(is_done)  # Nothing is written into the caller's state before the loop.
        check = None if in_range is None else _node(in_range)
        region = Region(
            call, _nodes(carried), _nodes(results), _nodes(entries), _nodes(rows), check
        )
        if self._gradients.count != passes and not self._gradients.is_taken:
            self._forget_gradients()
            region.gradients = {k: _node(x) for k, x in self._gradients.take().items()}
        for node in nodes:
            node.meta.setdefault("loops", []).append(region)
        self.regions.append(region)

        final = dict(zip(changed, map(members.wrapped, values), strict=False))
        stacks = [members.unstacked(value) for value in values[len(changed) :]]
        leaves = [final.get(i, leaf) for i, leaf in enumerate(leaves)]
        return TrainState(Store({}, (leaves, layout))), nest.with_tensors(outputs, stacks)

    def finish(self) -> list[Region]:
        """The regions of the finished trace."""
        if not self._gradients.is_taken:
            self._forget_gradients()
        return self.regions

    def _forget_gradients(self) -> None:
        """A later backward pass has taken their place."""
        for region in self.regions:
            region.gradients = {}


class _UsersObjects(ReachableObjects):
    """What a scan's function can reach, apart from fstep's own objects, which fill caches."""

    def _visit(self, node: Any) -> Iterator[Any]:
        module = str(type(node).__module__)
        is_own = module.startswith("fstep.") and module not in _LEAD_TO_THE_FUNCTION
        return iter(()) if is_own else super()._visit(node)


class _Members:
    """The dimensions that `vmap` hides. In a loop, any value may come to vary along them, so each
    leaf gets them all, in front."""

    def __init__(self, like: Tensor) -> None:
        self._template, self._count = None, 0
        for level in functorch.get_interpreter_stack() or ():
            size = functorch.CVmapInterpreterPtr(level).batchSize()
            row = functorch._add_batch_dim(_unwrap(like).new_zeros(size), 0, level.level())
            self._template = row if self._template is None else self._template + row
            self._count += 1

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.clone() if self._template is None else self._blank(tensor).copy_(tensor)

    def wrapped(self, plain: Tensor) -> Tensor:
        if self._template is None:
            return plain
        blank = self._template.new_empty(plain.shape[self._count :], **_kind(plain))
        _unwrap(blank).copy_(plain)
        return blank

    def stacked(self, tensor: Tensor) -> Tensor:
        """A scanned tensor, with the iterations in front of the members."""
        if _is_batched(tensor):
            tensor = _unwrap(self.copy(tensor)).movedim(self._count, 0)
        return tensor.contiguous()

    def unstacked(self, plain: Tensor) -> Tensor:
        return self.wrapped(plain.movedim(0, self._count))

    def _blank(self, like: Tensor) -> Tensor:
        return self._template.new_empty(like.shape, **_kind(like))  # type: ignore[union-attr]


def _kind(tensor: Tensor) -> dict[str, Any]:
    return {"dtype": tensor.dtype, "device": tensor.device}


def _is_batched(tensor: Tensor) -> bool:
    return functorch.is_batchedtensor(tensor)


def _leaves_like(new: TrainState, old: TrainState) -> Sequence[Tensor]:
    def forms(state: TrainState) -> dict[str, str]:
        leaves = nest.leaves_by_name("state.", fields_of(state)).items()
        return {name: describe(leaf) for name, leaf in leaves}

    before, after = forms(old), forms(new)
    if list(before.items()) != list(after.items()):
        name = next((k for k in before | after if before.get(k) != after.get(k)), "the order")
        raise Untraceable(
            f"a scan's function changes {name} from {before.get(name)} to {after.get(name)}",
            "Give the state that form before the scan.",
        )
    return store_of(new).flat()[0]


def _refuse_what_no_loop_does(results: Sequence[Tensor], frozen: Sequence[int]) -> None:
    if frozen:
        raise Untraceable("a scan's function changes a frozen weight")
    if torch.is_grad_enabled() and any(map(is_differentiated, results)):
        raise Untraceable(
            "a scan's function gives a result that requires a gradient",
            "Detach it, or pass what it is differentiated by in the scan's batches.",
        )


def _tracer() -> Any:
    return proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]


def _node(tensor: Tensor) -> Any:
    return proxy_tensor.get_proxy_slot(_unwrap(tensor), _tracer()).proxy.node


def _nodes(tensors: Sequence[Tensor]) -> list[fx.Node]:
    return list(map(_node, tensors))


def _newest_first() -> Any:
    return reversed(_tracer().graph.nodes)


def _latest() -> fx.Node:
    return next(iter(_newest_first()))
