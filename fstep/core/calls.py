"""Factories whose products print as the calls that made them."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Product = TypeVar("Product")


class Call(NamedTuple):
    """A function's name and the arguments of one call, for printing."""

    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


def factory(function: Callable[Parameters, Product]) -> Callable[Parameters, Product]:
    """Let what `function` returns remember its arguments, which a printed step shows."""
    signature = inspect.signature(function)
    has_names = all(p.kind is not p.VAR_POSITIONAL for p in signature.parameters.values())

    @functools.wraps(function)
    def recording(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Product:
        product = copy.copy(function(*args, **kwargs))  # It may be one of the arguments.
        named = dict(zip(signature.parameters, args, strict=False)) if has_names else {}
        vars(product)["_call"] = Call(function.__name__, args[len(named) :], named | kwargs)
        return product

    return recording


def call_of(value: Any) -> Call | None:
    """The call of a `factory` that made `value`, if one did."""
    return getattr(value, "__dict__", {}).get("_call")
