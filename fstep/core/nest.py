"""Walking the containers that batches come in.

optree takes dataclasses and unregistered mappings for leaves. A batch is whatever the user's
loader yields, so this walk knows containers by their kind and needs no registration.
Classes that are registered as pytree nodes are containers too.
"""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fstep.core import geometric
from fstep.core.frozen import FrozenDict, same_kind_of_sequence
from fstep.core.internals import flatten_registered


class Opaque:
    """A base class for what the walk must not open, though it may pass for a list."""


_PLAIN_LEAVES = (Tensor, str, int, float, type(None), Opaque)
_WITH_ITEMS = (FrozenDict, Mapping, list, tuple)


def children(node: Any) -> Mapping[Any, Any] | None:
    """What a container holds, by key, index or attribute. `None` for a leaf."""
    if type(node) in (dict, FrozenDict):  # Far quicker than `isinstance`.
        return node
    if type(node) in (list, tuple):
        return dict(enumerate(node))
    if type(node) is Tensor or isinstance(node, _PLAIN_LEAVES):
        return None
    if isinstance(node, Mapping):
        return node
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if isinstance(node, SimpleNamespace):
        return vars(node)
    if _is_dataclass(node):
        declared = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
        return declared | getattr(node, "__dict__", {})
    if geometric.is_graph(node):
        return geometric.attributes(node)
    flat = flatten_registered(node)
    return None if flat is None else dict(enumerate(flat[0]))


def context_of(node: Any) -> Any:
    """What a registered node holds beside its children. `None` for any other container."""
    flat = None if _is_known(node) else flatten_registered(node)
    return None if flat is None else flat[1]


def _is_dataclass(node: Any) -> bool:
    return dataclasses.is_dataclass(node) and not isinstance(node, type)


def _is_known(node: Any) -> bool:
    """Whether `children` opens it without a look at the registries."""
    return isinstance(node, Mapping | list | tuple | SimpleNamespace) or _is_dataclass(node)


def rebuild(node: Any, items: dict[Any, Any]) -> Any:
    """A new container of the kind of `node` that holds `items`."""
    if type(node) is dict:
        return items
    if isinstance(node, FrozenDict):
        return FrozenDict(items, node.aliases)
    if isinstance(node, PackedSequence):  # Its constructor refuses all but tensors.
        return tuple.__new__(type(node), items.values())
    if isinstance(node, list | tuple):
        return same_kind_of_sequence(node, list(items.values()))
    if isinstance(node, Mapping) and not isinstance(node, dict | UserDict):
        return items  # A copy of an unknown mapping might share its storage.
    if not _is_known(node):
        if geometric.is_graph(node):
            return geometric.with_attributes(node, items)
        if (flat := flatten_registered(node)) is not None:
            return flat[2](list(items.values()))
    fresh = copy.copy(node)
    if getattr(node, "__dict__", None) is node:  # A dict whose items are its attributes.
        fresh.__dict__ = fresh
    for key, value in items.items():
        if isinstance(fresh, dict | UserDict):
            fresh[key] = value
        else:
            object.__setattr__(fresh, key, value)
    return fresh


def map_leaves(
    function: Callable[[Any], Any], node: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """Fresh containers that hold `function` of each leaf. Strings and `None` are leaves too."""
    items = None if is_leaf is not None and is_leaf(node) else children(node)
    if items is None:
        return function(node)
    return rebuild(node, {key: map_leaves(function, x, is_leaf) for key, x in items.items()})


def map_tensors(function: Callable[[Tensor], Any], node: Any) -> Any:
    """Fresh containers that hold `function` of each tensor, and the other leaves as they are."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, node)


def tensors_of(node: Any) -> list[Tensor]:
    """The leaves that are tensors, in order."""
    return [leaf for _, leaf in named_leaves(node) if isinstance(leaf, Tensor)]


def with_tensors(node: Any, tensors: Iterable[Any]) -> Any:
    """Fresh containers that hold these in the places of `tensors_of(node)`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), node)


def with_leaves(node: Any, leaves: Iterable[Any]) -> Any:
    """Fresh containers that hold these in the places of all the node's leaves."""
    remaining = iter(leaves)
    return map_leaves(lambda _: next(remaining), node)


def leaves_by_name(prefix: str, nodes: Mapping[str, Any]) -> dict[str, Any]:
    """The leaves of several nests, whose roots are called `prefix` and their key."""
    return {k: leaf for key, node in nodes.items() for k, leaf in named_leaves(node, prefix + key)}


def named_leaves(node: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf, with the expression that reaches it from a root called `name`."""
    items = children(node)
    if items is None:
        yield name, node
        return
    for key, child in items.items():
        yield from named_leaves(child, child_name(name, node, key))


def child_name(name: str, node: Any, key: Any) -> str:
    """The expression for one child of the container called `name`."""
    is_item = not isinstance(key, str) or isinstance(node, _WITH_ITEMS)
    return f"{name}[{key!r}]" if is_item else f"{name}.{key}"
