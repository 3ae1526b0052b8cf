"""The Python objects that a function can reach, through which it finds closed-over tensors.

They are walked before a trace for two reasons: to undo what the trace leaves in them, such as a
fake tensor in a lazy cache, and to learn where to look for those tensors at each later call.
"""

import copyreg
import functools
import gc
import sys
import types
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from fstep.compiler.errors import Untraceable
from fstep.core.layout import TensorMetadata, metadata_of

_LARGEST_CONTAINER = 10_000  # A larger one is a data set, not part of a model.
_MISSING = object()
_STANDARD_HOLDERS = ("Namespace", "SimpleNamespace", "UserDict", "UserList")
_NOT_DATA = (type, Tensor, types.ModuleType, types.FunctionType, types.FrameType)


class _Attributes:
    """Attributes as items, for what has no dict to write into: a cell, a class, slots."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self._owner = owner
        self._names = list(names)

    def items(self) -> list[tuple[str, Any]]:
        return [(name, Link(self, name, None).now()) for name in self._names]

    def __getitem__(self, name: str) -> Any:
        owner = self._owner
        return vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, None if value is _MISSING else value)


class Link(NamedTuple):
    """A reference that was followed: `holder[key]` was `value`."""

    holder: Any
    key: Any
    value: Any

    def now(self) -> Any:
        try:
            return self.holder[self.key]
        except (LookupError, ValueError, AttributeError):
            return _MISSING


@dataclass(frozen=True)
class ClosureGuards:
    """The guards on the tensors that a graph reads from outside its arguments."""

    tensors: Sequence[Tensor]
    metadata: Sequence[TensorMetadata]
    homes: Sequence[Sequence[Link]]
    paths: Sequence[Link]

    def now(self) -> list[Tensor] | None:
        """What the function would find now, or `None` if it must be traced again to know."""
        if any(link.now() is not link.value for link in self.paths):
            return None
        found = []
        for tensor, meta, homes in zip(self.tensors, self.metadata, self.homes, strict=True):
            tensor, *others = [link.now() for link in homes] or [tensor]
            if any(other is not tensor for other in others):
                return None
            if not isinstance(tensor, Tensor) or metadata_of(tensor) != meta:
                return None
            found.append(tensor)
        return found


class ReachableObjects:
    """A snapshot of the Python objects that can be reached from one, taken before a trace."""

    def __init__(self, root: Any) -> None:
        self._links: dict[int, list[Link]] = defaultdict(list)  # By the id of their value.
        self._parents: dict[int, list[Any]] = defaultdict(list)
        self._copies: list[tuple[Any, Any]] = []
        seen, waiting = {id(root): root}, [root]
        while waiting:
            node = waiting.pop()
            for child in self._visit(node):
                self._parents[id(child)].append(node)
                if id(child) not in seen:
                    seen[id(child)] = child
                    waiting.append(child)
        self._alive = seen  # So that no id is used again.

    def reaches(self, value: Any) -> bool:
        return id(value) in self._alive

    def restore(self, used: Sequence[Tensor]) -> None:
        """Undo the changes to each container that was left holding a fake tensor."""
        is_stateful = False
        ids = {id(tensor) for tensor in used}
        for holder, before in self._copies:
            after = _entries(holder)
            changed = [key for key, x in after.items() if before.get(key, _MISSING) is not x]
            if any(holds_fake(after[key]) for key in changed):
                is_stateful |= any(id(before.get(key)) in ids for key in changed)
                _put_back(holder, before, changed)
        if is_stateful:
            raise Untraceable("the loss keeps a tensor from call to call outside the state")

    def closed_over(self, tensors: Sequence[Tensor]) -> ClosureGuards:
        paths, seen = [], set()
        waiting = [parent for tensor in tensors for parent in self._parents[id(tensor)]]
        while waiting:
            node = waiting.pop()
            if id(node) not in seen:
                seen.add(id(node))
                paths += self._links[id(node)]
                waiting += self._parents[id(node)]
        homes = [self._links[id(tensor)] for tensor in tensors]
        return ClosureGuards(tensors, [metadata_of(tensor) for tensor in tensors], homes, paths)

    def _visit(self, node: Any) -> Iterator[Any]:
        kind = type(node)
        if issubclass(kind, dict | list | deque):
            if len(node) <= _LARGEST_CONTAINER:
                yield from self._follow(node, _entries(node))
            if kind.__dictoffset__ and _is_plain_object(kind):
                yield object.__getattribute__(node, "__dict__")
        elif kind is types.CellType:
            yield from self._attributes(node, ["cell_contents"])
        elif issubclass(kind, tuple):
            yield from node[:_LARGEST_CONTAINER]
        elif kind is types.FunctionType:
            yield from (node.__closure__, node.__defaults__, node.__kwdefaults__)
            if _is_users(node.__module__):
                yield from self._named(node.__globals__, _names(node.__code__))
        elif kind is types.MethodType:
            yield from (node.__func__, node.__self__)
        elif kind is functools.partial:
            yield from (node.func, node.args, node.keywords)
        elif issubclass(kind, type):
            if _is_users(node.__module__):
                yield from (*self._attributes(node, vars(node)), *node.__bases__)
        elif kind in (staticmethod, classmethod):
            yield node.__func__
        elif kind is property:
            yield node.fget
        elif _is_plain_object(kind):
            if kind.__dictoffset__:
                yield object.__getattribute__(node, "__dict__")
            else:
                yield from self._attributes(node, copyreg._slotnames(kind))  # type: ignore[attr-defined]
            yield kind

    def _attributes(self, owner: Any, names: Iterable[str]) -> Iterator[Any]:
        holder = _Attributes(owner, names)
        return self._follow(holder, _entries(holder))

    def _named(self, namespace: dict[str, Any], names: set[str], depth: int = 0) -> Iterator[Any]:
        """The globals that some code names, and those of the user's modules that it names."""
        for value in self._follow(namespace, {k: namespace[k] for k in names if k in namespace}):
            if type(value) is types.ModuleType and depth < 2 and _is_users(value.__name__):
                yield from self._named(vars(value), names, depth + 1)
            yield value

    def _follow(self, holder: Any, entries: dict[Any, Any]) -> Iterator[Any]:
        self._copies.append((holder, _entries(holder)))
        for key, value in entries.items():
            if value is not None and type(value) not in (str, int, float, bool):
                # `items[-1]` finds something else after an append, though `items[0]` does not.
                keys = [key, key - len(holder)] if isinstance(holder, list | deque) else [key]
                self._links[id(value)] += [Link(holder, key, value) for key in keys]
                yield value


