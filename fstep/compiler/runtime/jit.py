"""A pure function of a state, with the graphs that have been compiled for it."""

import functools
import logging
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fstep.compiler.backends.cuda.graph_pool import GraphPool
from fstep.compiler.capture.api import capture
from fstep.compiler.capture.arguments import Kind, Plan, can_pin, is_flat_list, scan
from fstep.compiler.capture.branches import Policy
from fstep.compiler.capture.trace import Arguments, Trace
from fstep.compiler.errors import (
    OUT_OF_RANGE,
    UNCHANGED,
    CheckFailed,
    MemoryBudgetError,
    NotCompiled,
    OtherPath,
    UntraceableOnce,
    explain,
    where,
)
from fstep.compiler.garbage_collection import seldom_collecting
from fstep.compiler.memory.budget import with_largest_inputs
from fstep.compiler.notice import announced
from fstep.compiler.options import Options
from fstep.compiler.runtime.donation import DonatedTensor
from fstep.compiler.runtime.executable import Executable
from fstep.compiler.runtime.guard_cache import GuardCache, Ready
from fstep.compiler.runtime.paths import Misses, admit
from fstep.compiler.verification.causes import with_cause
from fstep.compiler.verification.graphs import GraphCheck
from fstep.core import listing
from fstep.core.contexts import exclusive
from fstep.core.state import DonatedError, TrainState, store_of
from fstep.step.loops import is_scanned

MORE_GRAPHS = 7

logger = logging.getLogger("fstep")


