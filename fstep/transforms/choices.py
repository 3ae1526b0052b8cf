"""Checks of the options that shape a transform, and so can be neither hypers nor schedules."""

import numbers
from collections.abc import Sequence
from typing import Any


def check_whole(owner: str, least: int, **values: Any) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
            raise ValueError(
                f"{owner}: {name} must be a whole number, {least} or more, not {value!r}."
            )


def check_choice(owner: str, choices: Sequence[str], **values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, str) or value not in choices:
            allowed = " or ".join(f'"{choice}"' for choice in choices)
            raise ValueError(f"{owner}: {name} must be {allowed}, not {value!r}.")
