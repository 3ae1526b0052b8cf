"""The checks of numeric arguments and of choices, with their error messages."""

import contextlib
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

from fstep.core.hyper import Hyper, Number


def whole_number(name: str, value: Any, least: int = 0, *, plain: bool = False) -> int:
    """`value` as an int. Unless it must be `plain`, a 0-d tensor such as `state.step` will do."""
    with contextlib.suppress(TypeError):
        is_allowed = type(value) is not bool and (isinstance(value, numbers.Integral) or not plain)
        if is_allowed and operator.index(value) >= least:
            return operator.index(value)
    raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def optional_number(name: str, value: Any, least: int = 0) -> int | None:
    return None if value is None else whole_number(name, value, least)


def require_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        *others, last = ("None" if choice is None else f'"{choice}"' for choice in choices)
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, not {value!r}.")


def check_range(owner: str, holds: Callable[[float], bool], rule: str, **values: Number) -> None:
    """Refuse a constant or a hyper's starting value that breaks a rule."""
    for name, value in values.items():
        if isinstance(value, Hyper):
            value = value.value
        if callable(value):
            continue
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(
                f"{owner}: {name} must be a number, a fstep.hyper or a schedule, not a "
                f"{type(value).__name__}. (Parameters are not passed here: make_step finds them.)"
            )
        if not holds(float(value)):
            raise ValueError(f"{owner}: {name} must be {rule}, but is {value}.")


def check_non_negative(owner: str, **values: Number) -> None:
    rule = "finite and not negative (fstep subtracts the gradient itself)"
    check_range(owner, lambda value: 0 <= value < math.inf, rule, **values)


def check_fraction(owner: str, **values: Number) -> None:
    check_range(owner, lambda value: 0 <= value <= 1, "from 0 to 1", **values)


def check_whole(owner: str, least: int, **values: Any) -> None:
    """Refuse a count that is not a plain integer, or is too small."""
    for name, value in values.items():
        whole_number(f"{owner}: {name}", value, least, plain=True)
