"""The interface of a logger, and the rule that one never stops a run."""

import functools
import inspect
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from fstep.core import describe
from fstep.core.members import by_member, member_name
from fstep.distributed.world import World, initialized_world, world
from fstep.loop.loggers.values import columns_of, flattened, readable

_METHODS = "write", "write_members", "log", "progress", "state_dict", "load_state_dict", "close"


class Logger:
    """The base class of the places that rows of metrics go to. A logger of your own overrides
    `write`, and perhaps the other methods.

    An error in `write` becomes a warning, once for each kind, and the next row is tried as usual.
    Among several ranks, only rank 0 calls these methods, also those of a subclass.

    >>> class Printer(Logger):
    ...     def write(self, row, step):
    ...         print(step, row)
    >>> with Printer() as logger:
    ...     logger.log({"eval": {"loss": 0.5}}, step=3)
    3 {'eval/loss': 0.5}
    """

    _world: World | None = None

    def __new__(cls, *args: Any, **options: Any) -> Self:
        logger = super().__new__(cls)  # A subclass need not call `super().__init__`.
        logger._world = initialized_world()
        return logger

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in (*_METHODS, "__enter__", "__exit__"):
            if inspect.isfunction(method := vars(cls).get(name)):
                setattr(cls, name, _unless_silent(method, name))

    @property
    def is_silent(self) -> bool:
        """True on every rank but 0. An `__init__` that opens something can ask first."""
        return (self._world or world()).rank != 0

    def log(self, values: Mapping[str, Any], *, step: Any) -> None:
        """Record numbers, text, `Histogram`s and `Image`s. Nested dicts give names like "a/b".

        A tensor is read here, which waits for its device. `Output`s are passed over.

        Args:
            values: The values by name.
            step: The step that they belong to. Given the `step` of a stacked state, a value may
                have an entry for each member.

        Raises:
            TypeError: `values` is not a dict, or `step` is not a whole number.
        """
        if not isinstance(values, Mapping):
            raise TypeError(f"log takes a dict of values by name, not {describe(values)}.")
        steps = by_member(step) if getattr(step, "ndim", 0) == 1 else None
        members: list[dict[str, Any]] = [{} for _ in steps or ()]
        try:
            step = operator.index(max(steps) if steps else step)
        except TypeError:
            raise TypeError(f"step must be a whole number, not {step!r}.") from None
        if self.is_silent:
            return
        row = {}
        for name, value in flattened(values):
            if members and (numbers := by_member(value, len(members))):
                for own, number in zip(members, numbers, strict=True):
                    own |= {} if number is None else {name: number}
                continue
            if type(value) is not float:
                value = self._attempt(f"log {name!r}", readable, value)
            if value is not None:
                row[name] = value
        if any(members):
            self._attempt("write", self.write_members, row, members, step)
        else:
            self._attempt("write", self.write, row, step)

    def write(self, row: dict[str, Any], step: int) -> None:
        """Store a flat row. Pass over the kinds of value that cannot be shown.

        Args:
            row: Floats, integers, strings, `Histogram`s and `Image`s, by name.
            step: The step that they belong to.
        """
        raise NotImplementedError("a logger must define write(row, step)")

    def write_members(
        self, row: dict[str, Any], members: Sequence[dict[str, Any]], step: int
    ) -> None:
        """Store a sweep's row. By default it goes to `write`, with names like "loss/member_3".

        Args:
            row: What the members have in common.
            members: Each member's numbers by name. One that has stopped has none.
            step: The step that they belong to.
        """
        own = {member_name(k, i): x for i, values in enumerate(members) for k, x in values.items()}
        self.write(own | row, step)

    def progress(self, step: int, *, total: int | None = None) -> None:
        """Say how far the run is. Cheap enough for every step.

        Args:
            step: The number of steps so far.
            total: The number of steps in the run, if it is known.
        """

    def state_dict(self) -> dict[str, Any]:
        """Describe what a resumed run needs in order to go on with this log.

        Returns:
            Plain data for `load_state_dict`.
        """
        return {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go on with the log of an earlier process. Call it before the first `log`.

        Args:
            saved: What `state_dict` returned.
        """

    def close(self) -> None:
        """Write out what is left."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._attempt("close", self.close)

    def _attempt(self, what: str, function: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        """What the function returns, or `None` and a warning."""
        try:
            return function(*args, **kw)
        except Exception as error:
            if (what, type(error)) not in self._failures:
                self._failures.add((what, type(error)))
                warnings.warn(
                    f"{type(self).__name__} could not {what}: {type(error).__name__}: {error}. "
                    "The run goes on.",
                    RuntimeWarning,
                    stacklevel=3,
                )
            return None

    @functools.cached_property
    def _failures(self) -> set[tuple[str, type]]:
        return set()


def _unless_silent(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(self: Logger, /, *args: Any, **options: Any) -> Any:
        if not self.is_silent:
            return method(self, *args, **options)
        return self if name == "__enter__" else {} if name == "state_dict" else None

    return guarded


class Loggers(Logger):
    """A logger that passes everything on to several others. If one fails, it warns and spares the
    rest.

    Args:
        *loggers: The loggers.

    Raises:
        TypeError: An argument is not a logger.
    """

    def __init__(self, *loggers: Logger) -> None:
        self._members: dict[str, Logger] = {}
        for logger in loggers:
            if not isinstance(logger, Logger):
                raise TypeError(
                    f"Expected a logger, got {describe(logger)}. One of your own is a subclass of "
                    "fstep.Logger that defines write(row, step)."
                )
            # By name, not by position: adding a logger must not orphan another's saved state.
            name = type(logger).__name__
            while name in self._members:
                name += "+"
            self._members[name] = logger
        self._watchers = [each for each in loggers if type(each).progress is not Logger.progress]

    @property
    def is_silent(self) -> bool:
        """Each member decides for itself: one may have been made `alone`."""
        return False

    def write(self, row: dict[str, Any], step: int) -> None:
        for logger in self._members.values():
            logger._attempt("write", logger.log, row, step=step)

    def write_members(
        self, row: dict[str, Any], members: Sequence[dict[str, Any]], step: int
    ) -> None:
        values = columns_of(members)
        for logger in self._members.values():
            logger._attempt("write", logger.log, values | row, step=np.full(len(members), step))

    def progress(self, step: int, *, total: int | None = None) -> None:
        for logger in self._watchers:
            logger._attempt("show progress", logger.progress, step, total=total)

    def state_dict(self) -> dict[str, Any]:
        saved = {k: m._attempt("save its state", m.state_dict) for k, m in self._members.items()}
        return {name: entry for name, entry in saved.items() if entry}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name, logger in self._members.items():
            if name in saved:
                logger._attempt("resume", logger.load_state_dict, saved[name])

    def close(self) -> None:
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        for logger in self._members.values():
            logger._attempt("start", logger.__enter__)
        return self

    def __exit__(self, *exception: Any) -> None:
        for logger in self._members.values():
            logger._attempt("close", logger.__exit__, *exception)
