"""Capturing a function as a graph, unless it does something that a graph would not repeat."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fstep.compiler.capture.arguments import Plan
from fstep.compiler.capture.branches import Policy
from fstep.compiler.capture.global_state import GlobalState
from fstep.compiler.capture.side_effects import SideEffects
from fstep.compiler.capture.trace import Arguments, Trace, names_of, trace_once
from fstep.compiler.errors import TORCHS_GENERATOR, Untraceable, UntraceableOnce
from fstep.core import listing


def capture(
    function: Callable[..., Any],
    call: Arguments,
    plan: Plan,
    looked_at: set[int],
    inline_draws: bool,
    policy: Policy,
) -> Trace:
    """Trace `function`, or raise. Opaque leaves that it needs are added to `looked_at`."""
    process, effects = GlobalState(), list[SideEffects]()

    def attempt() -> tuple[Trace | Exception, set[int]]:
        with process.watch() as used:
            try:
                return trace_once(
                    function, call, plan, looked_at, inline_draws, policy, effects.append
                ), used
            except Exception as error:
                return error, used

    policy = replace(policy, pins_numbers=False)
    outcome, used = first = attempt()
    if policy.pins_numbers and isinstance(outcome, Exception):
        effects.pop().undo()
        outcome, used = first = attempt()
    # It may have been an import, a lazy attribute or another thread. Those do not repeat.
    if used or (isinstance(outcome, Trace) and effects[0].changes):
        outcome, again = attempt()
        process.rewind(used := used & again)
    try:
        if isinstance(outcome, Exception):
            raise outcome
        if used:
            raise Untraceable(
                "the loss draws from Python's or NumPy's random generator", TORCHS_GENERATOR
            )
        if looked_at:
            raise Untraceable(
                f"the loss reads {names_of(call)[min(looked_at)]}, which is not a tensor"
            )
        if effects[0].changes and not _are_equal(first[0], outcome):
            kind = Untraceable if effects[1].changes else UntraceableOnce
            raise kind(
                f"the loss changes {listing(effects[0].changed)}, and depends on that",
                "Compute it from `state.step`, or keep it in a buffer.",
            )
    except Exception:
        for each in reversed(effects):  # A lower rung runs the function from the start.
            each.undo()
        raise
    warnings = [_STORED.format(name) for name in effects[-1].stored]
    if effects[-1].changes:
        warnings.append(_CHANGED.format(listing(effects[-1].changed)))
    return replace(outcome, written=effects[-1].holders, warnings=warnings)


_STORED = (
    "The loss or a hook leaves a tensor in {}. A compiled call runs no Python code, so none "
    "will be there. To get one out, return it as a metric, or record it with fstep.tap."
)
_CHANGED = (
    "The loss or a hook changes {} each time it runs. A compiled call runs no Python code, so "
    "that will not happen again. Keep a value that must last in a buffer or in the carry."
)


def _are_equal(a: Trace | Exception, b: Trace) -> bool:
    if not isinstance(a, Trace) or a.module.code != b.module.code:
        return False
    literals = zip(a.module.buffers(), b.module.buffers(), strict=True)
    return all(torch.equal(*pair) for pair in literals)
