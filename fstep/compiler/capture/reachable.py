"""The Python objects that a function can reach.

They are walked before a trace for two reasons: to see what the trace changes in them, and to learn
where to look for closed-over tensors at each later call.
"""

import copyreg
import functools
import gc
import itertools
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from fstep.compiler.wrapper import Wrapper

LARGEST_CONTAINER = 10_000  # A larger one is a data set, not part of a model.
LARGEST_ARRAY = 2**16
DEEPEST = 8  # Containers within containers.
MISSING = object()
PLAIN = (type(None), bool, int, float, complex, str, bytes, frozenset)
_STANDARD_HOLDERS = (
    "Namespace",
    "SimpleNamespace",
    "UserDict",
    "UserList",
    "ChainMap",
    "ConfigParser",
    "SectionProxy",
)
_TRACERS = ("torch.fx.", "torch._", "fstep.compiler.")
_NOT_DATA = (
    type,
    Tensor,
    np.ndarray,
    np.generic,
    types.ModuleType,
    types.FunctionType,
    types.FrameType,
)


class Attributes:
    """Attributes as items, for what has no dict to write into: a cell, a class, slots."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self.owner = owner
        self._names = list(names)

    def items(self) -> list[tuple[str, Any]]:
        return [(name, lookup(self, name)) for name in self._names]

    def __getitem__(self, name: str) -> Any:
        owner = self.owner
        return vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)

    def __contains__(self, name: str) -> bool:
        return lookup(self, name) is not MISSING

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.owner, name, None if value is MISSING else value)


class _Contents:
    """A set's or an array's content as one item, whose value can be compared and put back."""

    def __init__(self, owner: set[Any] | np.ndarray) -> None:
        self._owner = owner

    def items(self) -> list[tuple[str, Any]]:
        return [("content", self["content"])]

    def __getitem__(self, key: str) -> Any:
        return frozenset(self._owner) if isinstance(self._owner, set) else self._owner.tobytes()

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(self._owner, set):
            self._owner.clear()
            self._owner.update(value)
        else:
            self._owner[...] = np.frombuffer(value, self._owner.dtype).reshape(self._owner.shape)


class Link(NamedTuple):
    """A reference that was followed: `holder[key]`."""

    holder: Any
    key: Any


class Change(NamedTuple):
    """The keys at which a holder's entries are no longer those in `before`."""

    holder: Any
    before: dict[Any, Any]
    keys: list[Any]

    def undo(self) -> None:
        if isinstance(self.holder, list | deque):
            self.holder.clear()
            self.holder.extend(self.before.values())
            return
        for key in self.keys:
            if key in self.before:
                self.holder[key] = self.before[key]
            elif key in self.holder:
                del self.holder[key]


