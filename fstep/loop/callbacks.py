"""The user's own functions in a run."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from fstep.core import TrainState, describe
from fstep.core.members import by_member, count_members
from fstep.core.metrics import Scalar
from fstep.distributed.world import world
from fstep.loop.data.generators import seeded_generators
from fstep.loop.data.prefetch import is_stateful
from fstep.loop.loggers.values import flattened
from fstep.loop.members import seed_of
from fstep.loop.vote import Vote

Callback = Callable[[TrainState, Mapping[str, Any]], Any]
Evaluator = Callable[[TrainState], Mapping[str, Any]]


class Callbacks:
    """Functions of `(state, values)`. Each may return the next state, or `True` to stop the run.

    Attributes:
        members_to_stop: Those of a sweep for which one has returned `True`, in a tensor.
    """

    def __init__(self, functions: Callback | Iterable[Callback]) -> None:
        self._functions: dict[str, Any] = {}
        for function in functions if isinstance(functions, Iterable) else [functions]:
            if not callable(function):
                raise TypeError(f"A callback is a function of (state, values), not {function!r}.")
            # By name, not by position: adding a callback must not orphan another's saved state.
            name = type(function).__name__
            while name in self._functions:
                name += "+"
            self._functions[name] = function
        self.want_to_stop = False
        self.members_to_stop: set[int] = set()
        self._vote = Vote() if any(world().exchange(bool(self._functions), "`fit`")) else None

    def __len__(self) -> int:
        return len(self._functions)

    def all_stop(self, *, wait: bool = False) -> bool:
        """The same answer on every rank. Without `wait`, one rank's wish takes a call to spread."""
        if self._vote is None:
            return self.want_to_stop
        is_agreed = bool(self._vote(self.want_to_stop, wait=wait))
        self.want_to_stop |= is_agreed
        return is_agreed

    def __call__(self, state: TrainState, values: Mapping[str, Any]) -> TrainState:
        for function in self._functions.values():
            answer = function(state, values)
            if isinstance(answer, TrainState):
                state = answer
            elif state.step.ndim and (wishes := _wishes(answer, count_members(state))):
                self.members_to_stop |= {index for index, wish in enumerate(wishes) if wish}
            elif says_stop(answer):
                self.want_to_stop = True
        return state

    def close(self) -> None:
        if self._vote is not None:
            self._vote.close()

    def state_dict(self) -> dict[str, Any]:
        states = {name: f.state_dict() for name, f in self._functions.items() if is_stateful(f)}
        return {"want_to_stop": self.want_to_stop, "functions": states}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.want_to_stop = saved["want_to_stop"]
        for name, function_state in saved["functions"].items():
            if is_stateful(self._functions.get(name)):
                self._functions[name].load_state_dict(function_state)


def scores_of(evaluate: Evaluator, state: TrainState) -> dict[str, Any]:
    """What `evaluate` returns, named "eval/...". Its loader draws the same numbers every time."""
    with seeded_generators("evaluation", seed_of(state)):
        scores = evaluate(state)
    if not isinstance(scores, Mapping):
        raise TypeError(
            f'evaluate must return a dict, such as {{"loss": 0.5}}, not {describe(scores)}.'
        )
    return dict(flattened(scores, "eval/"))


def numbers_in(scores: Mapping[str, Any], members: int | None = None) -> dict[str, Any]:
    """Without the pictures, text and predictions, which a checkpoint is not ranked by."""
    kinds = float | int | Scalar | np.number | np.ndarray | torch.Tensor
    numbers = {k: v for k, v in scores.items() if isinstance(v, kinds)}
    rows = {k: v for k, v in scores.items() if members and by_member(v, members)}
    return {k: v for k, v in numbers.items() if np.prod(getattr(v, "shape", ())) == 1} | rows


def _wishes(answer: Any, members: int | None) -> list[bool]:
    row = by_member(answer, members) or []
    return row if all(isinstance(wish, bool) for wish in row) else []


def says_stop(answer: Any) -> bool:
    """Only a boolean does. A lambda returns whatever it last called, such as a batch's score."""
    if isinstance(answer, torch.Tensor):
        return answer.dtype == torch.bool and answer.numel() == 1 and bool(answer)
    return isinstance(answer, bool | np.bool_) and bool(answer)
