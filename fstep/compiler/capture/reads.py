"""Which Python values from outside a function's arguments its code reads, line by line."""

import ctypes
import functools
import gc
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy as np
from torch import Tensor, nn

from fstep.compiler.capture.bytecode import Item, Line, Path, lines_of
from fstep.compiler.capture.outside import (
    environment_read_by,
    refuse_iterators,
    unwatched_source_of,
)
from fstep.compiler.capture.reachable import (
    DEEPEST,
    LARGEST_ARRAY,
    LARGEST_CONTAINER,
    MISSING,
    PLAIN,
    Link,
    ReachableObjects,
    entries,
    is_plain_object,
    lookup,
    referent,
)

_TRACERS_OWN = {"fstep", "torch", "sympy", "mpmath", "numpy", "optree", "typing_extensions"}
# They look through all of a module's tables. `Reads` does what they do for the name at hand.
_ACCESSORS = (nn.Module.__getattr__.__code__, nn.Module.__setattr__.__code__)
_MODELS_OWN = (
    "torch.nn.modules",
    "torch.nn.utils",
    "torch.ao",
    "torch.distributions",
    "torch.optim.lr_scheduler",
    "collections",
    "configparser",
    "fstep.demo",
)
_MUTABLE = (dict, list, deque)
_ARGUMENTS = (*_MUTABLE, tuple, set, np.ndarray)
_HOLDS_A_VALUE = (ContextVar, threading.local, Synchronized, ctypes._SimpleCData)
_TABLES = ("_parameters", "_buffers", "_modules")


@dataclass
class Access:
    """A place that the code has used.

    Attributes:
        name: What messages call it.
        is_loaded: Whether it was read, and not only assigned to.
        is_whole: Whether the items of a container there may have been read too.
        is_stored: Whether it was assigned to.
        was_none: Whether the code has tested it for `None`, and it was.
    """

    link: Link
    name: str
    is_loaded: bool = False
    is_whole: bool = False
    is_stored: bool = False
    was_none: bool = False


