"""Tensor subclasses that are made of plain tensors, as torchao's quantized weights are."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fstep.core.internals import is_dtensor


@dataclass(frozen=True)
class Wrapping:
    """All that there is to such a tensor, apart from the tensors inside it.

    Attributes:
        settings: The context as text, since it may hold lists, which have no hash.
    """

    kind: Any
    names: tuple[str, ...]
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    settings: str
    context: Any = field(compare=False)

    def around(self, parts: Iterable[Tensor]) -> Tensor:
        named = dict(zip(self.names, parts, strict=True))
        return self.kind.__tensor_unflatten__(named, self.context, self.shape, self.stride)


def is_wrapper(value: Any) -> bool:
    """Whether it says what it is made of, in the way that `torch.compile` asks for."""
    is_subclass = type(value) is not Tensor and hasattr(type(value), "__tensor_flatten__")
    return is_subclass and not (is_dtensor(value) or value.is_nested)


def parts_of(tensor: Any) -> tuple[dict[str, Tensor], Wrapping]:
    names, context = tensor.__tensor_flatten__()
    form = tensor.shape, tensor.stride(), repr(context), context
    return {k: getattr(tensor, k) for k in names}, Wrapping(type(tensor), tuple(names), *form)


def map_parts(function: Callable[[str, Tensor], Tensor], tensor: Tensor, name: str = "") -> Tensor:
    """The tensor with `function(path, part)` for each plain tensor in it, or for itself."""
    if not is_wrapper(tensor):
        return function(name, tensor)
    old, wrapping = parts_of(tensor)
    new = {key: map_parts(function, part, f"{name}/{key}") for key, part in old.items()}
    return tensor if all(new[key] is old[key] for key in old) else wrapping.around(new.values())
