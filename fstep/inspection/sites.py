"""Where in the user's model an operation runs."""

import inspect
import os
from dataclasses import dataclass, replace
from pathlib import Path
from types import CodeType
from typing import Any, Literal

import torch
from torch import nn

from fstep.core.internals import latest_node_number, running_node

Place = Literal["batch", "state", "forward", "backward", "transform", "guard"]

_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")


@dataclass(frozen=True)
class Site:
    """The place of an operation or an input. `name` is that of a leaf, a module or a transform, and
    `kind` is a module's class.
    """

    place: Place
    name: str | None = None
    kind: str | None = None
    operation: str | None = None
    line: str | None = None
    microbatch: int | None = None

    def __str__(self) -> str:
        if self.operation is None:
            return f"{self.name}"
        if self.place == "transform":
            where = f"the transform {self.name}" if self.name else "the update"
        else:
            module = f"{self.name or 'the model'} ({self.kind})"
            owner = module if self.name is not None else self.kind or "the loss function"
            where = f"the {self.place} pass of {owner}"
        part = "" if self.microbatch is None else f", in microbatch {self.microbatch}"
        return f"{self.operation} in {where}{part}" + (f", at {self.line}" if self.line else "")


class Locator:
    """A function from a running operation to its `Site`. One of the backward pass gets the module
    and the line of its forward operation.

    Attributes:
        transform: The path of the transform that is running, once the update has begun.
        microbatch: The one that is running.
    """

    def __init__(self, model: Any, running: list[nn.Module], outermost: CodeType) -> None:
        modules = model.named_modules() if isinstance(model, nn.Module) else ()
        self._paths = {id(module): path for path, module in modules}
        self._running, self._outermost = running, outermost
        self._by_node: dict[int, Site] = {}
        self.transform: str | None = None
        self.microbatch: int | None = None

    def __call__(self, operation: str) -> Site:
        if self.transform is not None:
            return Site("transform", self.transform or None, None, operation, self._line())
        # A module that runs during the backward pass is an activation checkpoint's forward.
        if not self._running and (node := running_node()) is not None:
            return replace(self._forward_of(node.number), place="backward", operation=node.name)
        in_model = [module for module in self._running if id(module) in self._paths]
        module = next(reversed(in_model or self._running), None)
        kind = None if module is None else type(module).__name__
        name = self._paths.get(id(module))
        site = Site("forward", name, kind, operation, self._line(), self.microbatch)
        self._by_node.setdefault(latest_node_number(), site)
        return site

    def _forward_of(self, number: int) -> Site:
        if number not in self._by_node:  # Autograd adds nodes of its own, as for writes into views.
            number = max((known for known in self._by_node if known < number), default=number)
        return self._by_node.get(number, Site("forward"))

    def _line(self) -> str | None:
        """The innermost line of the user's own that is running."""
        frame = inspect.currentframe()
        while frame is not None and frame.f_code is not self._outermost:
            file = frame.f_code.co_filename
            if not file.startswith(_LIBRARIES):
                return f"{file}:{frame.f_lineno}"
            frame = frame.f_back
        return None
