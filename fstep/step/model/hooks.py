"""The hooks of a model's parameters, and those that a model adds to itself as it runs."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fstep.core import nest
from fstep.core.internals import gradient_hooks, hooks_since, in_func_transform, tensor_tables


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
        by_name = {name: hooks.post_accumulate for name, hooks in self.by_name.items()}
        if not torch.compiler.is_dynamo_compiling() and RemovableHandle.next_id != self._next_id:
            # The forward pass may have added some, to the copies.
            by_name = {k: by_name.get(k, ()) + gradient_hooks(copies[k])[1] for k in grads}
        for name, hooks in by_name.items():
            if hooks and name in grads:
                param = copies[name]
                with torch.no_grad():
                    param.grad = grads[name].clone()  # Autograd may give two the same tensor.
                    for hook in hooks:
                        hook(param)
                grads = {k: g for k, g in (grads | {name: param.grad}).items() if g is not None}
                param.grad = None
        return grads


def settle_new_hooks(
    modules: Collection[nn.Module],
    undone: Mapping[nn.Module, Mapping[str, Any]],
    first_id: int,
    is_step: bool,
) -> bool:
    """Keep hooks that a model has added at first use in line with its note that it has done so.

    If the note is plainly a flag that a step has undone, the hooks go too. So they do with a new
    parameter, as pruning makes. Otherwise they stay, and the attributes that were undone come back,
    as in a torch loop. Returns whether they have.
    """
    hooks = [hook for module in modules for hook in hooks_since(module, first_id)]
    if not hooks:
        return False
    kept = (leaf for module in modules for _, leaf in nest.named_leaves(vars(module)))
    has_handle = any(type(leaf) is RemovableHandle and leaf.id >= first_id for leaf in kept)
    values = [value for found in undone.values() for value in found.values()]
    has_flag = is_step and not has_handle and any(value is True for value in values)
    if has_flag or any(isinstance(value, nn.Parameter) for value in values):
        for table, number in hooks:
            del table[number]
        return False
    for module, found in undone.items():
        for key, value in found.items():
            is_registered = key in tensor_tables(module)[1] or isinstance(value, nn.Module)
            is_tracked = any(x.requires_grad or in_func_transform() for x in nest.tensors_of(value))
            if not (is_registered or is_tracked):
                vars(module)[key] = value
    return True
