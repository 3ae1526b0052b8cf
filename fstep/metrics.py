"""Common metrics for a loss's `aux`. They combine exactly across microbatches and steps.

Classes lie along the last dimension of `logits`. A `mask` is true, or not 0, where an entry
counts. It has the shape of the labels or targets, or of their leading dimensions. What it hides
may be anything, NaN included.
"""

import math

import torch
from torch import Tensor

from fstep.core import Mean, Min, describe
from fstep.core.checks import whole_number
from fstep.core.numerics import is_inexact, widen

__all__ = [
    "accuracy",
    "balanced_accuracy",
    "binary_accuracy",
    "l1_error",
    "l2_error",
    "min_saturation",
    "saturation",
]


def accuracy(logits: Tensor, labels: Tensor, *, k: int = 1, mask: Tensor | None = None) -> Mean:
    """The share of labels that are among the `k` largest logits.

    A tie goes to the lower class, as in `argmax`, and logits with a NaN are a miss. A negative
    label, such as `cross_entropy`'s -100, does not count.

    Args:
        logits: The scores, with the classes along the last dimension.
        labels: An integer class for each row of `logits`.
        k: How many of the largest logits count as a hit.
        mask: True where an entry counts. By default all do.

    Returns:
        A `Mean`, for the loss's `aux`.

    Raises:
        ValueError: The shapes do not match.

    >>> logits, labels = torch.tensor([[3.0, 2.0, 1.0]] * 3), torch.tensor([0, 1, -100])
    >>> float(accuracy(logits, labels)), float(accuracy(logits, labels, k=2))
    (0.5, 1.0)
    """
    hits = _hits(logits, labels, k)
    return _mean(hits, _counted(mask, labels) & (labels >= 0))


def balanced_accuracy(
    logits: Tensor, labels: Tensor, *, class_counts: Tensor, mask: Tensor | None = None
) -> Mean:
    """The mean over the classes of the share of each that is found.

        sum(hit / class_counts[label]) / sum(1 / class_counts[label])

    `class_counts` is how often each class occurs in the whole data set, since one batch cannot
    tell. Over that set the result is exact, and classes that it lacks are left out.

    Args:
        logits: The scores, with the classes along the last dimension.
        labels: An integer class for each row of `logits`.
        class_counts: The number of examples of each class in the whole data set.
        mask: True where an entry counts. By default all do.

    Returns:
        A `Mean`, for the loss's `aux`.

    Raises:
        ValueError: The shapes do not match.

    >>> logits, labels = torch.tensor([[1.0, 0.0]] * 4), torch.tensor([0, 0, 0, 1])
    >>> float(balanced_accuracy(logits, labels, class_counts=labels.bincount(minlength=2)))
    0.5
    """
    hits = _hits(logits, labels, 1)
    if not isinstance(class_counts, Tensor) or class_counts.shape != logits.shape[-1:]:
        raise ValueError(
            f"class_counts must be a tensor with an entry for each of the {logits.shape[-1]} "
            f"classes, not {describe(class_counts)}. Use all_labels.bincount(minlength=classes)."
        )
    counts = class_counts.to(widen(logits).dtype)
    weights = torch.where(counts > 0, 1 / counts, 0)
    weights = torch.where(_is_label(logits, labels), weights, 0).sum(-1)
    weights = torch.where(_counted(mask, labels), weights, 0)
    return Mean((weights * hits).sum(), weights.sum())


def binary_accuracy(
    logits: Tensor, targets: Tensor, *, threshold: float = 0.0, mask: Tensor | None = None
) -> Mean:
    """The share of entries where `logit > threshold` agrees with `target > 0.5`. NaN is a miss.

    For probabilities in place of logits, pass `threshold=0.5`.

    Args:
        logits: One score for each target.
        targets: The right values, in the same shape.
        threshold: The score above which the prediction is positive.
        mask: True where an entry counts. By default all do.

    Returns:
        A `Mean`, for the loss's `aux`.

    Raises:
        ValueError: The shapes do not match.

    >>> float(binary_accuracy(torch.tensor([2.0, -1.0]), torch.tensor([1, 1])))
    0.5
    """
    _check_same_shape(logits, targets)
    hits = torch.where(targets > 0.5, logits > threshold, logits <= threshold)
    return _mean(hits, _counted(mask, targets))


def saturation(logits: Tensor, *, mask: Tensor | None = None) -> Mean:
    """The mean of `|logit|`: how far out on the flat ends of a sigmoid the outputs are.

    Args:
        logits: Scores of any shape.
        mask: True where an entry counts. By default all do.

    Returns:
        A `Mean`, for the loss's `aux`.

    Raises:
        ValueError: The shapes do not match.

    >>> float(saturation(torch.tensor([-4.0, 1.0])))
    2.5
    """
    return _mean(widen(logits.detach()).abs(), _counted(mask, logits))


