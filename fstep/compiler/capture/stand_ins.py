"""Operations that torch can run but not trace, and what a trace records in their place."""

from typing import Any

import torch
from torch import Tensor

from fstep.compiler.ops import argument
from fstep.core.operations import define

aten = torch.ops.aten

_OPERATIONS = (aten._grouped_mm.default, aten._ctc_loss.Tensor, aten._ctc_loss_backward.Tensor)


def stand_in(op: Any, args: Any, kwargs: Any) -> Any:
    """Record a call of such an operation. `NotImplemented` for any other."""

    def get(*names: str) -> list[Any]:
        return [argument(op, args, kwargs, name) for name in names]

    if op is aten._efficientzerotensor.default:  # A tangent. A fake one's views lose their device.
        return aten.zeros.default(*args, **kwargs)
    if op is aten.equal.default:
        return args[0].shape == args[1].shape and bool((args[0] == args[1]).all())
    if op is aten.allclose.default:
        return bool(aten.isclose.default(*args, **kwargs).all())
    if op not in _OPERATIONS or not args[0].is_cpu:  # Their GPU kernels would wait for the device.
        return NotImplemented
    if op is aten._grouped_mm.default:
        return _grouped_mm(*get("self", "mat2", "offs", "bias", "out_dtype"))
    if op is aten._ctc_loss.Tensor:
        return _ctc_loss(*args[:4], *get("blank", "zero_infinity"), args[0].requires_grad)
    cotangent, slopes = get("grad", "log_alpha")
    return slopes * cotangent[:, None]


def _empty_product(a: Tensor, b: Tensor, offs: Any, bias: Any, dtype: Any) -> Tensor:
    """Its rows are padded to 16 bytes, as the next such product wants them."""
    groups = [] if a.ndim != b.ndim else [len(a) if offs is None else len(offs)]
    rows, columns, multiple = a.shape[-2], b.shape[-1], 16 // (dtype or a.dtype).itemsize
    padded = (columns + multiple - 1) // multiple * multiple
    strides = [rows * padded] * len(groups) + [padded, 1]
    return a.new_empty_strided([*groups, rows, columns], strides, dtype=dtype)


def _real_product(*args: Any) -> Tensor:
    product, empty = aten._grouped_mm(*args), _empty_product(*args)
    return product if product.stride() == empty.stride() else empty.copy_(product)


# The experts' product in a mixture of experts. torch traces it only in bf16.
_grouped_mm = define(
    "grouped_mm(Tensor a, Tensor b, Tensor? offs, Tensor? bias, ScalarType? dtype) -> Tensor",
    _real_product,
    _empty_product,
)


def _real_ctc(log_probs: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    *labels, blank, zero_infinity, needs_slopes = args
    losses, table = aten._ctc_loss.Tensor(log_probs, *labels, blank, zero_infinity)
    if not needs_slopes:
        return losses, log_probs.new_empty(0)
    slopes = aten._ctc_loss_backward.Tensor(
        torch.ones_like(losses), log_probs, *labels, losses, table, blank, zero_infinity
    )
    return losses, slopes.contiguous()


def _fake_ctc(log_probs: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    shape = log_probs.shape
    return log_probs.new_empty(shape[1]), log_probs.new_empty(shape if args[-1] else 0)


# torch's keeps a table for the backward pass, whose size depends on the longest target. This one
# keeps each sequence's gradient in its place.
_ctc_loss = define(
    "ctc_loss(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, "
    "int blank, bool zero_infinity, bool needs_slopes) -> (Tensor, Tensor)",
    _real_ctc,
    _fake_ctc,
)
