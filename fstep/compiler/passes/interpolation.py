"""`F.interpolate`, with torch's own kernels where their decompositions differ.

A trace decomposes it before autograd, so only a replacement of the Python function comes in time.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fstep.compiler.passes.eager_kernels import eager_kernel

_NAMES = {
    **{("nearest", n): f"upsample_nearest{n}d" for n in (1, 2, 3)},
    **{("nearest-exact", n): f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)},
    ("linear", 1): "upsample_linear1d",
    ("bilinear", 2): "upsample_bilinear2d",
    ("bicubic", 2): "upsample_bicubic2d",
    ("trilinear", 3): "upsample_trilinear3d",
}


def _kernels(name: str) -> tuple[Any, Any]:
    forward, backward = (getattr(torch.ops.aten, name + end).default for end in ("", "_backward"))
    return (
        eager_kernel(forward, lambda x, size, *_: x.new_empty([*x.shape[:2], *size])),
        eager_kernel(backward, lambda grad, size, shape, *_: grad.new_empty(shape)),
    )


_KERNELS = {key: _kernels(name) for key, name in _NAMES.items()}


def interpolate(*args: Any, **kwargs: Any) -> Tensor:
    decomposed = F.interpolate(*args, **kwargs)  # This checks the arguments, and gives the size.
    given = inspect.signature(F.interpolate).bind(*args, **kwargs).arguments
    x, mode, scale = given["input"], given.get("mode", "nearest"), given.get("scale_factor")
    kernels = _KERNELS.get((mode, x.ndim - 2))
    if not (scale and kernels) or given.get("recompute_scale_factor") or given.get("antialias"):
        return decomposed
    scales = list(scale) if isinstance(scale, list | tuple) else [scale] * (x.ndim - 2)
    size = list(decomposed.shape[2:])
    if not any(
        whole < factor < whole + 1 and new == whole * old
        for factor, old, new in zip(scales, x.shape[2:], size, strict=True)
        for whole in ((1, 2) if mode == "nearest" else (1,))
    ):
        return decomposed
    options = scales if "nearest" in mode else [bool(given.get("align_corners")), *scales]
    return _Linear.apply(
        x.to(decomposed.dtype),  # Autocast may have widened it.
        lambda x: kernels[0](x, size, *options),
        lambda grad: kernels[1](grad, size, [*grad.shape[:2], *x.shape[2:]], *options),
    )


class _Linear(torch.autograd.Function):
    """A linear function of each example, whose transpose is given."""

    @staticmethod
    def forward(x: Tensor, function: Callable[[Tensor], Tensor], transpose: Any) -> Tensor:
        return function(x)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Tensor) -> None:
        _, context.function, context.transpose = inputs

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Any:
        return _Linear.apply(grad, context.transpose, context.function), None, None

    @staticmethod
    def jvp(context: Any, tangent: Tensor, *_: None) -> Tensor:
        return _Linear.apply(tangent, context.function, context.transpose)

    @staticmethod
    def vmap(info: Any, dims: Any, x: Tensor, function: Any, transpose: Any) -> Any:
        members = x.movedim(dims[0], 0)
        result = _Linear.apply(members.flatten(0, 1), function, transpose)
        return result.unflatten(0, members.shape[:2]), 0
