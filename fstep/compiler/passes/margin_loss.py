"""`F.multilabel_margin_loss`, which a trace decomposes before autograd."""

import torch
from torch import Tensor
from torch.nn._reduction import legacy_get_string


def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    if size_average is not None or reduce is not None:
        reduction = legacy_get_string(size_average, reduce)
    # This checks the arguments, and gives the dtype.
    decomposed = torch.nn.functional.multilabel_margin_loss(input, target, reduction=reduction)
    scores, labels = torch.atleast_2d(input.to(decomposed.dtype), target)
    is_label = (labels < 0).cumsum(1) == 0
    labels = labels.where(is_label, 0)
    is_other = torch.zeros_like(labels).scatter_add(1, labels, is_label.long()) == 0
    margins = (1 - scores.gather(1, labels)[:, :, None] + scores[:, None]).relu()
    losses = margins.where(is_label[:, :, None] & is_other[:, None], 0).sum(1).mean(1)
    if reduction == "none":
        return losses.view(input.shape[:-1])
    return losses.mean() if reduction == "mean" else losses.sum()
