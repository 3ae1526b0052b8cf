"""Values for the weights and buffers on the meta device that a file does not have."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fstep.core.contexts import exclusive
from fstep.core.internals import tensor_tables
from fstep.core.numerics import is_inexact
from fstep.step.model.donation import on_meta
from fstep.step.model.snapshot import ModuleSnapshot
from fstep.step.pretrained import libraries

_BLANK_BYTE = 0xA5


@contextmanager
def params_on_meta() -> Iterator[None]:
    """Put the parameters of the modules that are made inside a `with` block on the meta device.

    Unlike `torch.device("meta")`, it leaves their buffers and other tensors real. So those need be
    neither in the file that `step.init(weights=...)` reads, nor made again.

    >>> with params_on_meta():
    ...     norm = nn.BatchNorm1d(2)
    >>> norm.weight.is_meta, norm.running_var
    (True, tensor([1., 1.]))
    """
    made = WeakIdKeyDictionary()  # A weight that is registered twice is tied.

    def emptied(module: nn.Module, name: str, param: nn.Parameter | None) -> Any:
        if param is None or param.is_meta or isinstance(param, nn.UninitializedParameter):
            return None
        return made.setdefault(param, on_meta(param))

    with nn.modules.module.register_module_parameter_registration_hook(emptied):
        yield


def initial_values(model: Any, path: str, keys: Sequence[str]) -> dict[str, Tensor]:
    """What the model itself would start these tensors of one submodule with, on the CPU. Those
    for which it has no way are left out."""
    if not isinstance(model, nn.Module):
        return {}
    steps = path.split(".") if path else []
    lineage = [model.get_submodule(".".join(steps[:n])) for n in range(len(steps) + 1)]
    found = _initialized(lineage, steps, keys)
    return found if len(found) == len(keys) else _made_again(lineage[-1], keys) | found


def _initialized(lineage: list[Any], steps: list[str], keys: Sequence[str]) -> dict[str, Tensor]:
    """Run the initializers on blanks. The model's other tensors are on meta, and take no harm."""
    owner, modules = lineage[-1], dict(lineage[0].named_modules())
    with exclusive(), torch.no_grad(), torch.device("cpu"):
        saved = ModuleSnapshot(modules)
        try:
            for module in modules.values():
                for table in tensor_tables(module):
                    for key, x in list(table.items()):
                        if x is not None and module is owner and key in keys:
                            table[key] = _blank(x, "cpu")
                        elif x is not None and not x.is_meta:
                            table[key] = _blank(x, "meta")
            for initialize, *args in _initializers(lineage, steps):
                with suppress(NotImplementedError):  # It has read another weight's values.
                    initialize(*args)
            values = {key: getattr(owner, key).detach() for key in keys}
        finally:
            saved.restore()
    return {key: x for key, x in values.items() if not x.is_meta and not _has_blanks(x)}


def _initializers(lineage: list[Any], steps: list[str]) -> list[tuple[Any, ...]]:
    """In the order in which constructors run them: a parent may overrule its child."""
    for depth, layer in enumerate(lineage):
        if libraries.is_adapter_layer(layer) and steps[depth : depth + 1] != ["base_layer"]:
            return _of_adapters(layer, lineage)
    names = ("reset_parameters", "_reset_parameters")
    calls: list[tuple[Any, ...]]
    calls = [(getattr(m, k),) for m in reversed(lineage) for k in names if hasattr(type(m), k)]
    if depths := [n for n, module in enumerate(lineage) if libraries.is_pretrained_model(module)]:
        initialize = lineage[depths[-1]]._init_weights
        inside = reversed(lineage[depths[-1] :])
        calls += [(initialize, m) for m in inside if not libraries.is_adapter_layer(m)]
    return calls


def _of_adapters(layer: Any, lineage: list[Any]) -> list[tuple[Any, ...]]:
    """peft's other ways to start an adapter, such as PiSSA, need the base's values."""
    configs: Any = next((m.peft_config for m in lineage if hasattr(m, "peft_config")), {})
    ways = {name: getattr(config, "init_lora_weights", None) for name, config in configs.items()}
    if not hasattr(layer, "reset_lora_parameters") or getattr(layer, "lora_variant", None):
        return []
    return [(layer.reset_lora_parameters, *x) for x in ways.items() if x[1] in (True, "gaussian")]


def _made_again(module: nn.Module, keys: Sequence[str]) -> dict[str, Tensor]:
    """The buffers of a new module like this one, if it has no weights and keeps the arguments of
    its constructor as attributes, as rotary embeddings tend to."""
    names = list(inspect.signature(type(module)).parameters)
    if any(True for _ in module.parameters()) or not vars(module).keys() >= set(names):
        return {}
    try:
        with torch.device("cpu"):
            twin = type(module)(**{name: vars(module)[name] for name in names})
        own = {key: module.get_buffer(key) for key in keys}
        fresh = {key: twin.get_buffer(key).to(own[key].dtype) for key in keys}
        is_alike = _settings(twin) == _settings(module)
    except Exception:
        return {}
    return {k: x for k, x in fresh.items() if is_alike and x.shape == own[k].shape and x.is_cpu}


def _settings(module: nn.Module) -> dict[str, Any]:
    return {key: x for key, x in vars(module).items() if key[0] != "_" and key != "training"}


def _blank(like: Tensor, device: str) -> Tensor:
    """A tensor in which each entry that nothing has written shows."""
    blank = torch.empty(like.shape, dtype=like.dtype, device=device)
    if device != "meta":
        blank.fill_(torch.nan) if is_inexact(blank) else _bytes(blank).fill_(_BLANK_BYTE)
    return nn.Parameter(blank, like.requires_grad) if isinstance(like, nn.Parameter) else blank


def _has_blanks(tensor: Tensor) -> bool:
    if is_inexact(tensor):
        return bool(tensor.isnan().any())
    return bool((_bytes(tensor.contiguous()) == _BLANK_BYTE).all(1).any())


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8).view(-1, tensor.itemsize)
