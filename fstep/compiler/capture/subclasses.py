"""Tensor subclasses in a batch that only label their data, as torchvision's `tv_tensors` do.

The graph's input is the plain tensor. The traced function gets a fake one that is an instance of
the subclass too, so that `isinstance`, its attributes and its `__torch_function__` all work.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from fstep.compiler.errors import Untraceable
from fstep.core import nest


def is_label(leaf: Any) -> bool:
    """Whether it is of a subclass with a plain tensor's memory and kernels, and no other data."""
    kind: Any = type(leaf)
    if not issubclass(kind, Tensor) or kind in (Tensor, torch.nn.Parameter):
        return False
    if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    return leaf.layout == torch.strided and not nest.tensors_of(vars(leaf))


def plain(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor)


def labelled_like(fake: Tensor, real: Tensor) -> Tensor:
    labelled = as_subclass(fake, type(real))
    vars(labelled).update(nest.map_leaves(lambda leaf: leaf, vars(real)))
    return labelled


def as_subclass(fake: Tensor, kind: Any) -> Tensor:
    """`Tensor.as_subclass` for a fake tensor, which torch's own refuses."""
    if fake.requires_grad:
        raise Untraceable(f"the loss computes with a {kind.__name__}, a subclass of Tensor")
    with torch._C.DisableTorchFunctionSubclass():
        alias = torch.ops.aten.alias.default(fake)
    if kind is not Tensor:
        alias.__class__ = _also_fake(kind)
    return alias


def is_labelled_fake(leaf: Any) -> bool:
    return issubclass(type(leaf), FakeTensor) and type(leaf) is not FakeTensor


@functools.cache
def _also_fake(kind: Any) -> type:
    if issubclass(kind, FakeTensor):
        return kind
    # Left to inheritance, FakeTensor's would hide the one that `kind` has from Tensor.
    hook = inspect.getattr_static(kind, "__torch_function__")
    return type(kind)(kind.__name__, (kind, FakeTensor), {"__torch_function__": hook})
