"""Running a model, module or pytree, on weights that are not its own."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fstep.core import FrozenDict, describe, tree
from fstep.core.internals import is_dtensor, tensor_tables, transient_buffers, write_count
from fstep.core.numerics import is_inexact
from fstep.core.tracing import watch
from fstep.step.model.aliases import overlapping
from fstep.step.model.changes import (
    ADDED,
    ALIASED,
    UNDONE,
    WRITTEN,
    Notices,
    Settings,
    undone_state,
)
from fstep.step.model.hooks import ParameterHooks, settle_new_hooks
from fstep.step.model.snapshot import ModuleSnapshot

Result = TypeVar("Result")

ModuleSelector = str | Sequence[str] | Callable[[str, nn.Module], bool]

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
        was_donated: Whether a state has taken the model's parameters.
    """

    was_donated = False

    def __init__(self, model: Any) -> None:
        self.model = model
        self.weights = self.read()
        self.transient: set[str] = set()
        self.flattened: set[str] = set()
        self.hooks = ParameterHooks(self.weights.params)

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
        if not torch.compiler.is_dynamo_compiling():
            self.refresh()
            watch(self.refresh)
        return function(self.lend(tensors)), dict(tensors)

    def start_training(self) -> None:
        """Note the model as a training step finds it, and warn of what that cannot follow."""
        self.hooks.read()

    def refresh(self) -> Any:
        """Look at what the user may have changed between calls. Returns the hooks."""
        return self.hooks.read()

    def preserved(self, *, set_modes: bool = True) -> AbstractContextManager[None]:
        """A context that puts the model into the binding's modes, and restores them after."""
        return nullcontext()


def binding_for(model: Any, *, training: bool | None = None) -> Binding:
    """The binding of a module or a pytree. `training` sets the mode of all submodules."""
    if not isinstance(model, nn.Module):
        return TreeBinding(model)
    has_dtensors = any(map(is_dtensor, model.parameters()))
    return (DTensorBinding if has_dtensors else ModuleBinding)(model, training)


