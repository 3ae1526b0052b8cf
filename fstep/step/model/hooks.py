"""The gradient hooks of a model's parameters, which a step runs on its own copies of them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fstep.core.internals import gradient_hooks


class Hooks(NamedTuple):
    """What was given to a tensor's `register_hook` and `register_post_accumulate_grad_hook`."""

    on_gradient: tuple[Callable[..., Any], ...]
    post_accumulate: tuple[Callable[..., Any], ...]


class ParameterHooks:
    """The hooks that some parameters have.

    Attributes:
        by_name: Those that the last `read` found.
    """

    def __init__(self, params: Mapping[str, Tensor]) -> None:
        self._params, self._next_id = params, -1
        self.by_name: dict[str, Hooks] = {}

    def read(self) -> dict[str, Hooks]:
        """Look again. It takes no time unless there are hooks, or torch has numbered a new one."""
        names = self.by_name if RemovableHandle.next_id == self._next_id else self._params
        self._next_id = RemovableHandle.next_id
        if names:
            found = {name: Hooks(*gradient_hooks(self._params[name])) for name in names}
            self.by_name = {name: hooks for name, hooks in found.items() if any(hooks)}
        return self.by_name

    def register_on(self, copies: Mapping[str, Tensor]) -> None:
        for name, hooks in self.by_name.items():
            for hook in hooks.on_gradient if name in copies else ():
                copies[name].register_hook(hook)

    def after_backward(
        self, copies: Mapping[str, Tensor], grads: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """The gradients as the post-accumulate hooks leave them in `.grad`."""
        for name, hooks in self.by_name.items():
            if hooks.post_accumulate and name in grads:
                param = copies[name]
                with torch.no_grad():
                    param.grad = grads[name].clone()  # Autograd may give two the same tensor.
                    for hook in hooks.post_accumulate:
                        hook(param)
                grads = {k: g for k, g in (grads | {name: param.grad}).items() if g is not None}
                param.grad = None
        return grads