class ReachableObjects:
    """A snapshot of the Python objects that can be reached from one, taken before a trace.

    Globals and the attributes of classes are left out until `add` is told of them.
    """

    def __init__(self, root: Any) -> None:
        self._alive: dict[int, Any] = {}  # So that no id is used again.
        self._links: dict[int, list[Link]] = defaultdict(list)  # By the id of their value.
        self._parents: dict[int, list[Any]] = defaultdict(list)
        self._copies: dict[int, tuple[Any, dict[Any, Any]]] = {}
        self._holders: dict[int, Any] = {}
        self._cells: dict[str, list[Any]] = defaultdict(list)
        self._keywords: dict[int, list[dict[str, Any]]] = defaultdict(list)
        self.walk(root)

    def walk(self, root: Any) -> None:
        """Take in all that is new and can be reached from `root`."""
        waiting = [] if self.reaches(root) else [root]
        self._alive[id(root)] = root
        while waiting:
            node = waiting.pop()
            for child in self._visit(node):
                self._parents[id(child)].append(node)
                if id(child) not in self._alive:
                    self._alive[id(child)] = child
                    waiting.append(child)

    def add(self, link: Link) -> None:
        """Take in a global or an attribute of a class, as it was when its holder was first seen."""
        value = self._copy(link.holder).get(link.key)
        if type(value) not in PLAIN and value is not MISSING:
            if not any(h.holder is link.holder and h.key == link.key for h in self.homes(value)):
                self._links[id(value)].append(link)
            self.walk(value)

    def reaches(self, value: Any) -> bool:
        return id(value) in self._alive

    def holder_of(self, owner: Any) -> Any:
        """The attributes of an object or a class, or a cell's content, as something to index."""
        kind = type(owner)
        if kind.__dictoffset__ and not issubclass(kind, type):
            return object.__getattribute__(owner, "__dict__")
        if id(owner) not in self._holders:
            names = vars(owner) if issubclass(kind, type) else copyreg._slotnames(kind)  # type: ignore[attr-defined]
            names = ["cell_contents"] if kind is types.CellType else names
            self._holders[id(owner)] = Attributes(owner, names)
        return self._holders[id(owner)]

    def content_of(self, owner: set[Any] | np.ndarray) -> Link:
        return Link(self._holders.setdefault(id(owner), _Contents(owner)), "content")

    def keywords_for(self, code: types.CodeType) -> list[dict[str, Any]]:
        """The keywords of the partial functions that run this code."""
        return self._keywords.get(id(code), [])

    def cells(self, name: str, value: Any) -> list[Link]:
        """The closures' variables of this name that hold this value. A frame does not say which."""
        links = [Link(self.holder_of(cell), "cell_contents") for cell in self._cells.get(name, ())]
        return [link for link in links if lookup(*link) is value]

    def homes(self, value: Any) -> list[Link]:
        """The places that held the value."""
        return self._links[id(value)]

    def paths(self, values: Sequence[Any]) -> list[Link]:
        """The links on the ways to the values' homes."""
        paths, seen = [], set()
        waiting = [parent for value in values for parent in self._parents[id(value)]]
        while waiting:
            node = waiting.pop()
            if id(node) not in seen:
                seen.add(id(node))
                paths += self._links[id(node)]
                waiting += self._parents[id(node)]
        return paths

    def changes(self) -> list[Change]:
        """What has been added, replaced or removed since the snapshot."""
        found = (_change(holder, before) for holder, before in self._copies.values())
        return [change for change in found if change.keys]

    def _visit(self, node: Any) -> Iterator[Any]:
        kind = type(node)
        if issubclass(kind, dict | list | deque):
            if len(node) <= LARGEST_CONTAINER:
                yield from self._follow(node)
                yield from (key for key in self._copy(node) if type(key) not in PLAIN)
            if kind.__dictoffset__ and is_plain_object(kind):
                yield self.holder_of(node)
        elif kind is types.CellType:
            yield from self._follow(self.holder_of(node))
        elif issubclass(kind, tuple | set | frozenset):
            yield from itertools.islice(node, LARGEST_CONTAINER)
        elif kind is types.FunctionType:
            for name, cell in zip(node.__code__.co_freevars, node.__closure__ or (), strict=True):
                self._cells[name].append(cell)
            yield from (node.__closure__, node.__defaults__, node.__kwdefaults__)
        elif kind is types.MethodType:
            yield from (node.__func__, node.__self__)
        elif kind is functools.partial:
            if node.keywords and isinstance(node.func, types.FunctionType | types.MethodType):
                self._keywords[id(node.func.__code__)].append(node.keywords)
            yield from (node.func, node.args, node.keywords)
        elif kind in (staticmethod, classmethod):
            yield node.__func__
        elif kind is weakref.ref or kind in weakref.ProxyTypes:
            yield referent(node)
        elif kind is property:
            yield node.fget
        elif issubclass(kind, Wrapper):
            yield node.__wrapped__
        elif is_plain_object(kind):
            holder = self.holder_of(node)
            yield from [holder] if kind.__dictoffset__ else self._follow(holder)
            # Python calls these, with no line that names them.
            yield from (vars(base).get("__call__") for base in kind.__mro__)

    def _follow(self, holder: Any) -> Iterator[Any]:
        for key, value in self._copy(holder).items():
            if type(value) not in PLAIN:
                # `items[-1]` finds something else after an append, though `items[0]` does not.
                keys = [key, key - len(holder)] if isinstance(holder, list | deque) else [key]
                self._links[id(value)] += [Link(holder, key) for key in keys]
                yield value

    def _copy(self, holder: Any) -> dict[Any, Any]:
        if id(holder) not in self._copies:
            self._copies[id(holder)] = holder, entries(holder)
        return self._copies[id(holder)][1]


@contextmanager
def restored(holders: Sequence[Any]) -> Iterator[None]:
    """A context whose changes to these holders are undone."""
    copies = [entries(holder) for holder in holders]
    try:
        yield
    finally:
        for holder, before in zip(holders, copies, strict=True):
            _change(holder, before).undo()


def lookup(holder: Any, key: Any) -> Any:
    """`holder[key]` or `MISSING`, with no code of a dict's subclass run."""
    try:
        return dict.get(holder, key, MISSING) if isinstance(holder, dict) else holder[key]
    except (LookupError, ValueError, AttributeError):
        return MISSING


def entries(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, list | deque | tuple):
        return dict(enumerate(holder))
    return dict(dict.items(holder) if isinstance(holder, dict) else holder.items())


def referent(value: Any) -> Any:
    """What a weak reference or a proxy stands for. Anything else as it is."""
    try:
        is_proxy = type(value) in weakref.ProxyTypes
        return (
            value()
            if type(value) is weakref.ref
            else value.__repr__.__self__
            if is_proxy
            else value
        )
    except (ReferenceError, AttributeError):
        return None


def fakes_in(value: Any, depth: int = 5) -> Iterator[Tensor]:
    """The value if it is a fake tensor, or those that it has within a few levels."""
    if type(value) is FakeTensor:
        yield value
    elif depth and not issubclass(type(value), _NOT_DATA):
        for child in gc.get_referents(value):
            yield from fakes_in(child, depth - 1)


def holds_fake(value: Any) -> bool:
    return next(fakes_in(value), None) is not None


def is_plain_object(kind: type) -> bool:
    """Whether instances of the class keep data in their attributes."""
    is_standard = str(kind.__module__).partition(".")[0] in sys.stdlib_module_names
    is_standard = is_standard and kind.__name__ not in _STANDARD_HOLDERS
    is_tracers = str(kind.__module__).startswith(_TRACERS) and not issubclass(kind, nn.Module)
    return not (is_standard or is_tracers or issubclass(kind, _NOT_DATA))


def _change(holder: Any, before: dict[Any, Any]) -> Change:
    after = entries(holder)
    pairs = ((key, before.get(key, MISSING), after.get(key, MISSING)) for key in before | after)
    keys = [key for key, a, b in pairs if not (a is b or (type(a) is type(b) in PLAIN and a == b))]
    return Change(holder, before, keys)
