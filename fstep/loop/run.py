"""What a loop must remember across a restart, apart from the state."""

import functools
import inspect
import math
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from fstep.checkpoint import extras
from fstep.checkpoint.checkpointer import Checkpointer
from fstep.checkpoint.leaf_names import named_tensors
from fstep.core import TrainState
from fstep.core.checks import optional_number, whole_number
from fstep.core.members import by_member, count_members
from fstep.core.state import require_state
from fstep.distributed.world import alone, world
from fstep.loop.data.one_pass import refuse_share
from fstep.loop.members import step_of
from fstep.loop.ranking import rank_members
from fstep.step.sweep import member
from fstep.transforms.accumulation import unfinished_windows

Loop = TypeVar("Loop", bound=Callable[..., Any])


class Intervals:
    """The record of when each periodic task is due: `Intervals(state, log=50, save=None)`.

    A chore stays due until it is marked as done, so one that a signal cut short is made up for
    after the restart, and a run that is over has none left.
    """

    def __init__(self, state: TrainState, **every: int | None) -> None:
        self._every = {name: optional_number(f"{name}_every", n, 1) for name, n in every.items()}
        self._done = dict.fromkeys(every, step_of(state))

    def is_due(self, task: str, step: int, *, now: bool = False) -> bool:
        """With `now`, it is due unless it was done at this very step."""
        every, done = self._every[task], self._done[task]
        return step != done and (now or (every is not None and step // every != done // every))

    def next_due(self, step: int) -> float:
        """The first later step at which a task falls due."""
        return min(((step // n + 1) * n for n in self._every.values() if n), default=math.inf)

    def mark_done(self, task: str, step: int) -> None:
        self._done[task] = step

    def make_due(self, task: str) -> None:
        self._done[task] = -1

    def state_dict(self) -> dict[str, Any]:
        return dict(self._done)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._done |= saved


def alone_without_a_mesh(loop: Loop) -> Loop:
    """A decorator that runs a loop within `alone()` if its step has no mesh."""

    @functools.wraps(loop)
    def wrapped(train_step: Any, state: TrainState, loader: Any, **options: Any) -> Any:
        # A function of the user's has no such attribute, and may call steps that have a mesh.
        if getattr(train_step, "mesh", True) is not None or world().size == 1:
            return loop(train_step, state, loader, **options)
        refuse_share(loader, "make_step")
        with alone():
            return loop(train_step, state, loader, **options)

    return cast(Loop, wrapped)


def resume(
    checkpoints: Checkpointer | None, state: TrainState
) -> tuple[TrainState, Mapping[str, Any]]:
    """The state to go on with, and what `fit` saved beside it."""
    if checkpoints is None:
        return state, {}
    checkpoints.lock()
    state, extra = checkpoints.resume(state), checkpoints.extra()
    return state, extra.get("fit", {}) if isinstance(extra, Mapping) else {}


def extra_of(parts: Mapping[str, Any]) -> dict[str, Any]:
    return {"fit": {name: part.state_dict() for name, part in parts.items()}}


def rehearse_save(checkpoints: Checkpointer, state: TrainState, parts: Mapping[str, Any]) -> None:
    """Raise now what the first save would raise, which may be at the end of the run."""
    named_tensors(state)
    extras.encode(extra_of(parts), "extra")
    directory = checkpoints.directory
    nearest = next(place for place in (directory, *directory.parents) if place.exists())
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError(f"Checkpoints cannot go in {directory}: {nearest} is not writable.")


def warn_if_over(state: TrainState, total: int | None) -> None:
    if total is not None and 0 < total <= step_of(state):
        warnings.warn(
            f"There is nothing to train: the state is at step {step_of(state)}, and the run ends "
            f"at step {total}. `steps` and `epochs` count from the start of the run, not of this "
            "call. Raise them to go on.",
            stacklevel=4,
        )


def warn_of_unfinished_windows(state: TrainState) -> None:
    """Applying them would make a run that is extended differ from one that was never stopped."""
    state = member(state, state.step.argmax()) if state.step.ndim else state
    for name, calls in unfinished_windows(state.opt_state).items():
        warnings.warn(
            f"The run ends at step {step_of(state)} inside a window of `accumulate`: the "
            f"gradients of the last {calls} accepted call(s) are in state.{name}, and have not "
            "changed the weights. They count if the run goes on. To end on an update, make the "
            "number of steps that are not skipped a multiple of the window's length.",
            stacklevel=4,
        )


def ranking_of(
    state: TrainState, scores: Mapping[str, Any], checkpoints: Checkpointer | None
) -> str | None:
    """The table of a sweep's members, by the score that picks checkpoints or else by the loss."""
    by, mode = "eval/loss", "min"
    if checkpoints is not None and checkpoints.best is not None:
        by, mode = checkpoints.best, checkpoints.mode
    if not (state.step.ndim and by_member(scores.get(by), count_members(state))):
        return None
    return rank_members(state, scores, by=by, mode=mode)  # type: ignore[arg-type]


def check_calls(state: TrainState, steps_per_call: int, on_step: Any, bad_steps: Any) -> None:
    if whole_number("steps_per_call", steps_per_call, 1) > 1 and (on_step or bad_steps):
        raise ValueError(
            "on_step and bad_steps need the state after each step, which steps_per_call does not "
            "give. Leave them out, or use on_evaluation."
        )
    if bad_steps is not None and state.step.ndim:
        raise ValueError(
            "bad_steps keeps the steps of one run. A member that a sweep gives up stays as it was "
            "then: take it out with fstep.member(state, index), for fstep.explain."
        )


def check_arguments(
    state: TrainState,
    steps: int | None,
    epochs: int | None,
    checkpoints: Any,
    evaluate: Any,
    evaluate_every: int | None,
    on_evaluation: Any,
) -> None:
    """Refuse now what would otherwise fail, or do nothing, hours into the run."""
    require_state(state)
    if optional_number("steps", steps) is None and epochs is None:
        raise ValueError("Say how long to train, with steps=... or epochs=...")
    if not (checkpoints is None or isinstance(checkpoints, Checkpointer)):
        raise TypeError(f"checkpoints must be a fstep.Checkpointer(directory): {checkpoints!r}.")
    if evaluate is None and (evaluate_every is not None or on_evaluation):
        raise ValueError(f"evaluate_every and on_evaluation need {_EVALUATOR}")
    if evaluate is not None and not _takes_one_argument(evaluate):
        raise TypeError(f"evaluate must be a function of the state alone, as in {_EVALUATOR}")


_EVALUATOR = "evaluate=lambda state: fstep.evaluate(eval_step, state, validation_loader)."


def _takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # It has no signature to check.
    return True
