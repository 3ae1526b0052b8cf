"""A step as text: nested calls, broken into lines as a formatter would."""

from typing import Any

from fstep.core import Transform
from fstep.core.calls import Call, call_of
from fstep.core.hyper import Hyper, Schedule

WIDTH, INDENT = 88, "    "


class Verbatim(str):
    """Text that prints without quotes."""

    __repr__ = str.__str__


def render(value: Any, prefix: str = "", depth: int = 0) -> str:
    """`value` on one line if it fits there and is no list of transforms, or an argument a line."""
    call = _as_call(value)
    if call is None:
        text = getattr(value, "__name__", None) or repr(value)
        return prefix + text.replace("\n", "\n" + INDENT * depth)
    items = [render(arg, "", depth + 1) for arg in call.args]
    items += [render(arg, f"{name}=", depth + 1) for name, arg in call.kwargs.items()]
    opening, closing = "[]" if isinstance(value, list) else "()"
    line = f"{prefix}{call.name}{opening}{', '.join(items)}{closing}"
    is_chain = sum(isinstance(arg, Transform) for arg in call.args) > 1
    if not is_chain and "\n" not in line and len(INDENT * depth + line) <= WIDTH:
        return line
    lines = [f"{INDENT * (depth + 1)}{item}," for item in items]
    return "\n".join([prefix + call.name + opening, *lines, INDENT * depth + closing])


def _as_call(value: Any) -> Call | None:
    if isinstance(value, Call):
        return value
    if (call := call_of(value)) is not None:
        return call
    if isinstance(value, Transform):  # One that was made by hand.
        return Call(value.name or "chain", (*value.parts, *value.hypers), {})
    if isinstance(value, Schedule):
        return Call("schedule", value.arguments, {})
    if isinstance(value, Hyper):
        return Call("hyper", (value.name, value.value), {})
    return Call("", tuple(value), {}) if isinstance(value, list | tuple) else None