class Jitted:
    """A function of `(state, batch)` with a compiled graph for each kind of call, like `jax.jit`.

    A call runs through a graph, or raises `NotCompiled` having done nothing. The first
    `exact_shapes` graphs are each for one set of shapes. Later ones have symbolic sizes.

    Args:
        source: The user's function, for messages.
        name: Tells this function from the others that a run calls, also in another process.
        note: Is told of each new kind of batch, with its back end and its compile time.
        policy: For branches on a tensor. The stages of a step share one.
        lend: See `Executable`.
        fused: The function that this one is a stage of. Its graphs count against the same limit.
        beside: The bytes that a step needs for a state and a batch, outside this stage's graph.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        source: Any,
        options: Options,
        note: Callable[..., None],
        *,
        name: str,
        policy: Policy,
        lend: bool = False,
        fused: "Jitted | None" = None,
        beside: Callable[[TrainState, Any], int] = lambda state, batch: 0,
    ) -> None:
        self.compilations = 0
        self.function, self._source, self._note, self._fused = function, source, note, fused
        self._options, self._name, self._policy = options, name, policy
        self._beside = beside
        self._warned: set[str] = set()
        self._executable = functools.partial(
            Executable, options=options, lend=lend, graph_pool=GraphPool()
        )
        self._caches: dict[tuple[Any, ...], GuardCache] = {}
        self._attempts = 0
        self._reads_lists: set[tuple[Any, ...]] = set()
        self._failed: GuardCache | None = None
        self._changed: str | None = None
        self._is_ragged = False

    def __call__(self, state: TrainState, batch: Any, **options: Any) -> Any:
        store = store_of(state)
        state_leaves, layout = store.flat()
        if DonatedTensor in map(type, state_leaves):
            raise DonatedError("This state shares tensors with one that")
        autocast = torch._C._is_any_autocast_enabled() and _autocast_settings()
        structure = [layout, autocast, *_settings()]
        leaves: list[Any] = []
        scan(batch, leaves, structure, False)
        if options:
            scan(options, leaves, structure)
        if self._reads_lists and tuple(structure) in self._reads_lists:
            scan((batch, options), leaves := [], structure)

        cache = self._caches.get(key := tuple(structure))
        if cache is None:
            self._check_budget(None)
            cache = self._caches[key] = GuardCache(leaves, self._name, self._options.exact_shapes)
        if cache.rng is not state_leaves[-1]:
            cache.follow(state)
        misses: Misses = {}
        while True:
            try:
                if (ready := cache.find(leaves)) is None or (misses and ready[0].path in misses):
                    call = Arguments(state, batch, options, leaves)
                    ready = self._find_or_compile(cache, call, misses)
            except NotCompiled:
                if misses or self._failed is not cache or not any(map(is_flat_list, leaves)):
                    raise
                self.forget_failure()
                self._reads_lists.add(key)  # The function may need a list's length, or an item.
                return self(state, batch, **options)
            executable, extra = ready
            try:
                if executable.checks.is_due():
                    self._verify(cache, executable, Arguments(state, batch, options, leaves), extra)
                if autocast:
                    with torch._C._DisableAutocast():
                        return executable(store, leaves, extra)
                return executable(store, leaves, extra)
            except OtherPath as miss:
                misses[executable.path] = miss.position
                cache.put_last(leaves, executable)
            except CheckFailed:
                raise _failed_check(executable) from None

    def repeat(
        self, state: TrainState, batch: Any, scanned: Any, length: int
    ) -> tuple[TrainState, Any, int] | None:
        """`Executable.repeat`, if this call has a graph that needs no check.

        Args:
            scanned: The batches, of which `batch` is the first, or `None` if all calls get that.
        """
        store, leaves, wholes = store_of(state), list[Any](), list[Any]()
        structure = [store.flat()[1], torch._C._is_any_autocast_enabled(), *_settings()]
        scan(batch, leaves, structure, False)
        cache = self._caches.get(tuple(structure))
        if cache is None or DonatedTensor in map(type, store.flat()[0]):
            return None
        if (ready := cache.find(leaves)) is None or ready[0].checks.is_due():
            return None
        scan(scanned, wholes, [], False)
        by_position = {position: x for position, x in enumerate(wholes) if is_scanned(x)}
        if any(cache.plan.kinds[position] is not Kind.TENSOR for position in by_position):
            return None
        return ready[0].repeat(store, leaves, ready[1], by_position, length)

    def forget_failure(self) -> None:
        """The last failure was the caller's mistake, and says nothing about later calls."""
        if self._failed is not None:
            self._failed.failure, self._failed = None, None
            self._attempts -= 1

    def _check_budget(self, changed: str | None) -> None:
        self._failed = None
        kinds = self._attempts + (self._fused.compilations if self._fused else 0)
        if kinds < max(self._options.exact_shapes, 1) + MORE_GRAPHS:
            return
        if changed := changed or self._changed or (self._fused._changed if self._fused else None):
            raise NotCompiled(
                f"{changed} keeps changing, and {where(self._source)} has been compiled "
                f"{kinds} times",
                "Keep a value that changes in the batch, a hyper or a tensor.",
            )
        raise NotCompiled(
            f"it has met {kinds} kinds of batch already, in {where(self._source)}",
            "Keep numbers in tensors and pad them to a few shapes, or raise `exact_shapes`.",
        )

    def _find_or_compile(self, cache: GuardCache, call: Arguments, misses: Misses) -> Ready:
        compile = functools.partial(self._compile, cache, call, misses)
        with exclusive():
            began, before = time.perf_counter(), self.compilations
            ready = cache.search(call.leaves, compile, misses)
        executable, extra = ready
        sizes = extra[: len(executable.memory.inputs.hints)]
        self._note(
            call.batch,
            rung="graph with symbolic sizes" if executable.plan.symbols else "graph",
            backend=executable.backend,
            peak=executable.memory.peak(sizes),
            inputs=executable.memory.inputs.bytes(sizes),
            seconds=time.perf_counter() - began if self.compilations > before else 0.0,
            assertions=[*(line for line, _ in executable.path), *executable.assertions],
        )
        return ready

    def _compile(
        self, cache: GuardCache, call: Arguments, misses: Misses, plan: Plan | None
    ) -> Executable:
        self._check_budget(cache.changed)
        if cache.failure is not None:
            raise replace(cache.failure, may_be_mistake=False, is_new=cache.meet(call.leaves))
        if cache.changed is not None:
            self._changed = cache.changed
            logger.warning("fstep.compile compiles again, since %s has changed.", cache.changed)
        self._is_ragged = cache.is_too_ragged
        if self._is_ragged or (self._fused and self._fused._is_ragged):
            failure = NotCompiled(_RAGGED.format(where(self._source)), _PAD)
            raise replace(failure, is_new=cache.meet(call.leaves))
        self._attempts += 1
        while plan is not None:
            looked_at: set[int] = set()
            reason = "for another way through its branches" if misses else self._reason(cache, plan)
            notice = _COMPILING.format(where(self._source), reason)
            try:
                with torch.inference_mode(False), seldom_collecting(), announced(notice):
                    trace = self._capture(call, plan, looked_at)
                    if misses:
                        admit(trace.path, misses, self._policy.varying)
                    executable = self._executable(trace, plan, self._beside(call.state, call.batch))
            except CheckFailed:
                self._attempts -= 1
                raise
            except MemoryBudgetError as error:
                self._attempts -= 1
                raise with_largest_inputs(error, call.state, call.batch) from None
            except Exception as error:
                cache.drop_branches_at(self._policy.varying)
                logger.debug("A trace failed.", exc_info=True)
                failure = explain(error, self._source)
                if isinstance(error, UntraceableOnce):
                    raise failure from None
                plan = _more_specific(plan, call.leaves, looked_at)
            else:
                self.compilations += 1
                self._warn_of(trace)
                return executable
        cache.failure, self._failed = replace(failure), cache  # A copy keeps no traceback.
        raise failure

    def _reason(self, cache: GuardCache, plan: Plan) -> str:
        if cache.changed is not None:
            return f"since {cache.changed} has changed"
        if plan.symbols:
            return "with symbolic sizes, to serve batches of many shapes"
        return "for a new kind of batch" if self.compilations else "for its first call"

    def _capture(self, call: Arguments, plan: Plan, looked_at: set[int]) -> Trace:
        inline_draws = "draws" not in self._options.without
        return capture(self.function, call, plan, looked_at, inline_draws, self._policy)

    def _warn_of(self, trace: Trace) -> None:
        messages = list(trace.warnings)
        if trace.repeats_draws and self._source is self.function:  # A stage returns no state.
            messages.append(_SAME_DRAWS.format(where(self._source)))
        if unwatched := set(trace.guards.unwatched) - self._warned:
            self._warned |= unwatched
            logger.warning(_UNWATCHED, listing(sorted(unwatched)))
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(message, stacklevel=1)

    def _verify(
        self, cache: GuardCache, executable: Executable, call: Arguments, extra: Any
    ) -> None:
        check = GraphCheck(self.function, executable, call, extra)
        retrace = functools.partial(self._capture, call, executable.plan, set())
        began = time.perf_counter()
        try:
            with exclusive():
                executable.checks.run(functools.partial(with_cause, check, retrace, self._options))
        except NotCompiled as failure:
            cache.give_up(replace(failure))
            self._failed = None
            raise
        finally:
            self._note(call.batch, seconds=time.perf_counter() - began)


