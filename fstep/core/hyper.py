"""Numbers that may change during a run: hyperparameters in the state, and schedules."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fstep.core.frozen import FrozenDict


@dataclass(frozen=True)
class Hyper:
    """A number or a dict of rates in `state.hypers[name]`, where it starts as `value`."""

    name: str
    value: Any


def hyper(name: str, value: float | Mapping[str, Tensor | float]) -> Hyper:
    """Keep a transform's number in `state.hypers`, for a loop, a sweep or a gradient to reach.

    Changing it there compiles nothing again.

    Args:
        name: Its key in `state.hypers`.
        value: Its value in the first state. An optimizer's `lr` may be a dict, with a number or a
            tensor for each parameter's name.

    Returns:
        What any transform takes in place of a number.

    Raises:
        TypeError: The arguments are not a name and a number.

    >>> import fstep, torch
    >>> step = fstep.make_step(
    ...     {"w": torch.ones(())}, lambda model, batch: model["w"], fstep.sgd(hyper("lr", 0.5))
    ... )
    >>> state, _ = step(step.init().replace(hypers={"lr": 0.25}), None)
    >>> state.params["w"]
    tensor(0.7500)
    """
    if isinstance(name, str) and isinstance(value, Mapping):
        leaves = {
            key: x.detach().clone() if isinstance(x, Tensor) else hyper(name, x).value
            for key, x in value.items()
        }
        return Hyper(name, FrozenDict(leaves))
    if not isinstance(name, str) or not isinstance(value, numbers.Real) or math.isnan(value):
        raise TypeError(
            f'hyper takes a name and a number, as in hyper("lr", 3e-4); got {name!r}, {value!r}.'
        )
    return Hyper(name, float(value))


@dataclass(frozen=True)
class Schedule:
    """A function `count -> tensor` whose own arguments may be hypers."""

    formula: Callable[..., Tensor]
    arguments: tuple[float | Hyper, ...]

    def __call__(self, count: Tensor | int, hypers: Mapping[str, Tensor] | None = None) -> Tensor:
        """The value after `count` updates. Without `hypers`, each has its starting value."""
        return self.formula(count, *(_lookup(argument, hypers) for argument in self.arguments))


Number = float | Hyper | Callable[[Tensor], Tensor | float]


def resolve(number: Number, count: Tensor | None, hypers: Mapping[str, Tensor]) -> Any:
    """What a constant, a hyper or a schedule is worth after `count` updates."""
    if not callable(number):
        return _lookup(number, hypers)
    if count is None:
        raise TypeError("A schedule needs a count: call flow.resolve(schedule, count).")
    return number(count, hypers) if isinstance(number, Schedule) else number(count)


def hypers_in(values: Iterable[Any]) -> tuple[Hyper, ...]:
    """The hypers among some arguments, and those inside their schedules."""
    found: list[Hyper] = []
    for value in values:
        if isinstance(value, Hyper):
            found.append(value)
        elif isinstance(value, Schedule):
            found.extend(hypers_in(value.arguments))
    return tuple(found)


def _lookup(number: float | Hyper, hypers: Mapping[str, Tensor] | None) -> Tensor | float:
    if not isinstance(number, Hyper):
        return number
    if hypers is None:
        return number.value
    if number.name not in hypers:
        raise ValueError(
            f"state.hypers has no {number.name!r}. A transform of your own declares the hypers "
            "that it reads with Transform(..., hypers=[...])."
        )
    return hypers[number.name]