class Reads:
    """A record of the globals, closures' variables and attributes that a function has used.

    A trace function sees each line before it runs. So a branch that is not taken adds nothing.

    Attributes:
        places: Each `Access`, by the id of its holder and its key.
        consumed: The ids of the containers that a line has used, other than to write into them.
        watched: Functions that give a value that is in no such place, each with its name.
        unwatched: What was read and cannot be read again.
    """

    def __init__(self, reachable: ReachableObjects) -> None:
        self.places: dict[tuple[int, Any], Access] = {}
        self.consumed: set[int] = set()
        self._line = Line()
        self.watched: dict[Any, tuple[str, Callable[[], Any]]] = {}
        self.unwatched: set[str] = set()
        self._reachable = reachable
        self._overridden: set[tuple[int, Any]] = set()
        self._objects: dict[int, Any] = {}
        self._containers: dict[int, tuple[Any, str]] = {}
        self._arguments: dict[int, dict[str, Any]] = {}
        self._attributes: set[str] = set()
        self._is_importing = False
        self._lines_of = functools.cache(lines_of)

    @contextmanager
    def recording(self) -> Iterator[None]:
        before, collects = sys.gettrace(), gc.isenabled()
        gc.disable()  # Its callbacks would pass for the function's own code.
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)
            if collects:
                gc.enable()
        applied = 0
        while applied < len(self._objects):  # Any of the objects may be what a call returned.
            objects = list(self._objects.values())[applied:]
            applied += len(objects)
            for owner in objects:
                for name in self._attributes:
                    if self._find(owner, name)[1] is not MISSING:
                        self._follow(owner, [name], name)
        for place in self._overridden:
            self.places.pop(place, None)

    def watch(self, read: Callable[[], Any], overridden: Iterable[tuple[Any, Any]]) -> None:
        """See `fstep.core.tracing.watch`."""
        if read not in self.watched:
            self.watched[read] = "a parameter's hook", read
            self._reachable.walk(read())
            self._overridden.update((id(holder), key) for holder, key in overridden)

    def name_of(self, holder: Any, key: Any) -> str | None:
        """What the code calls this entry, or its container. `None` if it has used neither."""
        if (read := self.places.get((id(holder), key))) is not None:
            return read.name
        return self._containers.get(id(holder), (None, None))[1]

    def forget(self, holder: Any, key: Any) -> None:
        """The function overwrites this entry unread, so a tensor there does not matter."""
        value = lookup(holder, key)
        if value is None or value is MISSING or isinstance(value, Tensor):
            self.places.pop((id(holder), key), None)
        for read in self.places.values() if id(holder) in self._containers else ():
            read.is_whole &= lookup(*read.link) is not holder

    def _on_call(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if self._is_importing:
            return None
        if frame.f_code.co_name == "<module>":  # What an import does is done once, and lasts.
            self._is_importing = True
            return self._on_import
        if not is_model_code(frame.f_globals.get("__name__")) or frame.f_code in _ACCESSORS:
            return None
        for keywords in self._reachable.keywords_for(frame.f_code):
            self._escape(keywords, [self._argument(keywords, "a partial's keywords")], ())
        return self._on_line

    def _on_import(self, frame: types.FrameType, event: str, _: Any) -> Any:
        self._is_importing = event != "return"
        return self._on_import

    def _on_line(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if event == "line" and (line := self._lines_of(frame.f_code).get(frame.f_lineno)):
            self._line, variables = line, frame.f_locals
            values = [self._read(path, variables, frame.f_globals) for path in line.paths]
            self._attributes |= line.attributes
            refuse_iterators(line, values, self._reachable)
            self.watched |= {k: (k, f) for k, f in environment_read_by(line, values).items()}
            if source := unwatched_source_of(line, values):
                self.unwatched.add(f"{source} at {frame.f_code.co_filename}:{frame.f_lineno}")
            if line.reads_by_name or line.reads_all:
                self._read_by_name(line, values, variables.get("self"))
            for name in line.strings if "globals" in line.names else ():
                self._read(Path("global", name), variables, frame.f_globals)
        return self._on_line

    def _read(self, path: Path, variables: Any, namespace: dict[str, Any]) -> Any:
        name, reads = path.variable, []
        scope = {"global": namespace, "import": sys.modules}.get(path.scope, variables)
        value = scope.get(name, MISSING)
        if path.scope == "cell":
            reads = [self._note(link, name) for link in self._reachable.cells(name, value)]
        elif path.scope == "global" and (value is not MISSING or path.is_store):
            reads = [self._note(Link(namespace, name), name)]
        if not reads and issubclass(type(value), _ARGUMENTS) and self._reachable.reaches(value):
            reads = [self._argument(value, name)]
        return self._follow(value, path.steps, name, reads, is_store=path.is_store)

    def _argument(self, value: Any, name: str) -> Access:
        """A place for a container from a default or a `partial`, whose content alone can change."""
        return self._note(Link(self._arguments.setdefault(id(value), {"": value}), ""), name)

    def _read_by_name(self, line: Line, values: list[Any], own: Any) -> None:
        names = line.strings | {x for x in _contents(values, 2) if type(x) is str}
        for owner in filter(
            self._has_attributes, _contents([*values, own] if line.reads_by_name else values)
        ):
            everything = entries(self._reachable.holder_of(owner)) if line.reads_all else {}
            for name in names | set(everything):
                self._follow(owner, [name], name)

    def _follow(
        self,
        value: Any,
        steps: Sequence[str | Item],
        name: str,
        reads: Sequence[Access] = (),
        *,
        is_store: bool = False,
    ) -> Any:
        """Take the steps from a value that was found at `reads`. Returns the last value."""
        for position, step in enumerate(steps):
            value = value if type(value) is weakref.ref else referent(value)
            if isinstance(step, Item):
                is_known = type(value) is dict and self._reachable.reaches(value)
                if not is_known or not isinstance(step.key, str | int):
                    self._watch_attribute(value, "get", name)
                    return self._escape(value, reads, steps[position:])
                links, name = [Link(value, step.key)], f"{name}[{step.key!r}]"
                found = lookup(value, step.key)
            elif self._has_attributes(value):
                links, found = self._find(value, step)
                if issubclass(type(value), (*_MUTABLE, tuple)):  # Its items may be its attributes.
                    self._escape(value, reads, steps[position:])
                name = f"{_name_of(value)}.{step}"
            else:
                self._watch_attribute(value, step, f"{name}.{step}")
                return self._escape(value, reads, steps[position:])
            for read in reads:
                read.is_loaded = True
            value, reads = found, [self._note(link, name) for link in links]
        for read in reads:
            read.is_stored |= is_store
            read.was_none |= self._line.tests_for_none and (value is None or value is MISSING)
        return value if is_store else self._escape(value, reads, ())

    def _escape(self, value: Any, reads: Sequence[Access], rest: Sequence[str | Item]) -> Any:
        """The value goes where no path follows it. `rest` are the steps that were not taken."""
        for read in reads:
            read.is_loaded = read.is_whole = True
        if not issubclass(type(value), Tensor | types.ModuleType):
            unknown = rest if value is MISSING else rest[1:]
            self._attributes.update(step for step in unknown if isinstance(step, str))
        for item in map(referent, _contents(value) if reads else [value]):
            if reads and issubclass(type(item), _MUTABLE):
                self._containers.setdefault(id(item), (item, reads[-1].name))
                self.consumed.update([] if self._line.writes else [id(item)])
            elif reads and _has_small_content(item) and self._reachable.reaches(item):
                self._note(self._reachable.content_of(item), reads[-1].name)
            if self._has_attributes(item):
                self._objects[id(item)] = item
        return value

    def _watch_attribute(self, owner: Any, attribute: str, name: str) -> None:
        """For what keeps its value out of sight, as a context variable or a shared counter does."""
        if not issubclass(type(owner), _HOLDS_A_VALUE) or not self._reachable.reaches(owner):
            return
        is_variable = type(owner) is ContextVar
        read = partial(owner.get, None) if is_variable else partial(getattr, owner, attribute, None)
        if type(read()) in PLAIN:
            self.watched[id(owner), attribute] = name, read

    def _note(self, link: Link, name: str) -> Access:
        if (place := (id(link.holder), link.key)) not in self.places:
            self.places[place] = Access(link, name)
            self._reachable.add(link)
        return self.places[place]

    def _has_attributes(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, type | types.ModuleType):
            return is_model_code(value.__module__ if issubclass(kind, type) else value.__name__)
        return self._reachable.reaches(value) and (
            is_plain_object(kind) or kind is types.FunctionType
        )

    def _find(self, owner: Any, name: str) -> tuple[list[Link], Any]:
        """An attribute's value, with no code run, and the places that decide it."""
        if issubclass(type(owner), type):
            first, others = [], list(owner.__mro__)
        else:
            holder = self._reachable.holder_of(owner)
            if name == "__class__":
                return [], type(owner)
            if name == "__dict__":
                return [Link(holder, key) for key in entries(holder)], holder
            first, others = [Link(holder, name)], list(type(owner).__mro__)
            if lookup(holder, name) is not MISSING:
                return first, holder[name]
            for table in _TABLES if issubclass(type(owner), nn.Module) else ():
                if type(holder.get(table)) is dict and name in holder[table]:
                    return [Link(holder[table], name)], holder[table][name]
        kinds = [kind for kind in others if name in vars(kind)]
        if not kinds:
            return first, MISSING
        for kind in kinds:  # `super()` may lead to the closures of the later ones.
            self._reachable.walk(vars(kind)[name])
        link, found = Link(self._reachable.holder_of(kinds[0]), name), vars(kinds[0])[name]
        if not hasattr(type(found), "__get__"):
            return [*first, link], found
        # A method or a property, whose code is traced. Tracing itself patches some of torch's.
        return first if kinds[0].__module__.startswith("torch.") else [*first, link], MISSING


@functools.cache
def is_model_code(module: str | None) -> bool:
    """Whether a module may be part of a model or a loss, wherever it is installed."""
    package = str(module).partition(".")[0]
    is_library = package in _TRACERS_OWN or package in sys.stdlib_module_names
    is_library |= package.startswith("namedtuple_")
    return not is_library or str(module).startswith(_MODELS_OWN)


def _contents(value: Any, depth: int = DEEPEST) -> Iterator[Any]:
    yield value
    is_container = issubclass(type(value), (*_MUTABLE, tuple))
    if is_container and depth and len(value) <= LARGEST_CONTAINER:
        for item in entries(value).values():
            yield from _contents(item, depth - 1)


def _has_small_content(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.size <= LARGEST_ARRAY and not value.dtype.hasobject
    return type(value) is set and len(value) <= LARGEST_CONTAINER


def _name_of(owner: Any) -> str:
    return owner.__name__ if isinstance(owner, type | types.ModuleType) else type(owner).__name__
