"""`nn.TransformerEncoder` in a trace.

For inference, eager code packs a padded batch into a nested tensor, and pads the result with zeros.
A trace cannot take that way, and would leave other values there.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fstep.core import patches

_FORWARD = nn.TransformerEncoder.forward


def padding_as_in_eager_code() -> patches.Patch:
    return patches.transformer_encoder_replaced(_forward)


def _forward(
    self: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    padding = src_key_padding_mask
    if padding is None or mask is not None or not _may_nest(self, src):
        return _FORWARD(self, src, mask, padding, is_causal)
    is_kept = padding.logical_not()
    is_tail = torch.arange(src.shape[1], device=src.device) >= is_kept.sum(1, keepdim=True)
    if getattr(self, "mask_check", True):  # Only a batch that is padded at the end is packed.
        is_tail = is_tail & (is_tail != is_kept).all()
        padding = padding.masked_fill(is_tail, True if padding.dtype == torch.bool else -torch.inf)
    else:
        padding = is_tail
    for layer in self.layers:
        src = layer(src, src_key_padding_mask=padding)
    src = src.masked_fill(is_tail[..., None], 0)
    return src if self.norm is None else self.norm(src)


def _may_nest(encoder: Any, src: Tensor) -> bool:
    """torch's own conditions, but for those on the masks."""
    layer = encoder.layers[0]
    if layer.training or src.ndim != 3 or not getattr(encoder, "use_nested_tensor", False):
        return False
    if torch.is_grad_enabled() and any(x.requires_grad for x in (src, *layer.parameters())):
        return False
    return torch.backends.mha.get_fastpath_enabled() and not torch.is_autocast_enabled()
