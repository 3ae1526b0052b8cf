"""The attributes and tables of a model's modules, saved so that a step can put them back."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

from torch import nn

from fstep.core.internals import module_tables

_ATTRIBUTES, _PARAMS, _BUFFERS, _CHILDREN = range(4)


class ModuleSnapshot:
    """Shallow copies of what some modules hold.

    Most calls of a step change nothing, so finding that out runs no Python code for each module.
    """

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._paths = list(modules)
        self._tables = module_tables(modules.values())
        self._are_dicts = set(map(type, self._tables)) == {dict}
        self._copies = list(map(dict.copy, self._as_dicts()))

    def attributes(self, path: str) -> dict[str, Any]:
        """The `__dict__` that a module had."""
        return self._of_kind(_ATTRIBUTES)[self._paths.index(path)]

    def outline(self) -> Any:
        """Equal for two snapshots if no tensor and no child has come or gone between them."""
        params = self._of_kind(_PARAMS)
        return (
            self._of_kind(_CHILDREN),
            list(map(list, params)),
            [p is None for p in _values(params)],
            list(map(len, self._of_kind(_BUFFERS))),
        )

    def restore(self) -> dict[str, dict[str, Any]]:
        """Put it all back. Returns what was new, by the module's path and by name."""
        if _are_identical(now := self._as_dicts(), self._copies):
            return {}
        new, count = {}, len(self._paths)
        for number, path in enumerate(self._paths):
            own = slice(number, None, count)
            if not _are_identical(now[own], self._copies[own]):
                new[path] = _restore(self._tables[own], self._copies[own])
        return {path: found for path, found in new.items() if found}

    def _of_kind(self, kind: int) -> list[dict[str, Any]]:
        return self._copies[kind * len(self._paths) : (kind + 1) * len(self._paths)]

    def _as_dicts(self) -> list[dict[str, Any]]:
        """A scripted module's tables only pass for dicts."""
        return self._tables if self._are_dicts else [dict(table.items()) for table in self._tables]


def _values(tables: Sequence[dict[str, Any]]) -> Iterator[Any]:
    return chain.from_iterable(map(dict.values, tables))


def _are_identical(now: Sequence[dict[str, Any]], before: Sequence[dict[str, Any]]) -> bool:
    """Whether they have the same objects under the same keys."""
    return (
        list(map(len, now)) == list(map(len, before))
        and all(map(operator.is_, _values(now), _values(before)))
        and list(chain.from_iterable(now)) == list(chain.from_iterable(before))
    )


def _restore(tables: Sequence[Any], copies: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Put one module's tables back. Returns what was new, by name."""
    attributes, params, buffers, children = tables
    new = {k: x for k, x in attributes.items() if copies[_ATTRIBUTES].get(k) is not x}
    new |= {k: x for k, x in buffers.items() if copies[_BUFFERS].get(k) is None and x is not None}
    new |= {k: x for k, x in params.items() if k not in copies[_PARAMS]}
    new |= {k: x for k, x in children.items() if k not in copies[_CHILDREN]}
    new.pop("training", None)
    for table, copy in zip(tables, copies, strict=True):
        if isinstance(table, dict):
            table.clear()
            table.update(copy)
        elif table is not children:  # A scripted module's tables have fixed keys.
            for key, value in copy.items():
                table[key] = value
    return new


@contextmanager
def lists_of_names_restored(model: nn.Module) -> Iterator[None]:
    """A context whose changes to a model's lists and sets of strings are undone.

    They are flags too: peft notes in one which adapters it has merged into the weights.
    """
    values = (value for module in model.modules() for value in vars(module).values())
    saved = [(x, list(x)) for x in values if type(x) in (list, set) and _has_only_names(x)]
    try:
        yield
    finally:
        for container, items in saved:
            if _has_only_names(container):
                container.clear()
                container.extend(items) if type(container) is list else container.update(items)


def _has_only_names(container: Any) -> bool:
    return all(type(item) is str for item in container)
