"""Tensors as bytes and as NumPy arrays, with every bit kept."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Array = np.ndarray[Any, Any]

# The dtypes that Orbax stores as themselves. Any other goes as unsigned integers of its width.
_NATIVE = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_EXTENDED = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")


class Spec(NamedTuple):
    """The dtype and shape of a stored tensor, which the one that it replaces must have too."""

    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def spec_of(tensor: Tensor) -> Spec:
    return Spec(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))


def torch_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch {torch.__version__} has no dtype {name!r}.")
    return dtype


def require_plain(tensor: Tensor, name: str) -> None:
    """Refuse a tensor that is not simply its bytes."""
    if tensor.is_meta:
        raise TypeError(f"{name} is on the meta device, where it has no values.")
    if tensor.is_nested or tensor.is_quantized:
        kind = "nested or quantized"
    elif tensor.layout != torch.strided:
        kind = str(tensor.layout)
    elif type(tensor.detach()) is not Tensor:
        kind = f"a {type(tensor).__name__}"
    else:
        return
    raise TypeError(f"{name} is {kind}, which a checkpoint cannot hold. Use a plain tensor.")


def bytes_of(tensor: Tensor) -> Tensor:
    """The tensor's bytes in row-major order, on its device. A view, if it is contiguous."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def to_numpy(tensor: Tensor) -> Array:
    """A contiguous CPU tensor's memory, as an array that Orbax can store."""
    name, shape = spec_of(tensor)
    if name in _NATIVE:
        return tensor.numpy()
    import ml_dtypes

    dtype = np.dtype(getattr(ml_dtypes, name) if name in _EXTENDED else f"u{tensor.itemsize}")
    return bytes_of(tensor).numpy().view(dtype).reshape(shape)


def from_numpy(array: Array, spec: Spec) -> Tensor:
    """An array's memory, as a tensor of that dtype and shape."""
    dtype = torch_dtype(spec.dtype)
    if array.size == 0:
        return torch.empty(spec.shape, dtype=dtype, device="cpu")
    flat = array.ravel() if array.flags.writeable else array.flatten()
    if spec.dtype in _NATIVE:
        return torch.from_numpy(flat.view(spec.dtype).reshape(spec.shape))
    flat = flat.view(np.uint8)
    return torch.from_numpy(flat).view(dtype).reshape(spec.shape)


def blank_like(like: Tensor) -> Tensor:
    """New memory, with the device and strides of `like`.

    Kernels are chosen by strides and alignment, so both bear on the bits that a run computes.
    """
    strides = torch.empty_like(like, device="meta").stride() if _overlaps(like) else like.stride()
    return torch.empty_strided(like.shape, strides, dtype=like.dtype, device=like.device)


def _overlaps(tensor: Tensor) -> bool:
    """Whether two entries may share memory, as after `expand`, and so cannot differ."""
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += stride * max(size - 1, 0)
    return False