_SAME_DRAWS = (
    "{} draws random numbers and returns no later state. A compiled function draws from its "
    "state's `rng` and `step`, so it gives the same numbers at every call. Return "
    "state.replace(step=state.step + 1) too, or pass the random numbers in with the batch."
)
_UNWATCHED = (
    "The loss reads %s. That is compiled in as it is now, and a change may go unnoticed. Keep what "
    "changes in the batch or in a tensor."
)
_RAGGED = "the items of a list vary in size, and {} keeps treating them in other ways"
_PAD = "Pad the items of a list, and stack them."
_COMPILING = "fstep.compile is compiling {}, {}."


def _failed_check(executable: Executable) -> Exception:
    note = UNCHANGED if executable.assertions else f"{OUT_OF_RANGE} {UNCHANGED}"
    if executable.has_collectives and executable.assertions:
        note = f"A distribution has an invalid argument, or an index is too large. {note}"
    # An eager run would repeat the collectives, on this rank alone.
    return (IndexError if executable.has_collectives else CheckFailed)(note)


def _more_specific(plan: Plan, leaves: list[Any], looked_at: set[int]) -> Plan | None:
    """The plan to try after this one has failed: it compiles in more of the call."""
    if not all(can_pin(leaves[position]) for position in looked_at):
        return None
    if looked_at:
        return replace(plan, pinned=plan.pinned | looked_at)
    if plan.lists:  # A graph for one call's sizes would never serve another.
        return None
    if plan.symbols:
        return replace(plan, symbols=(), hints=())
    for kind in (Kind.FLOAT, Kind.OPAQUE):
        if more := {position for position in plan.positions(kind) if can_pin(leaves[position])}:
            return replace(plan, pinned=plan.pinned | more)
    return None


def _settings() -> tuple[Any, ...]:
    deterministic = torch._C._get_deterministic_algorithms()
    return torch.get_default_dtype(), torch.get_num_threads(), deterministic


def _autocast_settings() -> tuple[Any, ...]:
    accelerator = torch.accelerator.current_accelerator()
    kinds = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    return tuple(torch.is_autocast_enabled(k) and torch.get_autocast_dtype(k) for k in kinds)
