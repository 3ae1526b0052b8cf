"""Checks of the arguments that the loop's pieces share."""

import operator
from typing import Any


def whole_number(name: str, value: Any, least: int = 0) -> int:
    """`value` as an int. A 0-d integer tensor, such as `state.step`, counts as one."""
    try:
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    except TypeError:
        pass
    raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def optional_number(name: str, value: Any, least: int = 0) -> int | None:
    return None if value is None else whole_number(name, value, least)
