"""Running a model, module or pytree, on weights that are not its own."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from fstep.core import FrozenDict, describe, listing, tree
from fstep.core.internals import gradient_hooks, tensor_tables, transient_buffers
from fstep.core.numerics import is_inexact

Result = TypeVar("Result")

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class Weights(NamedTuple):
    """A model's tensors by name: the trainable parameters, the frozen ones and the buffers."""

    params: FrozenDict[Tensor]
    frozen: FrozenDict[Tensor]
    buffers: FrozenDict[Tensor]


class Binding:
    """A model as named tensors, and a way to call it with others in their place.

    Attributes:
        weights: The model's own tensors. One that it holds in several places is there once.
        transient: The buffers that are no part of a `state_dict`, such as caches.
        hooks: The gradient hooks that parameters have.
        flattened: The weights that a recurrent layer moves into one buffer, for cuDNN.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.weights = self.read()
        self.transient: set[str] = set()
        self.flattened: set[str] = set()
        params = self.weights.params
        self.hooks = {k: gradient_hooks(p) for k, p in params.items() if gradient_hooks(p)}

    def read(self) -> Weights:
        """The tensors that the model has now."""
        raise NotImplementedError

    def lend(self, tensors: Mapping[str, Tensor]) -> Any:
        """The model, with `tensors` in place of its own. Call this within `preserved`."""
        raise NotImplementedError

    def call(
        self, tensors: Mapping[str, Tensor], function: Callable[[Any], Result]
    ) -> tuple[Result, dict[str, Tensor]]:
        """`function` of the model with `tensors`, and the tensors that the model has after it.

        The backward pass belongs inside `function`: activation checkpointing runs the model again.
        """
        return function(self.lend(tensors)), dict(tensors)

    def preserved(self, *, set_modes: bool = True) -> AbstractContextManager[None]:
        """A context that puts the model into the binding's modes, and restores them after."""
        return nullcontext()


def binding_for(model: Any, *, training: bool | None = None) -> Binding:
    """The binding of a module or a pytree. `training` sets the mode of all submodules."""
    return ModuleBinding(model, training) if isinstance(model, nn.Module) else TreeBinding(model)


class ModuleBinding(Binding):
    """The binding of an `nn.Module`.

    This swaps a module's tensors as `torch.func.functional_call` does. That function cannot span a
    `with` block, and it leaves a submodule that is registered twice corrupted.
    """

    def __init__(self, model: nn.Module, training: bool | None) -> None:
        super().__init__(model)
        self._modules = dict(model.named_modules())
        self._trains = training is not False
        self._reported: set[str] = set()
        self._modes = [m.training if training is None else training for m in model.modules()]
        names = {id(tensor): name for group in self.weights for name, tensor in group.items()}
        self._slots = [
            (module, kind, key, names[id(tensor)])
            for module in self._modules.values()
            for kind, table in enumerate(tensor_tables(module))
            for key, tensor in table.items()
            if tensor is not None
        ]
        self.transient = {name for m, _, key, name in self._slots if key in transient_buffers(m)}
        self.flattened = {name for m, *_, name in self._slots if isinstance(m, nn.RNNBase)}

    def read(self) -> Weights:
        params = once_each(self.model.named_parameters(remove_duplicate=False))
        buffers = once_each(self.model.named_buffers(remove_duplicate=False))
        for name, tensor in [*params.items(), *buffers.items()]:
            if isinstance(tensor, (nn.UninitializedParameter, nn.UninitializedBuffer)):
                raise ValueError(
                    f"{name} belongs to a lazy module and has no shape yet. Run the model on one "
                    "batch before making a step."
                )
        return _sort(params, buffers, lambda p: p.requires_grad)

    def lend(self, tensors: Mapping[str, Tensor]) -> Any:
        self._swap([tensors[name] for *_, name in self._slots])
        return self.model

    def call(
        self, tensors: Mapping[str, Tensor], function: Callable[[Any], Result]
    ) -> tuple[Result, dict[str, Tensor]]:
        with self.preserved():
            originals = self._swap([tensors[name] for *_, name in self._slots])
            try:
                result = function(self.model)
            finally:
                used = self._swap(originals)
        after = dict(tensors)
        for (*_, name), tensor in zip(self._slots, used, strict=True):
            if tensor is not None and tensor is not tensors[name]:  # `self.buffer = ...`
                after[name] = tensor
        return result, after

    def preserved(self, *, set_modes: bool = True) -> AbstractContextManager[None]:
        if torch.compiler.is_dynamo_compiling():
            return nullcontext()  # The step has done this once, outside Dynamo's graph.
        return self._preserved(set_modes)

    @contextmanager
    def _preserved(self, set_modes: bool) -> Iterator[None]:
        saved = [
            (path, vars(m), dict(vars(m)), [dict(table.items()) for table in tensor_tables(m)])
            for path, m in self._modules.items()
        ]
        try:
            for module, mode in zip(self._modules.values(), self._modes, strict=True):
                if set_modes and module.training != mode:
                    module.training = mode
            yield
        finally:
            undone: dict[str, bool] = {}
            for path, attributes, before, tables in saved:
                current = tensor_tables(self._modules[path])
                changes = _undone_state(before, attributes, tables[1], current[1])
                undone |= {f"{path}.{key}".lstrip("."): sure for key, sure in changes.items()}
                _restore(attributes, before)
                for table, entries in zip(current, tables, strict=True):
                    _restore(table, entries)
        if set_modes and self._trains:
            self._report(undone)

    def _report(self, undone: dict[str, bool]) -> None:
        if news := [name for name in undone if name not in self._reported]:
            self._reported.update(news)
            message = (
                f"The model changed its attribute {listing(news)} during a step. A step is pure, "
                "so the change was undone. That does no harm to a cache, but a value that must "
                "last belongs in a buffer that exists from the start, or in the carry."
            )
            if any(undone[name] for name in news):
                warnings.warn(message, stacklevel=1)
            else:
                logging.getLogger("fstep").warning(message)

    def _swap(self, tensors: list[Tensor]) -> list[Tensor]:
        replaced = []
        for (module, kind, key, _), tensor in zip(self._slots, tensors, strict=True):
            table = tensor_tables(module)[kind]
            replaced.append(table[key])
            table[key] = tensor
        return replaced


