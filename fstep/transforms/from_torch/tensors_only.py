"""Running code that was written for Python numbers on tensors instead."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fstep.core.numerics import finest_float

_READS = ("__bool__", "__float__", "__int__", "__index__", "__array__", "tolist", "numpy")
_SCALED = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}


class Obstacle(Exception):
    """The code does something that cannot be traced, mapped and derived."""


class TensorsOnly(TorchFunctionMode):
    """A function mode that keeps an optimizer's arithmetic in tensors, so that it can be traced.

    `.item()` gives a 0-d tensor, and the operations that take a factor accept one. Where the
    update is `differentiated`, the means by which optimizers hide from autograd are undone.
    """

    def __init__(self, params: Sequence[Tensor], *, differentiated: bool = False) -> None:
        super().__init__()
        self._grads: dict[int, Tensor | None] = {id(p): None for p in params}
        self._differentiated = differentiated

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name in _READS:
            raise Obstacle("Python needs the value of a tensor")
        if name.startswith(("_foreach_", "_fused_")):
            raise Obstacle("it uses torch's foreach or fused kernels")
        if name.startswith("_record_function"):  # A profiler's label has no place in a graph.
            return name
        if name in ("__get__", "__set__"):
            return self._attribute(function, *args)
        if name == "_set_grad_enabled" or not self._differentiated:
            return self._call(function, name, args, kwargs)
        with torch.enable_grad():
            return self._derivable(function, name, args, kwargs)

    def _attribute(self, function: Any, tensor: Tensor, *value: Any) -> Any:
        name = getattr(function.__self__, "__name__", "")
        if name == "data":
            if value:
                with torch.set_grad_enabled(self._differentiated):
                    _overwrite(tensor, *value)
            return tensor
        if id(tensor) in self._grads:  # The copies of the parameters pass for trainable leaves.
            if name == "grad":
                self._grads[id(tensor)] = value[0] if value else self._grads[id(tensor)]
                return self._grads[id(tensor)]
            if name in ("is_leaf", "requires_grad") and not value:
                return True
        with torch.set_grad_enabled(self._differentiated):
            return function(tensor, *value)

    def _derivable(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in ("detach", "detach_"):
            return args[0]
        if name in ("sqrt", "sqrt_") and not kwargs:  # Its derivative at 0 would be infinite.
            is_zero = args[0] == 0
            root = args[0].masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
            return root if name == "sqrt" else _overwrite(args[0], root)
        return self._call(function, name, args, kwargs)

    def _call(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name == "item":
            return args[0].reshape(()).to(finest_float(args[0].device), copy=True)
        if name == "copy_":
            return _overwrite(*args[:2])
        if name == "zero_":
            return _cleared(args[0])
        factor = _SCALED.get(name.removesuffix("_"))
        if factor and isinstance(kwargs.get(factor), Tensor):
            term = args[1]
            if isinstance(term, Tensor):  # torch promotes it before it scales it.
                term = term.to(torch.result_type(args[0], term))
            args = (args[0], term * kwargs.pop(factor), *args[2:])
        if name == "full_like" and len(args) == 2 and isinstance(args[1], Tensor):
            return torch.zeros_like(args[0], **kwargs).add_(args[1])
        if name in ("lerp", "lerp_") and len(args) == 3 and isinstance(args[2], Tensor):
            args = (*args[:2], args[2].to(args[0].dtype))
        is_masked = name == "__setitem__" and _is_mask(args[1], args[0])
        if is_masked and isinstance(args[2], int | float):
            args[0].masked_fill_(args[1], args[2])
            return None
        return function(*args, **kwargs)


def _overwrite(target: Tensor, source: Tensor) -> Tensor:
    """`copy_`, whose functional form has no derivative and no rule for `vmap`."""
    source = source.to(target.device, target.dtype, copy=True)  # It may be a view of the target.
    return _cleared(target).add_(source)


def _cleared(target: Tensor) -> Tensor:
    """`zero_`, likewise."""
    return target.masked_fill_(torch.ones((), dtype=torch.bool, device=target.device), 0)


def _is_mask(index: Any, tensor: Tensor) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool and index.shape == tensor.shape
