"""Defining the operations that graphs call back into."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("fstep", "FRAGMENT")

# A compiled graph. It takes a list of the inputs, which it may use up, and gives the outputs.
Kernels = Callable[[list[Any]], Any]

IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {}


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An operation that Inductor calls as it is. `torch.library.custom_op` costs more a call."""
    name = _library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    IMPLEMENTATIONS[name] = real
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fstep::{name}", fake, lib=_library)
    return getattr(torch.ops.fstep, name).default


def written_arguments(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments of a call that the operation may write into."""
    written: list[Any] = []
    for position, parameter in enumerate(op._schema.arguments):
        value = args[position] if position < len(args) else kwargs.get(parameter.name)
        declared = parameter.alias_info is not None and parameter.alias_info.is_write
        # Most variants of batch norm do not declare that they update their statistics.
        if declared or (parameter.name in ("running_mean", "running_var") and _trains(op, args)):
            written += value if isinstance(value, list | tuple) else [value]
    return [value for value in written if value is not None]


def argument(op: Any, args: Any, kwargs: Any, name: str) -> Any:
    """What a call passes for a parameter, or its default. `None` if there is no such parameter."""
    for position, parameter in enumerate(op._schema.arguments):
        if parameter.name == name:
            return (
                args[position]
                if position < len(args)
                else kwargs.get(name, parameter.default_value)
            )
    return None


def _trains(op: Any, args: Any) -> bool:
    is_read_only = "backward" in op.name() or "no_training" in op.name() or "no_update" in op.name()
    return not is_read_only and argument(op, args, {}, "training") is not False
