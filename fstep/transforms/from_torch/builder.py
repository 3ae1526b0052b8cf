"""How to build a torch optimizer whose options may be hypers and schedules."""

import inspect
import numbers
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fstep.core import describe
from fstep.core.hyper import Hyper, Number, Schedule, resolve
from fstep.transforms.from_torch.optimizer_state import parts_of
from fstep.transforms.optimizers.layerwise_decay import LayerwiseRate

Place = tuple[str, int | None]  # An option, and a position in it if it is a tuple.


class OptimizerBuilder:
    """A torch optimizer's class and options, from which each update builds an instance.

    Attributes:
        changing: The hypers and schedules among the options.
        samples: A value for each of them, with which the class is constructed.
        lr: Its rate, if that is a plain number.
        known: The names of all its options, given or not.
    """

    def __init__(self, cls: type[Optimizer], options: Mapping[str, Any]) -> None:
        _require_optimizer_class(cls)
        if any(isinstance(option, LayerwiseRate) for option in options.values()):
            raise TypeError(
                "from_torch takes no layerwise_decay. Give each layer its own from_torch, with "
                "fstep.partition."
            )
        defaults = {
            name: parameter.default
            for base in reversed(cls.__mro__[:-1])
            for name, parameter in inspect.signature(base).parameters.items()
        }
        self.cls, self.name = cls, cls.__name__
        self.known = {*defaults, *options}
        lr = options.get("lr", defaults.get("lr"))
        self.lr = float(lr) if isinstance(lr, numbers.Real) else None
        self.options = dict(options)
        self.changing: dict[Place, Number] = {
            (name, index): value
            for name, option in options.items()
            for index, value in _items(option)
            if isinstance(value, Hyper | Schedule)
            or (callable(value) and (name == "lr" or _is_numeric(defaults.get(name))))
        }
        self.samples = [_sample(number) for number in self.changing.values()]

    def build(self, params: Sequence[Tensor]) -> Optimizer:
        options = dict(self.options)
        for place, sample in zip(self.changing, self.samples, strict=True):
            _write(options, place, sample)
        optimizer = self.cls(list(params), **options)
        for group in _groups(optimizer):
            if group.get("foreach", False) is None:  # torch's choice on a GPU cannot be traced.
                group["foreach"] = False
        return optimizer

    def setter(self, optimizer: Optimizer) -> Callable[[Sequence[Any]], None]:
        """For a new optimizer, what writes values into its groups, as torch's schedulers do."""
        holders = []
        for (name, index), sample in zip(self.changing, self.samples, strict=True):
            groups = [g for g in _groups(optimizer) if (index, sample) in _items(g.get(name))]
            if not groups:
                raise ValueError(
                    f"{self.name} does not keep {name} in its param_groups as it was given, so it "
                    "cannot be a hyper or a schedule. Give a plain number."
                )
            holders.append(groups)

        def set_numbers(values: Sequence[Any]) -> None:
            for place, groups, value in zip(self.changing, holders, values, strict=True):
                for group in groups:
                    _write(group, place, value)

        return set_numbers

    def __repr__(self) -> str:
        """The same in every process."""
        options = ", ".join(f"{name}={value!r}" for name, value in sorted(self.options.items()))
        return re.sub(" at 0x[0-9a-fA-F]+", "", f"{self.cls.__module__}.{self.name}({options})")


def closure_error(name: str) -> TypeError:
    return TypeError(
        f"from_torch: {name} needs a closure, to evaluate the loss again, but a transform gets one "
        "gradient for each call. Use an optimizer that does without. Other ways to take "
        "gradients, such as SAM's, go into make_step(gradients=...)."
    )


def _require_optimizer_class(cls: Any) -> None:
    if isinstance(cls, Optimizer):
        raise TypeError(
            f"from_torch takes a class and its options, as in from_torch({type(cls).__name__}, "
            "lr=0.1), not an instance. make_step finds the parameters."
        )
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise TypeError(
            f"from_torch takes a subclass of torch.optim.Optimizer, not {describe(cls)}."
        )
    closure = inspect.signature(cls.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise closure_error(cls.__name__)


def _groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [group for part in parts_of(optimizer).values() for group in part.param_groups]


def _items(option: Any) -> Iterator[tuple[int | None, Any]]:
    yield from enumerate(option) if isinstance(option, tuple | list) else [(None, option)]


def _is_numeric(default: Any) -> bool:
    return any(isinstance(value, numbers.Real) for _, value in _items(default))


def _write(options: dict[str, Any], place: Place, value: Any) -> None:
    name, index = place
    if index is not None:
        value = tuple(value if i == index else old for i, old in enumerate(options[name]))
    options[name] = value


def _sample(number: Number) -> float:
    """Its first value, unless that is 0, for which a class may leave out a part of its state."""
    starts: Any = None  # Without a state, each hyper has its starting value.
    return float(resolve(number, torch.tensor(0), starts)) or 1e-3
