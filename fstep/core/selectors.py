"""Choosing parameters by name."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from fstep.core.internals import constant_for_dynamo
from fstep.core.messages import listing

Selector = str | Sequence[str] | Callable[[str, Tensor], bool]


def selected(selector: Selector, params: Mapping[str, Tensor], role: str) -> list[str]:
    """The names that a glob, several globs or a predicate on (name, tensor) pick out.

    A tied weight answers to each of its names. A glob or predicate that matches nothing is an
    error, in which `role` says whose selector it was.
    """
    tests = [selector] if isinstance(selector, str) or callable(selector) else selector
    if not isinstance(tests, list | tuple | set | frozenset):
        raise TypeError(
            f"{role} takes a glob, several, or a function of (name, tensor); got {selector!r}."
        )
    chosen: set[str] = set()
    for test in tests:
        matches = [name for name in params if _matches(test, name, params)]
        if not matches:
            raise ValueError(
                f"{role}: {test!r} matches nothing. A glob must match the whole name, as in "
                f"'encoder.*' or '*.bias'. The names are {listing(params, most=12)}."
            )
        chosen.update(matches)
    return [name for name in params if name in chosen]


def _matches(
    test: str | Callable[[str, Tensor], bool], name: str, params: Mapping[str, Tensor]
) -> bool:
    names = (name, *getattr(params, "aliases", {}).get(name, ()))
    if isinstance(test, str):
        return any(_glob(alias, test) for alias in names)
    if isinstance(test, torch.nn.Module) or not callable(test):
        raise TypeError(
            f"A selector is a glob such as 'encoder.*' or a function of (name, tensor), "
            f"not a {type(test).__name__}."
        )
    return any(test(alias, params[name]) for alias in names)


@constant_for_dynamo
def _glob(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern)
