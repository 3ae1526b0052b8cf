"""The two margin losses that a trace decomposes before autograd.

Each calls torch's function first, which checks the arguments and gives the result's dtype.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn._reduction import legacy_get_string


def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    like = F.multi_margin_loss(input, target, p, margin, weight, reduction="none")
    scores, labels = torch.atleast_2d(input.to(like.dtype)), target.view(-1, 1)
    margins = (margin - scores.gather(1, labels) + scores).relu().scatter(1, labels, 0) ** p
    losses = (margins if weight is None else margins * weight[labels]).mean(1)
    return _reduced(losses.view(target.shape), size_average, reduce, reduction)


def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    like = F.multilabel_margin_loss(input, target, reduction="none")
    scores, labels = torch.atleast_2d(input.to(like.dtype), target)
    is_label = (labels < 0).cumsum(1) == 0
    labels = labels.where(is_label, 0)
    is_other = torch.zeros_like(labels).scatter_add(1, labels, is_label.long()) == 0
    margins = (1 - scores.gather(1, labels)[:, :, None] + scores[:, None]).relu()
    losses = margins.where(is_label[:, :, None] & is_other[:, None], 0).sum(1).mean(1)
    return _reduced(losses.view(input.shape[:-1]), size_average, reduce, reduction)


def _reduced(losses: Tensor, size_average: bool | None, reduce: bool | None, how: str) -> Tensor:
    if size_average is not None or reduce is not None:
        how = legacy_get_string(size_average, reduce)
    return {"mean": losses.mean(), "sum": losses.sum(), "none": losses}[how]
