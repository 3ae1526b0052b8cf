"""Running a graph as launches of multi-tensor kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch._inductor.codecache import PyCodeCache

from fstep.compiler import barrier
from fstep.compiler.backends.cuda.transfers import stream_of, upload
from fstep.compiler.passes.alias_analysis import AliasAnalysis
from fstep.compiler.passes.nodes import layout_of

from .kernels import launch_for, programs_for
from .schedule import Address, LaunchPlan

_ALIGNMENT = 128  # Bytes.


class MultiTensor:
    """A graph that is compiled to multi-tensor kernels. It takes a list of inputs, and gives the
    outputs.

    A word of the table is the address of one of the call's tensors plus an offset. Those tensors
    are the inputs, the results, and one buffer for all that passes from one launch to a later one.
    """

    def __init__(self, graph: fx.Graph, aliases: AliasAnalysis, device: torch.device) -> None:
        self._device = device
        self._schedule = schedule = LaunchPlan(graph, aliases, device)
        inputs = graph.find_nodes(op="placeholder")
        outputs: Any = graph.output_node().args[0]
        places = list(map(schedule.place, outputs))
        results = list(dict.fromkeys(p.node for p in places if p.node.op != "placeholder"))
        self._positions = {node: i for i, node in enumerate([*inputs, *results])}
        self._results = [_form(node) for node in results]
        self._unchecked = [layout_of(node.meta["val"]) for node in inputs]
        self._outputs = [
            (self._positions[place.node], None if place.node is node else _form(node), place.offset)
            for node, place in zip(outputs, places, strict=True)
        ]
        self._scratch: dict[Address, int] = {}
        self._scratch_bytes = 0

        words: list[tuple[int, int]] = []
        self._launches = []
        for tasks in schedule.launches:
            launch = launch_for(tasks, schedule)
            records = upload(torch.tensor(launch.records, device="cpu") + len(words), device)
            self._launches.append((_compiled(launch.source, records), records))
            words += map(self._word, launch.words)
        self._tensors, self._offsets = np.array(words, dtype=np.int64).reshape(-1, 2).T
        self._has_writes = schedule.has_writes
        self._latest: tuple[Any, Any] = (None, None)
        self._captured: Tensor | None = None
        self._postponed: list[Tensor] | None = None
        del self._schedule, self._positions, self._scratch  # They hold the whole graph.

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        if self._unchecked:
            self._check(inputs)
        device = self._device
        results = [torch.empty_strided(s, t, dtype=d, device=device) for s, t, d in self._results]
        scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=device)
        tensors = [*inputs, *results, scratch]
        table = self._table(list(map(Tensor.data_ptr, tensors)))
        barrier.progress.has_passed |= self._has_writes
        for run, records in self._launches:
            run(table, records)
        return [
            tensors[position] if form is None else _view(tensors[position], form, offset)
            for position, form, offset in self._outputs
        ]

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Around the capture of a call. Its table is uploaded once, and not at every replay."""
        # Memory from inside the capture would also serve its earlier temporaries.
        self._captured = torch.empty(len(self._offsets), dtype=torch.int64, device=self._device)
        self._postponed = []
        try:
            yield
            for table in self._postponed:
                self._captured.copy_(upload(table, self._device))
        finally:
            self._postponed = None

    def _table(self, addresses: list[int]) -> Tensor:
        key = (addresses, stream_of(self._device))
        latest_key, table = self._latest
        if key == latest_key and self._postponed is None:
            return table
        words = torch.from_numpy(np.array([*addresses, 0])[self._tensors] + self._offsets)
        if self._postponed is not None and self._captured is not None:
            self._postponed.append(words)
            return self._captured
        self._latest = key, (table := upload(words, self._device))
        return table

    def _word(self, word: Address | int) -> tuple[int, int]:
        """The position of a tensor in a call, and what is added to its address."""
        if not isinstance(word, Address):
            return -1, word
        value = word.node.meta["val"]
        offset = word.offset * value.dtype.itemsize
        if word.role == "value" and word.node in self._positions:
            return self._positions[word.node], offset
        whole = word._replace(offset=0)
        if whole not in self._scratch:
            size = value.numel() * value.dtype.itemsize
            if word.role == "partials":
                operation: Any = self._schedule.operations[word.node]
                size = (
                    programs_for(operation.operand.meta["val"].numel()) * operation.dtype.itemsize
                )
            self._scratch[whole] = self._scratch_bytes
            self._scratch_bytes += size + -size % _ALIGNMENT
        return len(self._positions), self._scratch[whole] + offset

    def _check(self, inputs: Sequence[Tensor]) -> None:
        """The kernels go by addresses alone. Strides are the same at every call."""
        for tensor, layout in zip(inputs, self._unchecked, strict=False):
            if layout_of(tensor) != layout:
                raise RuntimeError(
                    f"A tensor was traced with the sizes and strides {layout}, but has "
                    f'{layout_of(tensor)}. Compile with without="multi_tensor".'
                )
        self._unchecked = []


def _compiled(source: str, records: Tensor) -> Any:
    """A function of the table and `records`. It is compiled now, while a failure costs nothing."""
    kernel, grid = PyCodeCache.load(source).multi_tensor, (len(records), 1, 1)
    if records.is_cpu:
        return kernel[grid]  # Triton's interpreter.
    return kernel.warmup(records, records, grid=grid)[grid]


def _form(node: fx.Node) -> tuple[Any, Any, torch.dtype]:
    value = node.meta["val"]
    return tuple(value.shape), value.stride(), value.dtype


def _view(tensor: Tensor, form: Any, offset: int) -> Tensor:
    return tensor.as_strided(form[0], form[1], tensor.storage_offset() + offset)
