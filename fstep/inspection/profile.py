"""The time and memory of each part of a step."""

import bisect
import functools
import gzip
import itertools
import json
import os
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.profiler import record_function

from fstep.core import Flow, TrainState, evolve, tree
from fstep.core.checks import whole_number
from fstep.inspection.hooks import Updated, around_transforms
from fstep.step.grad.result import GradResult
from fstep.step.model.checks import require_one_run
from fstep.step.stages import TrainStages
from fstep.step.train import require_step

_PREFIX, _TOTAL = "fstep: ", "fstep total"


class Cost(NamedTuple):
    """The time and the memory of one part. `peak_bytes` is the most that was allocated above what
    was in use when the part began.
    """

    seconds: float
    peak_bytes: int


@dataclass(frozen=True, repr=False)
class Profile:
    """The result of `profile`. It prints as a table.

    Attributes:
        parts: "forward", "backward", each transform by its path, "commit", and "other" for copies
            and sums of microbatches. They are measured apart, and so run eagerly.
        total: The step as it was given, in one call: fused, if it is compiled.
    """

    parts: Mapping[str, Cost]
    total: Cost

    def __repr__(self) -> str:
        rows = [*self.parts.items(), ("the step, in one call", self.total)]
        width = max(len(name) for name, _ in rows)
        lines = [
            f"{k:<{width}} {c.seconds * 1e3:10.3f} {c.peak_bytes / 1e6:10.3f}" for k, c in rows
        ]
        return "\n".join([f"{'':<{width}} {'ms':>10} {'peak MB':>10}", *lines])


def profile(
    step: Any,
    state: TrainState,
    batch: Any,
    *,
    repeats: int = 5,
    trace: str | os.PathLike[str] | None = None,
) -> Profile:
    """Measure forward, backward and each transform apart, and the step as a whole.

    Times are medians, after a call to warm up. Memory comes from one more call under
    `torch.profiler`. The state is neither changed nor donated. Under a mesh every rank calls it,
    and the reduction counts as "commit".

    Args:
        step: The step from `make_step`, compiled or not.
        state: The state of the run.
        batch: A batch to run it on.
        repeats: The number of timed calls.
        trace: A file for that call's trace, which Perfetto and chrome://tracing open.

    Returns:
        A `Profile`, which prints as a table.

    Raises:
        TypeError: `step` is not a single training step.
        ValueError: The state is stacked, or `repeats` is below 1.

    >>> import fstep
    >>> transform = fstep.chain(fstep.clip_by_global_norm(1.0), fstep.adamw(1e-3))
    >>> step = fstep.make_step(torch.nn.Linear(4, 1), lambda m, x: m(x).mean(), transform)
    >>> list(profile(step, step.init(), torch.ones(2, 4)).parts)
    ['forward', 'backward', 'clip_by_global_norm', 'adamw', 'commit', 'other']
    """
    eager = require_step(step, "profile")
    require_one_run(state)
    whole_number("repeats", repeats, 1, plain=True)
    if trace is not None:
        Path(trace).parent.mkdir(parents=True, exist_ok=True)
    device = state.applied.device
    apart = _Sections(eager.stages, device)
    # A donating step uses up its state. Frozen weights are never donated.
    scratch = evolve(tree.map(torch.clone, evolve(state, frozen={})), frozen=state.frozen)

    def whole() -> float:
        nonlocal scratch
        began = _now(device)
        scratch, _ = step(scratch, batch)
        return _now(device) - began

    totals = [whole() for _ in range(repeats + 1)][1:]
    rounds = [apart.run(state, batch) for _ in range(repeats + 1)][1:]

    def both() -> None:
        apart.run(state, batch, annotate=True)
        with record_function(_TOTAL):
            whole()

    peaks = _peaks(_traced(both, trace), device)
    names = sorted(rounds[0], key=lambda name: {"commit": 1, "other": 2}.get(name, 0))
    parts = {k: Cost(statistics.median(r[k] for r in rounds), peaks[_PREFIX + k]) for k in names}
    return Profile(parts, Cost(statistics.median(totals), peaks[_TOTAL]))


class _Sections:
    """An eager run of a step's stages, in which each moment is charged to exactly one part."""

    def __init__(self, stages: TrainStages, device: torch.device) -> None:
        self._stages, self._device = stages, device

    def run(self, state: TrainState, batch: Any, *, annotate: bool = False) -> dict[str, float]:
        self._seconds: dict[str, float] = defaultdict(float)
        self._part, self._annotate = "other", annotate
        timed = replace(self._stages, loss=self._loss, grad=self._grad, update=self._update)
        with ExitStack() as self._range:
            self._since = _now(self._device)
            self._switch("other")
            timed.run(state, batch)
            self._switch("commit")
        return self._seconds

    def _loss(self, *args: Any, **keywords: Any) -> Any:
        self._switch("forward")
        result = self._stages.loss(*args, **keywords)
        self._switch("backward")
        return result

    def _grad(self, *args: Any, **options: Any) -> GradResult:
        result = self._stages.grad(*args, **options)
        self._switch("other")
        return result

    def _update(self, state: TrainState, result: GradResult) -> Any:
        self._switch("commit")
        with around_transforms(self._transform):
            return self._stages.update(state, result)

    def _transform(self, path: str, flow: Flow, run: Callable[[], Updated]) -> Updated:
        outer = self._part
        self._switch(path or outer)
        result = run()
        self._switch(outer)
        return result

    def _switch(self, part: str) -> None:
        self._seconds[self._part] += _now(self._device) - self._since
        self._range.close()
        if self._annotate:
            self._range.enter_context(record_function(_PREFIX + part))
        self._part, self._since = part, time.perf_counter()


def _now(device: torch.device) -> float:
    if device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _traced(function: Callable[[], None], path: str | os.PathLike[str] | None) -> list[Any]:
    """The events of a call, from the trace's file, which is the profiler's one stable format."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with torch.profiler.profile(profile_memory=True) as profiler:
            function()
        file = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(file))
        text = file.read_bytes()
    if path is not None:
        Path(path).write_bytes(gzip.compress(text) if Path(path).suffix == ".gz" else text)
    return json.loads(text)["traceEvents"]


def _peaks(events: list[Any], device: torch.device) -> dict[str, int]:
    """For each annotation, the most that memory on the device rose inside one of its ranges."""
    changes = sorted(
        (event["ts"], event["args"]["Bytes"])
        for event in events
        if event.get("name") == "[memory]"
        and (event["args"]["Device Type"] == 0) == (device.type == "cpu")
    )
    find = functools.partial(bisect.bisect_left, changes, key=lambda change: change[0])
    peaks: dict[str, int] = defaultdict(int)
    for event in events:
        if event.get("cat") == "user_annotation":
            inside = changes[find(event["ts"]) : find(event["ts"] + event["dur"])]
            levels = itertools.accumulate((size for _, size in inside), initial=0)
            peaks[event["name"]] = max(peaks[event["name"]], *levels)
    return peaks
