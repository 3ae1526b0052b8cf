"""Guards on all that a graph has taken from outside its arguments."""

import types
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from functools import partial
from operator import call, contains, eq, getitem, is_
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fstep.compiler.capture.reachable import (
    DEEPEST,
    LARGEST_ARRAY,
    LARGEST_CONTAINER,
    MISSING,
    PLAIN,
    Attributes,
    Link,
    ReachableObjects,
    entries,
    lookup,
)
from fstep.compiler.capture.reads import Access, Reads
from fstep.core.layout import metadata_of


class ClosureGuards:
    """The guards on the tensors that a graph reads, and on the Python values compiled into it.

    Each call checks that the same objects are in the same places, in a few loops that run in C.
    Only if one is not are the values compared, since an equal one may have taken its place.

    Attributes:
        tensors: The closed-over tensors, which are the graph's last inputs.
        unwatched: What the function reads that may change unnoticed.
    """

    def __init__(self, tensors: Sequence[Tensor], reachable: ReachableObjects, reads: Reads):
        self.tensors = tensors
        self._metadata = list(map(_metadata, tensors))
        self._homes = [reachable.homes(tensor) for tensor in tensors]
        loaded = [read for read in reads.places.values() if read.is_loaded]
        names = {(id(read.link.holder), read.link.key): read.name for read in loaded}
        paths = {(id(link.holder), link.key): link for link in reachable.paths(tensors)}
        ways = [Access(link, names.get(place, _HOLDER)) for place, link in paths.items()]
        self._reads = [*loaded, *ways]
        self._watched = [(name, read, read()) for name, read in reads.watched.values()]
        self.unwatched = sorted(reads.unwatched)
        self.unwatched += [f"the entries of {read.name}" for read in loaded if _is_too_large(read)]
        self._values = self._take_snapshot()

    def now(self) -> list[Tensor] | None:
        """The tensors that the function would find now. `None` if anything else has moved."""
        try:
            if RemovableHandle.next_id != self._next_hook:
                return None
            for compare, read, arguments, expected in self._loops:
                if not all(map(compare, map(read, *arguments), expected)):
                    return None
        except (LookupError, ValueError, AttributeError):
            return None
        return self.tensors_now() if self.tensors else []

    def change(self) -> str | None:
        """The name of a value that is not what it was. If all are, their new places are noted."""
        for read, value in zip(self._reads, self._values, strict=True):
            if _summary(lookup(*read.link), read.is_whole) != value:
                return read.name
        for name, watched, value in self._watched:
            if watched() != value:
                return name
        if self.tensors_now() is None:
            return "a closed-over tensor"
        self._take_snapshot()
        return None

    def may_hold_again(self) -> bool:
        """Whether to keep the graph in case a change is undone, as a flag's or a hook's may be.

        Not if that might keep a replaced teacher's weights alive.
        """
        if not self.tensors:
            return True
        pairs = zip(self._reads, self._values, strict=True)
        changed = [old for r, old in pairs if _summary(lookup(*r.link), r.is_whole) != old]
        return bool(changed) and all(old[0] in PLAIN for old in changed)

    def tensors_now(self) -> list[Tensor] | None:
        """What is in the closed-over tensors' places. `None` if it does not fit the graph."""
        found = []
        for tensor, metadata, homes in zip(self.tensors, self._metadata, self._homes, strict=True):
            tensor, *others = [lookup(*link) for link in homes] or [tensor]
            if any(other is not tensor for other in others):
                return None
            if not isinstance(tensor, Tensor) or _metadata(tensor) != metadata:
                return None
            found.append(tensor)
        return found

    def _take_snapshot(self) -> list[Any]:
        links: dict[tuple[int, Any], Link] = {}
        containers: dict[int, Any] = {}
        sets: list[Any] = []
        opened: set[int] = set()
        readers: list[Callable[[], Any]] = [read for _, read, _ in self._watched]

        def add(value: Any, depth: int) -> None:
            if depth >= 0 and type(value) is set and _is_small(value):
                sets.append(value)
            elif depth >= 0 and _is_compared_whole(value):
                readers.append(partial(_summary, value, True))
            elif depth > 0 and issubclass(type(value), _CONTAINERS) and id(value) not in opened:
                opened.add(id(value))
                containers[id(value)] = value
                for key, item in entries(value).items() if _is_small(value) else ():
                    links[id(value), key] = Link(value, key)
                    add(item, depth - 1)

        self._next_hook = RemovableHandle.next_id
        for read in self._reads:
            holder, key = read.link
            value = lookup(holder, key)
            if value is MISSING and type(holder) is dict and "_modules" in holder:
                containers[id(holder)] = holder  # One length serves for all that it lacks.
            elif not (str(key).endswith("_hooks") and type(value) is OrderedDict and not value):
                links[id(holder), key] = read.link  # A new hook shows by its number.
                add(value, DEEPEST if read.is_whole else -1)
        items, attributes, absent = [], [], []
        for holder, key in links.values():
            if (value := lookup(holder, key)) is MISSING:
                absent.append((holder, key, False))
            elif isinstance(holder, tuple):
                continue
            elif not isinstance(holder, Attributes):
                items.append((holder, key, value))
            elif isinstance(holder.owner, type):
                items.append((vars(holder.owner), key, value))
            else:
                attributes.append((holder.owner, key, value))
        loops: Any = [
            (eq, len, [(x, len(x)) for x in containers.values() if not isinstance(x, tuple)]),
            (is_, getitem, items),
            (is_, getattr, attributes),
            (is_, contains, absent),
            (eq, frozenset, [(x, frozenset(x)) for x in sets]),
            (eq, call, [(read, read()) for read in readers]),
        ]
        # A row is the arguments of a read, and then its result.
        tables = [
            (compare, read, [*zip(*rows, strict=True)]) for compare, read, rows in loops if rows
        ]
        self._loops: Any = [
            (compare, read, table[:-1], table[-1]) for compare, read, table in tables
        ]
        return [_summary(lookup(*read.link), read.is_whole) for read in self._reads]


