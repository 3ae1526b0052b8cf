"""Emptying a model whose parameters have gone to a state."""

import gc
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from fstep.core import listing


def move_to_meta(model: Any, params: Mapping[str, Tensor]) -> None:
    """Put all the parameters on the meta device, or none.

    Each stays the same object. `model.to("meta")` would untie weights, and leave their memory
    with whatever else refers to them, such as an evaluation step.
    """
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    if _held_elsewhere(modules, params):
        gc.collect()  # The other module may be garbage.
        if names := _held_elsewhere(modules, params):
            raise ValueError(
                f"{listing(names, 3)} cannot be donated, since a module outside the model has it "
                "too, and would lose it. Give that one a copy, or make both part of one model."
            )
    with ExitStack() as stack:
        for layer in (module for module in modules if isinstance(module, nn.RNNBase)):
            layer._flat_weight_refs = []  # No tensor with a weak reference can be swapped.
            stack.callback(layer._init_flat_weights)
        _swap_all(params)


def _held_elsewhere(modules: list[nn.Module], params: Mapping[str, Tensor]) -> list[str]:
    """torch computes some operations with a weight on meta, and gives uninitialized memory."""
    own = set(map(id, modules))
    others = (x for x in gc.get_objects() if issubclass(type(x), nn.Module) and id(x) not in own)
    held = {id(p) for module in others for p in _own_params(module)}
    return [name for name, param in params.items() if id(param) in held]


def _own_params(module: nn.Module) -> Iterable[Tensor]:
    """Another thread may not have finished making it, and a scripted one has no plain dict."""
    table = vars(module).get("_parameters")
    return list(table.values()) if isinstance(table, dict) else ()


def _swap_all(params: Mapping[str, Tensor]) -> None:
    swapped: list[tuple[Tensor, Tensor]] = []
    for name, param in params.items():
        empty = on_meta(param)
        try:
            torch.utils.swap_tensors(param, empty)
        except RuntimeError as error:
            for pair in swapped:
                torch.utils.swap_tensors(*pair)
            raise ValueError(
                f"{name} cannot be donated, since something still uses it, such as a view or the "
                "result of a forward pass. Delete that first."
            ) from error
        swapped.append((param, empty))


def on_meta(param: Tensor) -> Tensor:
    """A parameter of the same class and with the same attributes, but without values."""
    empty = param.detach().to("meta")
    if isinstance(param, nn.Parameter):
        empty = nn.Parameter(empty, param.requires_grad)
    empty.__class__ = type(param)
    empty.__dict__ = vars(param) | vars(empty)
    return empty