def min_saturation(logits: Tensor, *, mask: Tensor | None = None) -> Min:
    """The least `|logit|`: that of the most undecided output. With nothing to count, infinity.

    Args:
        logits: Scores of any shape.
        mask: True where an entry counts. By default all do.

    Returns:
        A `Min`, for the loss's `aux`.

    Raises:
        ValueError: The shapes do not match.

    >>> float(min_saturation(torch.tensor([-4.0, 1.0])))
    1.0
    """
    sizes = torch.where(_counted(mask, logits), widen(logits.detach()).abs(), math.inf)
    return Min(sizes.amin() if sizes.numel() else sizes.new_full((), math.inf))


def l1_error(predictions: Tensor, targets: Tensor, *, mask: Tensor | None = None) -> Mean:
    """The mean of `|prediction - target|` over all entries. It can serve as a loss.

    Args:
        predictions: The model's outputs.
        targets: The right values, in the same shape.
        mask: True where an entry counts. By default all do.

    Returns:
        A `Mean`, for the loss's `aux`.

    Raises:
        ValueError: The shapes do not match.

    >>> float(l1_error(torch.tensor([1.0, 3.0]), torch.zeros(2)))
    2.0
    """
    errors, counted = _errors(predictions, targets, mask)
    return Mean(errors.sum(), counted.sum())


def l2_error(predictions: Tensor, targets: Tensor, *, mask: Tensor | None = None) -> Mean:
    """The mean of `|prediction - target|**2` over all entries. It can serve as a loss.

    Roots do not combine, so for the RMSE take that of the final number.

    Args:
        predictions: The model's outputs.
        targets: The right values, in the same shape.
        mask: True where an entry counts. By default all do.

    Returns:
        A `Mean`, for the loss's `aux`.

    Raises:
        ValueError: The shapes do not match.

    >>> float(l2_error(torch.tensor([1.0, 3.0]), torch.zeros(2)))
    5.0
    """
    errors, counted = _errors(predictions, targets, mask)
    return Mean(errors.square().sum(), counted.sum())


def _errors(predictions: Tensor, targets: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    _check_same_shape(predictions, targets)
    counted = _counted(mask, targets)
    # Unsigned pixels would wrap around, and squares overflow in fp16.
    a, b = (widen(t if is_inexact(t) else t.float()) for t in (predictions, targets))
    # Masking comes first, which keeps a hidden NaN out of the gradient too.
    return torch.where(counted, a - b, 0).abs(), counted


def _hits(logits: Tensor, labels: Tensor, k: int) -> Tensor:
    if labels.is_floating_point() or not logits.ndim or logits.shape[:-1] != labels.shape:
        raise ValueError(
            f"Expected logits with the classes last, and an integer label for each row; got "
            f"{describe(logits)} and {describe(labels)}. Move the classes with "
            "`logits.movedim(1, -1)`, and turn soft labels into `labels.argmax(-1)`."
        )
    whole_number("k", k, 1, plain=True)
    classes, logits = logits.shape[-1], logits.detach()
    if classes == 1:
        raise ValueError("With one logit for each label, every label wins. Use binary_accuracy.")
    labels = labels.long().unsqueeze(-1)
    of_label = logits.gather(-1, labels.clamp(0, classes - 1))
    is_before = torch.arange(classes, device=logits.device) < labels
    rank = torch.where(is_before, logits >= of_label, logits > of_label).sum(-1)
    return (rank < k) & (labels < classes).squeeze(-1) & ~logits.isnan().any(-1)


def _is_label(logits: Tensor, labels: Tensor) -> Tensor:
    return torch.arange(logits.shape[-1], device=logits.device) == labels.unsqueeze(-1)


def _counted(mask: Tensor | None, like: Tensor) -> Tensor:
    if mask is None:
        return torch.ones_like(like, dtype=torch.bool)
    fits = isinstance(mask, Tensor) and mask.ndim <= like.ndim
    if not fits or any(
        length not in (1, size) for length, size in zip(mask.shape, like.shape, strict=False)
    ):
        raise ValueError(
            f"mask must have the shape {list(like.shape)}, or that of its leading dimensions, but "
            f"is {describe(mask)}."
        )
    return (mask != 0)[(..., *[None] * (like.ndim - mask.ndim))].expand(like.shape)


def _mean(values: Tensor, counted: Tensor) -> Mean:
    return Mean(torch.where(counted, values, 0).sum(), counted.sum())


def _check_same_shape(predictions: Tensor, targets: Tensor) -> None:
    if predictions.shape != targets.shape:
        raise ValueError(
            f"Predictions and targets must have the same shape, but are {describe(predictions)} "
            f"and {describe(targets)}. Broadcasting would compare each with all the others."
        )
