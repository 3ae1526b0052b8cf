"""Activation checkpointing for a model's submodules, applied from outside."""

import copy
import functools
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from fstep.core import TrainState, nest, selected
from fstep.core.internals import hidden_from_dynamo, in_func_transform, tensor_tables, write_count
from fstep.core.sparse import is_sparse
from fstep.core.tracing import watch
from fstep.step.grad.objective import Objective
from fstep.step.grad.operators import is_first_order
from fstep.step.model.binding import ModuleSelector, once_each
from fstep.step.model.snapshot import ModuleSnapshot

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_SHARED = (ModuleType, Enum, torch.SymInt, torch.SymFloat, torch.SymBool)

_TRANSFORMED = (
    "remat= cannot recompute in a step that torch.func transforms, but for fstep's own sweeps and "
    "clip_per_example. Leave it out there, as with step.replace(remat=())."
)
_WRITES = (
    "remat: {} writes in place into {}, so it cannot be run again. Select other modules, or make "
    "the operation out of place, as with inplace=False."
)
_NOT_CALLED = (
    "remat={!r} has saved no memory, since the loss called none of its modules. Select those "
    "that are called, as `module(x)`."
)


class RematObjective(Objective):
    """An objective whose calls checkpoint the submodules that `remat` selects."""

    def __init__(self, *args: Any, remat: ModuleSelector, **options: Any) -> None:
        super().__init__(*args, **options)
        self._remat = Remat(self.binding.model, remat)

    def call(self, state: TrainState, function: Callable[[Any], Any]) -> Any:
        return super().call(state, self._remat.applied()(function))


class Remat:
    """The submodules whose activations are computed again in the backward pass, and not kept.

    Where one of them calls another, the outer one counts. So "layers.*" means each layer.
    """

    def __init__(self, model: Any, selector: Any) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                "remat= selects submodules of an nn.Module. For a pytree, call "
                "torch.utils.checkpoint.checkpoint in the loss."
            )
        self._selector: ModuleSelector = selector
        modules = once_each(model.named_modules(remove_duplicate=False))
        paths = {module: path or "the model" for path, module in modules.items()}
        # "*" matches the model's own empty name too, and to run all of it again saves nothing.
        chosen = [modules[path] for path in selected(selector, modules, "remat") if path] or [model]
        self._paths = {m: paths[m] for module in chosen for m in _callable_parts(module)}
        self._is_inside = self._was_called = False
        self._inner: set[nn.Module] = set()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A context for a forward and a backward pass, in which the modules are checkpointed."""
        own = {m: vars(m)["forward"] for m in self._paths if "forward" in vars(m)}
        watch(tuple, [(vars(module), "forward") for module in self._paths if module not in own])
        self._was_called, self._inner = False, set()
        for module in self._paths:
            call = functools.partial(self._call, module, module.forward)
            vars(module)["forward"] = functools.update_wrapper(call, module.forward, updated=())
        try:
            yield
        finally:
            for module in self._paths:
                del vars(module)["forward"]
            for module, forward in own.items():
                vars(module)["forward"] = forward
        if not self._was_called:
            warnings.warn(_NOT_CALLED.format(self._selector), stacklevel=1)

    @hidden_from_dynamo
    def _call(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._was_called = True
        if self._is_inside:  # For good: the model's own checkpointing may call it again, outside.
            self._inner.add(module)
        if module in self._inner or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if in_func_transform() and not is_first_order():
            raise ValueError(_TRANSFORMED)
        shared: list[Any] = []
        saved, start = _copied((args, kwargs), {}, shared), _Start(module, shared)
        tensors = [x for x in shared if isinstance(x, Tensor)]
        aliases: list[tuple[int, Tensor | None]] = []
        first = [(args, kwargs)]  # Taken out at once: a cache among them will refer to the graph.

        def run(*_: Tensor) -> Any:
            with ExitStack() as stack:
                if first:
                    args, kwargs = first.pop()
                else:
                    args, kwargs = _copied(saved, {}, [])
                    stack.enter_context(start.resumed())
                stack.callback(setattr, self, "_is_inside", self._is_inside)
                self._is_inside = True
                stack.enter_context(_DataAliases(aliases))
                return forward(*args, **kwargs)

        read: dict[str, list[Any]] = {
            "its input": tensors,
            "its parameters": list(module.parameters()),
        }
        writes = {what: list(map(write_count, group)) for what, group in read.items()}
        # torch rewinds the generators of these tensors' devices, and checks them for later writes.
        result = checkpoint(run, *filter(_is_plain, tensors), use_reentrant=False)
        unseen = {base for base, alias in aliases if alias is None or write_count(alias)}
        aliases.clear()
        for what, group in read.items():
            if list(map(write_count, group)) != writes[what] or unseen & set(map(id, group)):
                raise ValueError(_WRITES.format(self._paths[module], what))
        return result


class _DataAliases(TorchFunctionMode):
    """A context that notes what `.data` gives, by the id of its tensor, or `None` where it is set.
    A write through such an alias does not count as one of the tensor's."""

    def __init__(self, found: list[tuple[int, Tensor | None]]) -> None:
        super().__init__()
        self._found = found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__self__", None) is Tensor.data:
            self._found.append((id(args[0]), result))
        return result


