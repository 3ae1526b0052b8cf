"""Many calls of a function as one: `scan`, and the random draws of its iterations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fstep.core import describe
from fstep.core.calls import Call
from fstep.core.checks import optional_number
from fstep.core.state import TrainState, evolve, require_state
from fstep.step.loops import ScanLoop, state_and_outputs
from fstep.step.pretty import render
from fstep.step.rng import Key, seeded
from fstep.step.scan_streams import first_stream, within
from fstep.step.sweep import Sweep
from fstep.step.train import Step

Function = Callable[..., Any]

_STRIDE = 64  # From one stream to the next. It passes over those that have names.


def scan(fn: Function, *, length: int | None = None) -> Any:
    """Call `fn` many times in one call, each time with the state that the last one returned.

    Each iteration has its own random draws. Under `fstep.compile`, `fn` is compiled once for all
    lengths, also where a scan is part of a larger function or of another scan.

    Args:
        fn: A step, a sweep, or any pure function `(state, batch) -> (state, outputs)`. Values of
            your own travel in `state.carry`. If it is compiled, so is the scan.
        length: The number of calls, which then all get the same batch. By default there is one
            for each entry along dimension 0 of the batch's tensors.

    Returns:
        A function `(state, batches) -> (state, outputs)`. Each tensor and number in the outputs
        has a new dimension 0, with an entry for each call.

    Raises:
        TypeError: `fn` is a module, or cannot be called.
        ValueError: `length` is not a whole number above 0.

    >>> import fstep
    >>> step = fstep.make_step({"w": torch.tensor(0.0)}, lambda m, x: m["w"] * x, fstep.sgd(1.0))
    >>> state, metrics = scan(step)(step.init(), torch.tensor([1.0, 2.0, 3.0]))
    >>> state.params["w"], metrics["loss"]
    (tensor(-6.), tensor([ 0., -2., -9.]))
    """
    if not callable(fn) or hasattr(fn, "named_parameters"):
        raise TypeError(f"scan takes a function of (state, batch), not {describe(fn)}.")
    length = optional_number("length", length, 1)
    return fn.scanned(length) if hasattr(fn, "compilations") else Scan(fn, length)  # type: ignore[attr-defined]


class Scan:
    """A function that calls another many times. `fstep.scan` makes one.

    Attributes:
        loop: The loop, for a state that `run` has given its streams.
        is_plain: Whether it repeats a function of the user's, and not just a step.
    """

    def __init__(self, fn: Function, length: int | None) -> None:
        self.fn, self.length = fn, length
        self.loop = ScanLoop(_iterated(fn), length)
        self.is_plain = not isinstance(_innermost(fn), Step)

    def __call__(self, state: TrainState, batches: Any) -> tuple[TrainState, Any]:
        return self.run(self.loop, state, batches)

    def __repr__(self) -> str:
        return render(Call("scan", (self.fn,), {"length": self.length} if self.length else {}))

    def run(self, loop: Function, state: TrainState, batches: Any) -> tuple[TrainState, Any]:
        """Call a function that does what `self.loop` does, with the streams in the state."""
        require_state(state)
        if not self.is_plain:  # A step has its own, and moves on to the next.
            return loop(state, batches)
        waits = torch.zeros_like(state.step)
        try:
            state, outputs = loop(
                evolve(state, carry=(state.carry, waits + first_stream(), waits)), batches
            )
        except BaseException as error:
            if isinstance(last := getattr(error, "state", None), TrainState):
                error.state = evolve(last, carry=last.carry[0])  # type: ignore[attr-defined]
            raise
        return evolve(state, carry=state.carry[0]), outputs


@dataclass(frozen=True)
class Iteration:
    """A function with its draws seeded. Beside the user's carry, its state has the scan's stream,
    and the number of iterations in a row that have left the state's key as it was."""

    fn: Function

    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, Any]:
        carry, first, waits = state.carry
        # They count as steps, whose seeds never collide, in a stream that the true step chooses.
        step = state.step + waits
        stream = torch.where(waits == 0, first, first - _STRIDE * (1 + state.step % 2**24))
        with seeded(Key(state.rng, step, stream), state), within(step, stream):
            new, outputs = state_and_outputs(self.fn(evolve(state, carry=carry), batch))
        has_new_key = (new.step != state.step) | (new.rng != state.rng)
        return evolve(
            new, carry=(new.carry, first, torch.where(has_new_key, 0, waits + 1))
        ), outputs


def _iterated(fn: Function) -> Function:
    if isinstance(fn, Sweep):
        return Sweep(_iterated(fn.step), fn.shared_batch)
    if isinstance(fn, Scan):
        return fn.loop
    return fn if isinstance(fn, Step) else Iteration(fn)


def _innermost(fn: Function) -> Function:
    while isinstance(fn, Sweep | Scan):
        fn = fn.step if isinstance(fn, Sweep) else fn.fn
    return fn
