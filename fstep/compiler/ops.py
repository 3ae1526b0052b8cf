"""Reading a call of an operation by its schema."""

from collections.abc import Callable
from typing import Any

# A compiled graph. It takes a list of the inputs, which it may use up, and gives the outputs.
Kernels = Callable[[list[Any]], Any]

TORCHS_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")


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
            default = kwargs.get(name, parameter.default_value)
            return args[position] if position < len(args) else default
    return None


def _trains(op: Any, args: Any) -> bool:
    is_read_only = "backward" in op.name() or "no_training" in op.name() or "no_update" in op.name()
    return not is_read_only and argument(op, args, {}, "training") is not False