class _Start:
    """What a module's forward pass began with: its attributes, hooks and tensors, and the states
    of the generators that torch's checkpointing does not rewind."""

    def __init__(self, module: nn.Module, arguments: list[Any]) -> None:
        self._modules = dict(module.named_modules())
        self._snapshot = ModuleSnapshot(self._modules)
        # BatchNorm's writes do not count as such, so there is no telling which need no copy.
        self._buffers = {b: b.clone() for b in module.buffers() if not is_sparse(b)}
        self._hooks = [
            (vars(m), {key: copy.copy(x) for key, x in vars(m).items() if _is_hook_table(key, x)})
            for m in self._modules.values()
        ]
        values = [x for m in self._modules.values() for x in vars(m).values()]
        self._generators = [random, np.random, *(x for x in values + arguments if _is_generator(x))]
        self._states = self._random_states()

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """A context in which all that is as it was, and whose changes to it are dropped."""
        now, states = ModuleSnapshot(self._modules), self._random_states()
        try:
            self._snapshot.restore()
            for attributes, tables in self._hooks:
                attributes.update(tables)
            self._set_random_states(self._states)
            fresh = {buffer: value.clone() for buffer, value in self._buffers.items()}
            for _, table in map(tensor_tables, self._modules.values()):
                for key, buffer in list(table.items()):
                    table[key] = fresh.get(buffer, buffer)
            yield
        finally:
            now.restore()
            self._set_random_states(states)

    def _random_states(self) -> list[Any]:
        return [_accessors(generator)[0]() for generator in self._generators]

    def _set_random_states(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            _accessors(generator)[1](state)


def _is_hook_table(key: str, value: Any) -> bool:
    return key.startswith("_forward_") and isinstance(value, dict)


def _is_generator(value: Any) -> bool:
    return issubclass(type(value), _GENERATORS) and type(value) is not random.SystemRandom


def _accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """The functions that get and set a generator's state."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state


def _callable_parts(module: nn.Module) -> list[nn.Module]:
    if not isinstance(module, _CONTAINERS):
        return [module]
    return [part for child in module.children() for part in _callable_parts(child)]


def _is_plain(tensor: Tensor) -> bool:
    return not (is_sparse(tensor) or tensor.is_inference())


def _copied(value: Any, memo: dict[int, Any], shared: list[Any]) -> Any:
    """A deep copy that shares modules, and the tensors and generators that it adds to `shared`.

    A layer may add to an object that it is given, such as a key-value cache.
    """
    if id(value) in memo:
        return memo[id(value)]
    memo[id(value)] = value
    copied: Callable[[Any], Any] = functools.partial(_copied, memo=memo, shared=shared)
    if isinstance(value, Tensor) or _is_generator(value):
        shared.append(value)
    elif (items := nest.children(value)) is not None:
        memo[id(value)] = nest.rebuild(value, {key: copied(x) for key, x in items.items()})
    elif _is_record(value):
        memo[id(value)] = fresh = copy.copy(value)
        vars(fresh).update({key: copied(x) for key, x in vars(value).items()})
    return memo[id(value)]


def _is_record(value: Any) -> bool:
    """Whether it is an ordinary object, with attributes that a layer might set."""
    return hasattr(value, "__dict__") and not (callable(value) or isinstance(value, _SHARED))
