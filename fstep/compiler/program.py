"""A pure function of a state, with the graphs that have been compiled for it."""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fstep.compiler.arguments import Kind, Plan, can_pin, scan
from fstep.compiler.capture.trace import Call, capture
from fstep.compiler.cuda.runtime import Runtime
from fstep.compiler.donation import DonatedTensor
from fstep.compiler.errors import OUT_OF_RANGE, NotCompiled, OutOfRange, explain, where
from fstep.compiler.executable import Executable
from fstep.compiler.garbage import seldom_collecting
from fstep.compiler.options import Options
from fstep.compiler.variants import Ready, Variants
from fstep.core.state import DonatedError, TrainState, store_of

SYMBOLIC_GRAPHS = 4

logger = logging.getLogger("fstep")


class Program:
    """Runs a call through a graph, or raises `NotCompiled` having done nothing.

    The first `exact_shapes` graphs are each for one set of shapes. A few more have symbols for
    the sizes that varied. `source` is the user's function, for messages.
    """

    def __init__(
        self, function: Callable[..., Any], source: Any, options: Options, *, lend: bool = False
    ) -> None:
        self.compilations = 0
        self.function = function
        self._source = source
        self._exact_shapes = options.exact_shapes
        self._inlines_draws = "draws" not in options.without
        self._executable = functools.partial(
            Executable, options=options, lend=lend, runtime=Runtime()
        )
        self._variants: dict[tuple[Any, ...], Variants] = {}
        self._attempts = 0
        self._failed: Variants | None = None

    def __call__(self, state: TrainState, batch: Any, options: dict[str, Any]) -> Any:
        store = store_of(state)
        state_leaves, layout = store.flat()
        if DonatedTensor in map(type, state_leaves):
            raise DonatedError("This state shares tensors with one that")
        autocast = torch._C._is_any_autocast_enabled() and _autocast_settings()
        structure = [layout, autocast, *_settings()]
        leaves: list[Any] = []
        scan(batch, leaves, structure)
        if options:
            scan(options, leaves, structure)

        variants = self._variants.get(key := tuple(structure))
        if variants is None:
            self._check_budget()
            variants = self._variants[key] = Variants(leaves)
        executable, extra = variants.find(leaves) or self._compile(
            variants, Call(state, batch, options, leaves)
        )
        try:
            if autocast:
                with torch._C._DisableAutocast():
                    return executable(store, leaves, extra)
            return executable(store, leaves, extra)
        except OutOfRange:
            if executable.has_collectives:  # An eager run would repeat them, on this rank alone.
                raise IndexError(OUT_OF_RANGE) from None
            raise

    def forget_failure(self) -> None:
        """The last failure was the caller's mistake, and says nothing about later calls."""
        if self._failed is not None:
            self._failed.failure, self._failed = None, None
            self._attempts -= 1

    def _check_budget(self) -> None:
        self._failed = None
        if self._attempts >= self._exact_shapes + SYMBOLIC_GRAPHS:
            raise NotCompiled(
                f"it has met {self._attempts} kinds of batch already, in {where(self._source)}. "
                "Keep numbers in tensors and pad them to a few shapes, or raise `exact_shapes`"
            )

    def _compile(self, variants: Variants, call: Call) -> Ready:
        self._check_budget()
        if variants.failure is not None:
            raise NotCompiled(variants.failure)
        is_exact = self.compilations < self._exact_shapes
        plan: Plan | None = variants.plan if is_exact else variants.symbolic_plan(call.leaves)
        self._attempts += 1
        while plan is not None:
            looked_at: set[int] = set()
            try:
                with torch.inference_mode(False), seldom_collecting():
                    trace = capture(self.function, call, plan, looked_at, self._inlines_draws)
                    executable = self._executable(trace, plan)
            except Exception as error:
                logger.debug("A trace failed.", exc_info=True)
                failure = explain(error, self._source)
                plan = _more_specific(plan, call.leaves, looked_at)
            else:
                self.compilations += 1
                if plan.symbols:
                    logger.warning(_SYMBOLIC, self._exact_shapes)
                return variants.add(call.leaves, executable)
        variants.failure, self._failed = failure, variants
        raise NotCompiled(failure)


_SYMBOLIC = (
    "fstep.compile has met more than %d shapes of batch, and compiled a graph for many at once. "
    "Which graph serves a shape now depends on the order of the batches, so a resumed run may "
    "differ in rounding. Pad batches to a few shapes, or raise `exact_shapes`, to avoid that."
)


def _more_specific(plan: Plan, leaves: list[Any], looked_at: set[int]) -> Plan | None:
    """The plan to try after this one has failed: it compiles in more of the call."""
    if not all(can_pin(leaves[position]) for position in looked_at):
        return None
    if looked_at:
        return replace(plan, pinned=plan.pinned | looked_at)
    if plan.symbols:
        return replace(plan, symbols=())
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
