"""Sparse tensors in a state, such as an adjacency matrix, as the dense ones they are made of.

Inductor takes no sparse tensor. So a graph's inputs are the dense parts, and the traced function
gets a placeholder whose products with dense matrices call torch's own kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from fstep.core import operations
from fstep.core.internals import coo_parts, hollow_tensor

_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_LAYOUTS = (torch.sparse_coo, *_BY_ROWS, torch.sparse_csc, torch.sparse_bsc)


class Format(NamedTuple):
    """All that a sparse tensor is beside its parts."""

    layout: torch.layout
    shape: tuple[int, ...]
    is_coalesced: bool


def is_sparse(value: Any) -> bool:
    return type(value) is SparsePlaceholder or (
        isinstance(value, Tensor) and value.layout in _LAYOUTS
    )


def parts_of(tensor: Tensor) -> tuple[Sequence[Tensor], Format]:
    """The indices, with the values last. They share the tensor's memory."""
    if isinstance(tensor, SparsePlaceholder):
        return (
            (tensor.parts, tensor.format) if not tensor.is_transposed else _refuse("storing .t()")
        )
    form = Format(tensor.layout, tuple(tensor.shape), tensor.is_sparse and tensor.is_coalesced())
    if tensor.is_sparse:
        return coo_parts(tensor), form
    if tensor.layout in _BY_ROWS:
        return (tensor.crow_indices(), tensor.col_indices(), tensor.values()), form
    return (tensor.ccol_indices(), tensor.row_indices(), tensor.values()), form


def from_parts(parts: Sequence[Tensor], form: Format) -> Tensor:
    """The inverse of `parts_of`. It is a placeholder if the parts are being traced."""
    if type(parts[0]) is not Tensor:
        return _placeholder(parts, form, is_transposed=False)
    if form.layout is torch.sparse_coo:
        indices, values = parts
        return torch.sparse_coo_tensor(
            indices, values, form.shape, is_coalesced=form.is_coalesced, check_invariants=False
        )
    compressed, indices, values = parts
    return torch.sparse_compressed_tensor(
        compressed,
        indices,
        values,
        form.shape,
        layout=form.layout,
        device=values.device,
        check_invariants=False,
    )


def stored_values(tensor: Any) -> Any:
    """The values that a sparse tensor stores. Anything else as it is."""
    return parts_of(tensor)[0][-1] if is_sparse(tensor) else tensor


def where(condition: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """`torch.where` for a 0-d condition, which is read only if the two differ in their sizes."""
    if is_sparse(new) and is_sparse(old):
        (news, form), (olds, old_form) = parts_of(new), parts_of(old)
        if form == old_form and [x.shape for x in news] == [x.shape for x in olds]:
            return from_parts(
                [torch.where(condition, *x) for x in zip(news, olds, strict=True)], form
            )
    return new if condition else old


class SparsePlaceholder(Tensor):
    """A sparse tensor in a trace. It cannot be written into, so it serves as its own copy."""

    parts: Sequence[Tensor]
    format: Format
    is_transposed: bool

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = (function.__self__ if function.__name__ == "__get__" else function).__name__
        if name in _METADATA:
            return torch.nn.Parameter.__torch_function__(function, types, args, kwargs or {})
        result = None if kwargs or name not in _RULES else _RULES[name](*args)
        return _refuse(f"`{name}`") if result is None else result

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        _refuse(f"`{op}`")


def _placeholder(parts: Sequence[Tensor], form: Format, *, is_transposed: bool) -> Tensor:
    tensor = hollow_tensor(SparsePlaceholder, form.shape[:: -1 if is_transposed else 1], parts[-1])
    tensor.parts, tensor.format, tensor.is_transposed = parts, form, is_transposed
    return tensor


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"a graph cannot hold {what} of this sparse tensor")


def _transposed(x: Any) -> Tensor | None:
    flipped = not x.is_transposed
    return _placeholder(x.parts, x.format, is_transposed=flipped) if x.ndim == 2 else None


def _product(left: Any, right: Any, *others: Any) -> Tensor | None:
    is_plain = not others and left.ndim == right.ndim == 2 and left.dtype == right.dtype
    # On an accelerator, torch's kernel may wait for the device, which a CUDA graph cannot.
    if not is_plain or not (left.is_cpu and right.is_cpu) or torch.is_autocast_enabled("cpu"):
        return None
    if is_sparse(right):
        return None if is_sparse(left) else (right.t() @ left.t()).t().contiguous()
    if left.shape[1] != right.shape[0]:
        return None
    layout, shape, is_coalesced = left.format
    options = _LAYOUTS.index(layout), shape, is_coalesced, left.is_transposed
    return _MM(right, list(left.parts), *options)


def _converted(x: Tensor, *targets: Any) -> Tensor | None:
    """`to`, where it has nothing to do."""
    has = (x.dtype, x.device, str(x.device))
    return x if all(not torch.is_tensor(wanted) and wanted in has for wanted in targets) else None


_METADATA = {
    *("shape", "size", "ndim", "dim", "numel", "dtype", "device", "is_cpu", "is_cuda", "is_meta"),
    *("is_floating_point", "is_complex", "requires_grad", "is_inference", "_version"),
}
_RULES: dict[str, Callable[..., Any]] = {
    "layout": lambda x: None if x.is_transposed and not x.is_sparse else x.format.layout,
    "is_sparse": lambda x: x.format.layout is torch.sparse_coo,
    "coalesce": lambda x: x if x.format.is_coalesced and not x.is_transposed else None,
    "to": _converted,
    **dict.fromkeys(("clone", "detach"), lambda x: x),
    **dict.fromkeys(("t", "T", "mT"), _transposed),
    **dict.fromkeys(("mm", "spmm", "_sparse_mm", "matmul", "__matmul__"), _product),
    "__rmatmul__": lambda right, left: _product(left, right),
}


def _multiply(
    dense: Tensor, parts: Any, layout: int, shape: Any, is_coalesced: bool, is_transposed: bool
) -> Tensor:
    matrix = from_parts(parts, Format(_LAYOUTS[layout], shape, is_coalesced))
    return torch.mm(matrix.t() if is_transposed else matrix, dense).contiguous()


def _multiply_shapes(dense: Tensor, *arguments: Any) -> Tensor:
    *_, shape, _, is_transposed = arguments
    return dense.new_empty(shape[is_transposed], dense.shape[1])


def _keep_matrix(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.matrix = inputs[1:]


def _multiply_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    parts, *options, is_transposed = ctx.matrix
    return _MM(grad, parts, *options, not is_transposed), [None] * len(parts), *[None] * 4


_MM = operations.define(
    "sparse_mm(Tensor dense, Tensor[] parts, int layout, int[] shape, bool is_coalesced, "
    "bool is_transposed) -> Tensor",
    _multiply,
    _multiply_shapes,
)
torch.library.register_autograd(_MM, _multiply_backward, setup_context=_keep_matrix)
