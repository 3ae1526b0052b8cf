"""A loss function for models that compute their own cross-entropy, as those of transformers do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fstep.core import Mean, Sum, describe


def token_loss(model: Any, batch: Mapping[str, Any]) -> tuple[Any, dict[str, Sum]]:
    """`model(**batch).loss` as a mean over tokens. Pass it to `make_step` as the loss function.

    Microbatches, ranks and the batches of an evaluation then weigh as much as they have tokens, so
    the gradient is that of the whole batch. The plain loss would weigh each by its rows.

    The tokens are those that the model's own cross-entropy averages over. So the count is right
    for causal, masked and sequence-to-sequence models, and through peft. An auxiliary loss, such as
    a router's, is averaged with the same weights. The model is told to keep no key-value cache.

    Args:
        model: A model of transformers, or any whose output has a `loss`.
        batch: Its keyword arguments, with `labels`.

    Returns:
        The loss, and the number of tokens as the metric "tokens". With several cross-entropies,
        the loss has a term for each, with its own count.

    Raises:
        TypeError: The batch is not a dict.
        ValueError: The model gives no loss, or one that is not a mean cross-entropy.
    """
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"token_loss calls model(**batch), so the batch must be a dict, not {describe(batch)}."
        )
    caches = getattr(getattr(model, "config", None), "use_cache", False)
    with _CrossEntropies() as seen:
        output = model(**{**({"use_cache": False} if caches else {}), **batch})
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise ValueError(
            f"The model's output has no loss: it is {describe(output)}. Put `labels` into the "
            'batch, with -100 for padding. For a causal model, they are a copy of "input_ids".'
        )
    if not seen.found:
        raise ValueError(
            "token_loss counts the targets of the model's mean cross-entropy, but it has computed "
            "none. Leave `num_items_in_batch` out of the batch. For another kind of loss, return "
            "`model(**batch).loss`, or a fstep.Mean with the count that it is a mean over."
        )
    if seen.has_others:
        raise ValueError(
            "The model reduces a cross-entropy by itself, so token_loss cannot tell its count. "
            "Write a loss function that returns a fstep.Mean for each term."
        )
    count = seen.found[0].count
    terms = Mean(loss * count, count) if len(seen.found) == 1 else _terms(loss, seen.found)
    return terms, {"tokens": Sum(count)}


@dataclass
class _CrossEntropy:
    mean: Tensor
    count: Tensor


class _CrossEntropies(TorchFunctionMode):
    """A context that notes each mean cross-entropy. Models differ in how they shift and mask their
    labels, so only the targets that arrive here tell the count."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[_CrossEntropy] = []
        self.has_others = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not F.cross_entropy and func is not F.nll_loss:
            return result
        if kwargs["reduction"] != "mean":
            self.has_others |= result.requires_grad
            return result
        target, weight = args[1], kwargs["weight"]
        if target.is_floating_point():
            return result
        counts = target != kwargs["ignore_index"]
        counts = counts if weight is None else counts * weight[target * counts]
        self.found.append(_CrossEntropy(result, counts.sum()))
        return result.clone()  # Models add their other losses to it in place.


def _terms(loss: Tensor, found: list[_CrossEntropy]) -> dict[str, Mean]:
    """Each cross-entropy with the factor that it has in the loss. The rest goes with the first."""
    factors: Any = [1.0] * len(found)
    if all(x.mean.requires_grad for x in found):
        means = [x.mean for x in found]
        factors = torch.autograd.grad(loss, means, retain_graph=True, materialize_grads=True)
    parts = [factor * x.mean for factor, x in zip(factors, found, strict=True)]
    has_all = torch.stack([x.count != 0 for x in found]).all()  # A mean of nothing is NaN.
    parts[0] = parts[0] + torch.where(has_all, loss - sum(parts), 0)
    return {str(n): Mean(parts[n] * x.count, x.count) for n, x in enumerate(found)}
