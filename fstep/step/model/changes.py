"""Telling the user of what happens to a module that a step cannot follow."""

import logging
import warnings
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from fstep.core import listing, tree
from fstep.core.contexts import exclusive

_mode, _requires_grad = attrgetter("training"), attrgetter("requires_grad")

# Each model's settings when steps were made of it. One step's are no news to another.
_settings_of_steps: WeakKeyDictionary[nn.Module, list[Any]] = WeakKeyDictionary()

ADDED = (
    "The model got {} after its step was made. That is not in the state, so it is neither trained "
    "nor saved. Make the step once the model is complete."
)
ALIASED = (
    "{} share memory in the model, but each has its own in the state, so they will drift apart. "
    "To tie two weights, make them one object, as in `head.weight = embedding.weight`. For a view "
    "such as a transpose, compute it in `forward`."
)
UNDONE = (
    "The model changed its attribute {} during a step. A step is pure, so the change was undone. "
    "That does no harm to a cache, but a value that must last belongs in a buffer that exists from "
    "the start, or in the carry."
)
WRITTEN = (
    "The model wrote into its attribute {}, a tensor that is not in the state. It will not be "
    "saved, nor rolled back when a step is refused. Make it a buffer."
)
_MODE = (
    "The mode of {} has changed since the step was made, which has no effect on the step. Make a "
    "new one with allow_eval_mode=True. It takes the same state."
)
_REQUIRES_GRAD = (
    "requires_grad of {} has changed since the step was made, which has no effect on the step. "
    "Make a new one, and call its init(state=state)."
)


class Notices:
    """Warnings about one model, in which no name comes up twice."""

    def __init__(self) -> None:
        self._given: set[tuple[str, str]] = set()

    def give(self, message: str, names: Iterable[str], *, is_sure: bool = True) -> None:
        """Warn of those names that are new. What may be harmless only goes to the log."""
        if news := [name for name in names if (message, name) not in self._given]:
            self._given.update((message, name) for name in news)
            if is_sure:
                warnings.warn(message.format(listing(news)), stacklevel=1)
            else:
                logging.getLogger("fstep").warning(message.format(listing(news)))


class Settings:
    """The modes of a model's modules and `requires_grad` of its parameters, as a step has them."""

    def __init__(self, model: nn.Module, notices: Notices) -> None:
        modules, params = dict(model.named_modules()), dict(model.named_parameters())
        self._modules, self._params = list(modules.values()), list(params.values())
        self._names, self._notices = (list(modules), list(params)), notices
        self._own = self._last = self._read()
        self._known = _settings_of_steps.setdefault(model, [])
        self._known += [] if self._own in self._known else [self._own]

    def check(self) -> None:
        """Warn of a change, but not of `model.eval()` or `model.train()`, as for `generate`."""
        if self._read() == self._last:
            return
        with exclusive():  # Another thread's step may have had the model.
            modes, flags = self._last = self._read()
        if len(set(modes)) > 1 and all(modes != known[0] for known in self._known):
            names = _differing(self._names[0], modes, self._own[0])
            self._notices.give(_MODE, names, is_sure=False)  # It may be meant for another use.
        if all(flags != known[1] for known in self._known):
            self._notices.give(_REQUIRES_GRAD, _differing(self._names[1], flags, self._own[1]))

    def _read(self) -> tuple[list[bool], list[bool]]:
        return list(map(_mode, self._modules)), list(map(_requires_grad, self._params))


def _differing(names: list[str], now: list[bool], before: list[bool]) -> list[str]:
    return [name or "the model" for name, a, b in zip(names, now, before, strict=True) if a != b]


def undone_state(changed: Mapping[str, Any], before: Mapping[str, Any]) -> dict[str, bool]:
    """Of a module's changed attributes, those that a later call might miss, and if that is sure.

    A tensor may be a cache, and so may the numbers that change with one. A tensor that requires a
    gradient is of use to this call only.
    """
    tensors = {
        key: leaves
        for key, value in changed.items()
        if (leaves := [leaf for leaf in tree.leaves(value) if isinstance(leaf, Tensor)])
    }
    detached = [key for key, held in tensors.items() if not any(t.requires_grad for t in held)]
    numbers = [k for k in changed if type(before.get(k)) in (bool, int, float)]
    numbers = [key for key in numbers if key in tensors or before[key] != changed[key]]
    layers = [k for k, x in changed.items() if isinstance(x, nn.Module) and [*x.parameters()]]
    undone = dict.fromkeys(detached, False) | dict.fromkeys(numbers, not tensors)
    return undone | dict.fromkeys(layers, True)
