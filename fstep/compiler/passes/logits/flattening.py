"""Tracing `F.cross_entropy(logits.transpose(1, 2), labels)` as a loss over rows."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fstep.compiler.passes.logits.chunks import is_large


def cross_entropy(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    has_classes_last = input.ndim == 3 and target.ndim == 2 and repr(input.stride(1)) == "1"
    if not (has_classes_last and is_large(input.shape[1], input.numel())):
        return F.cross_entropy(input, target, *args, **kwargs)
    if target.shape != (input.shape[0], input.shape[2]):
        return F.cross_entropy(input, target, *args, **kwargs)  # It has the right error.
    loss = F.cross_entropy(input.transpose(1, 2).flatten(0, 1), target.flatten(), *args, **kwargs)
    return loss.view(target.shape) if loss.ndim else loss