_CONTAINERS = (dict, list, tuple, deque)
_HOLDER = "an object that holds a closed-over tensor"


class _Identity:
    """A value that equals only itself, whatever its own `==` does."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: Any) -> bool:
        return type(other) is _Identity and self._value is other._value


def _summary(value: Any, is_whole: bool, depth: int = DEEPEST) -> tuple[Any, Any]:
    """Equal for two values that give the same graph."""
    kind = type(value)
    if kind in PLAIN or issubclass(kind, np.generic):
        return kind, value if value == value else "nan"
    if issubclass(kind, Tensor):  # One whose entries matter is an input of the graph.
        return Tensor, _metadata(value)
    if kind is types.MethodType:
        return kind, (value.__func__, _Identity(value.__self__))
    if is_whole and _is_compared_whole(value):
        if isinstance(value, set):
            return kind, frozenset(value) if _is_small(value) else len(value)
        sample = value if value.size <= LARGEST_ARRAY else value.flat[:: value.size // 1021]
        return kind, (value.dtype, value.shape, sample.tobytes())
    if is_whole and depth and issubclass(kind, _CONTAINERS):
        if not _is_small(value):
            return kind, (_Identity(value), len(value))
        return kind, [(k, _summary(x, True, depth - 1)) for k, x in entries(value).items()]
    return kind, _Identity(value)


def _metadata(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.layout is torch.strided:
        return metadata_of(tensor)
    return tensor.dtype, tensor.device, tensor.shape


def _is_compared_whole(value: Any) -> bool:
    return issubclass(type(value), set | np.ndarray)


def _is_small(container: Any) -> bool:
    return len(container) <= LARGEST_CONTAINER


def _is_too_large(read: Access) -> bool:
    value = lookup(*read.link)
    if isinstance(value, np.ndarray):
        return value.size > LARGEST_ARRAY
    return read.is_whole and isinstance(value, dict | list | set | deque) and not _is_small(value)