class ModuleBinding(Binding):
    """The binding of an `nn.Module`.

    This swaps a module's tensors as `torch.func.functional_call` does. That function cannot span a
    `with` block, and it leaves a submodule that is registered twice corrupted.
    """

    def __init__(self, model: nn.Module, training: bool | None) -> None:
        super().__init__(model)
        self._modules = dict(model.named_modules())
        self._training, self._notices = training, Notices()
        self._modes = [m.training if training is None else training for m in model.modules()]
        self._settings: Settings | None = None
        self._outline: Any = None
        self._attributes: dict[str, Tensor] = {}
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
            if not torch.compiler.is_dynamo_compiling():
                # A parameter may have attributes, such as a flag that the loss looks for.
                for name, own in self.weights.params.items():
                    for key, value in vars(own).items():
                        vars(tensors[name]).setdefault(key, value)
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

    def start_training(self) -> None:
        if self._settings is None:
            self._settings = Settings(self.model, self._notices)
            self._attributes = self._tensor_attributes()
            self._outline = ModuleSnapshot(self._modules).outline()
            params, frozen, buffers = self.weights
            tensors = params | frozen | buffers | self._attributes
            for a, b in overlapping(tensors, params | buffers):  # A buffer may never change.
                self._notices.give(ALIASED, [f"{a} and {b}"], is_sure=a in params or b in params)

    def refresh(self) -> Any:
        if self._settings is not None:
            self._settings.check()
        return self.hooks.read()

    @contextmanager
    def _preserved(self, set_modes: bool) -> Iterator[None]:
        saved = ModuleSnapshot(self._modules)
        if set_modes:
            if self._outline != saved.outline():
                self._take_in_changes()
                saved = ModuleSnapshot(self._modules)
                self._outline = saved.outline()
            self.refresh()
            modes = ((vars(module), "training") for module in self._modules.values())
            slots = ((tensor_tables(module)[kind], key) for module, kind, key, _ in self._slots)
            watch(self.refresh, itertools.chain(modes, slots))
        writes = {name: write_count(tensor) for name, tensor in self._attributes.items()}
        first_hook = RemovableHandle.next_id
        try:
            for module, mode in zip(self._modules.values(), self._modes, strict=True):
                if set_modes and module.training != mode:
                    module.training = mode
            yield
        finally:
            new = saved.restore()
            if RemovableHandle.next_id != first_hook:
                changed = {self._modules[path]: found for path, found in new.items()}
                if settle_new_hooks(self._modules.values(), changed, first_hook, set_modes):
                    new = {}
        if set_modes and self._training is not False:
            undone = {
                _join(path, key): is_sure
                for path, found in new.items()
                for key, is_sure in undone_state(found, saved.attributes(path)).items()
            }
            self._notices.give(UNDONE, undone, is_sure=any(undone.values()))
            written = [k for k, x in self._attributes.items() if write_count(x) != writes[k]]
            self._notices.give(WRITTEN, written)

    def _take_in_changes(self) -> None:
        """Set the modes of modules that have been added, and tell of weights that have."""
        for module, kind, key, name in self._slots:
            if key not in tensor_tables(module)[kind]:
                raise ValueError(f"The model has lost {name} since its step was made.")
        known = set(map(id, self._modules.values()))
        slots, added = {(id(module), key) for module, _, key, _ in self._slots}, []
        for path, module in self.model.named_modules():
            if id(module) not in known:
                self._modules[f"{path} " if path in self._modules else path] = module
                self._modes.append(module.training if self._training is None else self._training)
            held = [key for key, p in tensor_tables(module)[0].items() if p is not None]
            held += [
                k
                for k, _ in module.named_buffers(recurse=False)
                if k not in transient_buffers(module)
            ]
            added += [_join(path, key) for key in held if (id(module), key) not in slots]
        self._attributes = self._tensor_attributes()
        self._notices.give(ADDED, added)

    def _tensor_attributes(self) -> dict[str, Tensor]:
        """The tensors that are neither parameters nor buffers, nor made by a hook at each call."""
        return {
            _join(path, key): value
            for path, module in self._modules.items()
            for key, value in vars(module).items()
            if isinstance(value, Tensor) and not hasattr(module, f"{key}_orig")
        }

    def _swap(self, tensors: list[Tensor]) -> list[Tensor]:
        replaced = []
        for (module, kind, key, _), tensor in zip(self._slots, tensors, strict=True):
            table = tensor_tables(module)[kind]
            replaced.append(table[key])
            table[key] = tensor
        return replaced


class DTensorBinding(ModuleBinding):
    """A binding that takes plain tensors, and gives the module `DTensor`s made of them.

    Each is this rank's part of a weight, or the whole. Its gradient comes back in the same form,
    summed over the ranks where the module has left it partial.
    """

    def __init__(self, model: nn.Module, training: bool | None) -> None:
        super().__init__(model, training)
        tensors = self.weights.params | self.weights.frozen
        self._split = {name: p for name, p in tensors.items() if is_dtensor(p)}

    def lend(self, tensors: Mapping[str, Tensor]) -> Any:
        return super().lend(self._distributed(tensors))

    def call(
        self, tensors: Mapping[str, Tensor], function: Callable[[Any], Result]
    ) -> tuple[Result, dict[str, Tensor]]:
        lent = self._distributed(tensors)
        result, after = super().call(lent, function)
        for name in self._split:
            if after[name] is not lent[name]:
                raise ValueError(
                    f"The model assigns to {name}, which is a DTensor. Write into it with `copy_`."
                )
        return result, after | {name: tensors[name] for name in self._split}

    def _distributed(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            **tensors,
            **{k: _distributed_like(own, tensors[k]) for k, own in self._split.items()},
        }


def _distributed_like(own: Any, tensor: Tensor) -> Tensor:
    from torch.distributed.tensor import DTensor

    mesh, placements = own.device_mesh, own.placements
    if tensor.shape == own.shape:
        return DTensor.from_local(tensor, mesh).redistribute(mesh, placements)
    return DTensor.from_local(tensor, mesh, placements, shape=own.shape, stride=own.stride())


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


def _join(path: str, key: str) -> str:
    return f"{path}.{key}".lstrip(".")