def holds_fake(value: Any, depth: int = 5) -> bool:
    """Whether a value is a fake tensor, or has one within a few levels."""
    if type(value) is FakeTensor:
        return True
    if not depth or issubclass(type(value), _NOT_DATA):
        return False
    return any(holds_fake(child, depth - 1) for child in gc.get_referents(value))


def _entries(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, list | deque):
        return dict(enumerate(holder))
    return dict(dict.items(holder) if isinstance(holder, dict) else holder.items())


def _put_back(holder: Any, before: Mapping[Any, Any], changed: Sequence[Any]) -> None:
    if isinstance(holder, list | deque):
        holder.clear()
        holder.extend(before.values())
    else:
        for key in changed:
            if key in before:
                holder[key] = before[key]
            else:
                del holder[key]


def _names(code: types.CodeType) -> set[str]:
    inner = [_names(const) for const in code.co_consts if isinstance(const, types.CodeType)]
    return set(code.co_names).union(*inner)


def _is_plain_object(kind: type) -> bool:
    is_standard = str(kind.__module__).partition(".")[0] in sys.stdlib_module_names
    is_standard = is_standard and kind.__name__ not in _STANDARD_HOLDERS
    return not is_standard and not issubclass(kind, _NOT_DATA)


@functools.cache
def _is_users(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = "site-packages" in path or "dist-packages" in path
    return not (is_installed or package == "fstep" or package in sys.stdlib_module_names)