class TreeBinding(Binding):
    """The binding of a model that is a pytree of tensors.

    Leaves are named by their paths. Integers are buffers, and only an `nn.Parameter` can be frozen,
    since a plain tensor has `requires_grad=False` without anyone having meant it.
    """

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        names = {id(tensor): name for group in self.weights for name, tensor in group.items()}
        self._names = tree.map(lambda leaf: names[id(leaf)], model)

    def read(self) -> Weights:
        paths = [".".join(map(str, path)) for path in tree.paths(self.model)]
        named = list(zip(paths, tree.leaves(self.model), strict=True))
        for name, leaf in named:
            if not isinstance(leaf, Tensor):
                raise TypeError(
                    f"model must be an nn.Module or a pytree of tensors, but {name or 'it'} is "
                    f"{describe(leaf)}. Several modules go into one nn.ModuleDict."
                )
            if paths.count(name) > 1:
                raise ValueError(f"Two leaves of the model would both be named {name!r}.")
        params = once_each((k, t) for k, t in named if is_inexact(t))
        buffers = once_each((k, t) for k, t in named if not is_inexact(t))
        return _sort(params, buffers, lambda p: p.requires_grad or not isinstance(p, nn.Parameter))

    def lend(self, tensors: Mapping[str, Tensor]) -> Any:
        return tree.map(lambda name: tensors[name], self._names)


def once_each(named: Any) -> FrozenDict[Any]:
    """Each object under the first of its names, with the others as its aliases."""
    tensors: dict[str, Tensor] = {}
    names: dict[int, list[str]] = {}
    for name, tensor in named:
        names.setdefault(id(tensor), []).append(name)
        tensors[names[id(tensor)][0]] = tensor
    return FrozenDict(tensors, {first: tuple(rest) for first, *rest in names.values() if rest})


def _sort(
    params: FrozenDict[Tensor], buffers: FrozenDict[Tensor], trains: Callable[[Tensor], bool]
) -> Weights:
    return Weights(
        FrozenDict({name: p for name, p in params.items() if trains(p)}, params.aliases),
        FrozenDict({name: p for name, p in params.items() if not trains(p)}),
        buffers,
    )


def _restore(table: Any, saved: dict[str, Any]) -> None:
    if isinstance(table, dict):
        table.clear()
        table.update(saved)
    else:  # A scripted module's tables have fixed keys.
        for key, value in saved.items():
            table[key] = value


def _undone_state(
    before: dict[str, Any], after: dict[str, Any], buffers: dict[str, Any], new_buffers: Any
) -> dict[str, bool]:
    """The attributes whose change a later call might miss, and whether that is sure.

    A tensor may be a cache, and so may the numbers that change with one. A tensor that requires a
    gradient is of use to this call only.
    """
    changed = {key: value for key, value in after.items() if before.get(key) is not value}
    changed |= {k: b for k, b in new_buffers.items() if buffers.get(k) is None and b is not None}
    if not changed:
        return {}
    tensors = {
        key: leaves
        for key, value in changed.items()
        if (leaves := [leaf for leaf in tree.leaves(value) if isinstance(leaf, Tensor)])
    }
    detached = [key for key, held in tensors.items() if not any(t.requires_grad for t in held)]
    numbers = [k for k in changed if type(before.get(k)) in (bool, int, float) and k != "training"]
    numbers = [key for key in numbers if key in tensors or before[key] != changed[key]]
    return dict.fromkeys(detached, False) | dict.fromkeys(numbers, not tensors)
