"""The immutable mapping that states and flows are made of."""

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, NoReturn, TypeVar

from torch import Tensor

from fstep.core.internals import register_pytree

Value = TypeVar("Value")
Aliases = Mapping[str, tuple[str, ...]]


class FrozenDict(Mapping[str, Value]):
    """A mapping that keeps its order and cannot change. `old | changes` makes a new one.

    `aliases` lists the other names of an entry, so that a selector finds a tied weight by any.
    """

    def __init__(
        self,
        items: Mapping[str, Value] | Iterable[tuple[str, Value]] = (),
        aliases: Aliases | None = None,
    ) -> None:
        self._items: dict[str, Value] = dict(items._items if type(items) is FrozenDict else items)
        self.aliases: Aliases = aliases or {}

    def __getitem__(self, key: str) -> Value:
        return self._items[key]

    def __contains__(self, key: object) -> bool:
        return key in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def keys(self) -> KeysView[str]:
        return self._items.keys()

    def values(self) -> ValuesView[Value]:
        return self._items.values()

    def items(self) -> ItemsView[str, Value]:
        return self._items.items()

    def __or__(self, changes: Mapping[str, Value]) -> "FrozenDict[Value]":
        return FrozenDict({**self._items, **as_dict(changes)}, self.aliases)

    def __ror__(self, other: Mapping[str, Value]) -> dict[str, Value]:
        return {**other, **self._items}

    def __setitem__(self, key: str, value: Value) -> NoReturn:
        raise TypeError(
            f"Cannot set {key!r}: this mapping is immutable. Make a new one with "
            f"`mapping | {{{key!r}: value}}` and hand it to `.replace(...)`."
        )

    def __repr__(self) -> str:
        return f"FrozenDict({self._items!r})"


def as_dict(mapping: Mapping[str, Value]) -> Mapping[str, Value]:
    """The mapping in the form that is fastest to read. It is no copy, so do not write into it."""
    return mapping._items if type(mapping) is FrozenDict else mapping


def freeze(tree: Any) -> Any:
    """A copy of the tree's containers in which every mapping is a `FrozenDict`."""
    if type(tree) in (dict, FrozenDict) or isinstance(tree, Mapping):
        return FrozenDict({k: x if type(x) is Tensor else freeze(x) for k, x in tree.items()})
    if isinstance(tree, list | tuple):
        return same_kind_of_sequence(tree, [freeze(value) for value in tree])
    return tree


def same_kind_of_sequence(like: list[Any] | tuple[Any, ...], values: list[Any]) -> Any:
    """`values` in a list, tuple or named tuple of the type of `like`."""
    return type(like)(*values) if hasattr(like, "_fields") else type(like)(values)


register_pytree(
    FrozenDict,
    lambda mapping: (tuple(mapping.values()), tuple(mapping.keys())),
    lambda keys, values: FrozenDict(zip(keys, values, strict=True)),
)
