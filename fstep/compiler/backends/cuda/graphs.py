"""Running the device's part of a graph as the replay of a CUDA graph."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fstep.compiler import barrier
from fstep.compiler.rng.opaque import seeds_in
from fstep.distributed.collectives import has_collectives, replaying_collectives

from .graph_pool import GraphPool, ReplayFunction
from .outputs import Outputs
from .parts import Parts
from .split import HostDeviceSplit
from .transfers import pinned

MOST_CAPTURES = 8


class Uncapturable(Exception):
    """There will be no CUDA graph, for the reason given. Nothing has been run."""


class Graphed:
    """A device's graph that is captured as a CUDA graph, and replayed.

    A capture is tied to addresses. The state's leaves stay where donation keeps them, and all else
    is staged: copied into a buffer of the graph's own, and back if the graph writes it.

    If a leaf moves, as all do on a restore, the graph is captured again. If it keeps moving, as
    a hyper does that the loop sets, it is staged from then on.
    """

    def __init__(
        self, split: HostDeviceSplit, parts: Parts, static_inputs: frozenset[int], pool: GraphPool
    ) -> None:
        self._split, self._parts, self._pool = split, parts, pool
        self._has_collectives = has_collectives(split.remote.graph)
        inputs = split.remote.graph.find_nodes(op="placeholder")
        self._on_device = [i for i, node in enumerate(inputs) if not node.meta["val"].is_cpu]
        self._static_inputs = [
            place
            for place in self._on_device
            if split.feeds[place] in static_inputs and place not in split.uploads
        ]
        self._staged: dict[int, Tensor] = {}
        self._moves: Counter[int] = Counter()
        self._addresses: list[int] = []
        self._equal_seeds: list[int] = []
        self._replay: ReplayFunction | None = None
        outputs: Any = split.remote.graph.output_node().args[0]
        self._outputs = Outputs(outputs[: len(outputs) - split.gradients])
        self._results: Sequence[Tensor] = ()
        self._is_warm = False
        self._captures = 0

    def __call__(self, feeds: list[Tensor]) -> Sequence[Tensor]:
        seeds = [seed for place in self._split.generators for seed in seeds_in(feeds[place])]
        self._note_changes(feeds, seeds)
        inputs = list(feeds)
        for place, buffer in self._staged.items():
            value = feeds[place]
            value = pinned(value, buffer.device) if place in self._split.uploads else value
            inputs[place] = buffer.copy_(value, non_blocking=True)
        if not self._is_warm:
            results = self._pool.warm_up(self._run, inputs, self._split.device)
            self._is_warm = True
        else:
            replay = self._replay or self._capture(inputs, seeds)
            with self._collectives():
                barrier.progress.has_passed = True  # A replay cannot say how far it came.
                replay(seeds)
            results = [x.clone() for x in self._results]  # The next replay overwrites them.
        for place in self._split.written.intersection(self._staged):
            feeds[place].copy_(self._staged[place])
        return self._outputs.unpack(results)

    def _run(self, inputs: list[Tensor]) -> list[Tensor]:
        return self._outputs.pack(self._parts(inputs))

    def _collectives(self) -> AbstractContextManager[None]:
        return replaying_collectives(self._split.device) if self._has_collectives else nullcontext()

    def _note_changes(self, feeds: Sequence[Tensor], seeds: list[int]) -> None:
        """Drop a capture that does not fit this call, and make the buffers for the next."""
        addresses = [feeds[place].data_ptr() for place in self._static_inputs]
        equal_seeds = list(map(seeds.index, seeds))  # Equal ones share a generator.
        if self._replay and (addresses, equal_seeds) == (self._addresses, self._equal_seeds):
            return
        if self._replay:
            pairs = zip(self._static_inputs, addresses, self._addresses, strict=True)
            self._moves.update(place for place, now, before in pairs if now != before)
        self._static_inputs = [place for place in self._static_inputs if self._moves[place] < 2]
        self._addresses = [feeds[place].data_ptr() for place in self._static_inputs]
        self._equal_seeds, self._replay = equal_seeds, None
        with torch.inference_mode(False):
            for place in sorted({*self._on_device} - {*self._static_inputs, *self._staged}):
                self._staged[place] = torch.empty_like(feeds[place], device=self._split.device)

    def _capture(self, inputs: list[Tensor], seeds: list[int]) -> ReplayFunction:
        if self._captures == MOST_CAPTURES:
            raise Uncapturable(f"the state has moved in memory {MOST_CAPTURES} times")
        self._captures += 1
        try:
            with self._parts.capturing():
                self._replay, self._results = self._pool.capture(
                    self._run, inputs, seeds, self._split.device
                )
        except RuntimeError as error:
            raise Uncapturable(str(error).strip().partition("\n")[0]) from None
        finally:
            barrier.progress.has_passed = False  # Capturing has written nothing.
        return self._replay
