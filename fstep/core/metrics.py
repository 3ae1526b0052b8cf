"""Metrics that know how they combine across microbatches, ranks and epochs."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fstep.core import geometric, nest
from fstep.core.frozen import FrozenDict
from fstep.core.internals import register_pytree

# A guard reports under this and its name. Such a metric adds up, in skipped steps too.
REFUSALS = "skipped/"


class Scalar:
    """A metric that reads as one number. Reading it waits for the device; merging does not."""

    value: Any

    def merge(self, other: Any) -> "Scalar":
        """The metric over the examples of both."""
        raise NotImplementedError

    def item(self) -> float:
        return torch.as_tensor(self.value).item()

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec)


@dataclass(frozen=True, eq=False)
class Mean(Scalar):
    """A mean that carries its weight, so that uneven parts combine into the mean of the whole.

    A count of 0 adds nothing, whatever the total, and reads as 0.

    Args:
        total: The sum of the values, as a scalar.
        count: Their number, or their total weight.

    >>> both = Mean(total=torch.tensor(6.0), count=3).merge(Mean(total=torch.tensor(4.0), count=1))
    >>> f"{both:.2f}"
    '2.50'
    """

    total: Any
    count: Any

    @property
    def value(self) -> Tensor:
        if isinstance(self.count, Tensor):
            return self._counted_total() / torch.where(self.count == 0, 1, self.count)
        return self._counted_total() / (self.count or 1)

    def merge(self, other: "Mean") -> "Mean":
        """Combine two metrics.

        Args:
            other: Another metric of the same kind.

        Returns:
            The metric over the examples of both.
        """
        return Mean(self._counted_total() + other._counted_total(), self.count + other.count)

    def _counted_total(self) -> Tensor:
        total = self.total
        if not isinstance(total, Tensor):
            total = torch.tensor(total, dtype=torch.float64)
        if isinstance(self.count, Tensor):
            return torch.where(self.count == 0, 0, total)
        return total if self.count else torch.zeros_like(total)


@dataclass(frozen=True, eq=False)
class SumOfMeans(Mean):
    """A loss of several terms. Each term merges under its own count, which keeps the sum exact."""

    terms: Mapping[str, Mean]

    @staticmethod
    def of(terms: Mapping[str, Mean]) -> "SumOfMeans":
        count = functools.reduce(torch.maximum, [term.count for term in terms.values()])
        return SumOfMeans(sum(term.value for term in terms.values()) * count, count, terms)

    def merge(self, other: Mean) -> Mean:
        if not isinstance(other, SumOfMeans):
            return super().merge(other)
        terms = dict(self.terms)
        for name, term in other.terms.items():
            terms[name] = terms[name].merge(term) if name in terms else term
        return SumOfMeans.of(FrozenDict(terms))


@dataclass(frozen=True, eq=False)
class Sum(Scalar):
    """A number that adds up, such as a count of tokens.

    Args:
        value: A scalar.
    """

    value: Any

    def merge(self, other: "Sum") -> "Sum":
        """Combine two metrics.

        Args:
            other: Another metric of the same kind.

        Returns:
            The metric over the examples of both.
        """
        return Sum(self.value + other.value)


@dataclass(frozen=True, eq=False)
class Min(Scalar):
    """A number of which the smallest is kept.

    Args:
        value: A scalar.
    """

    value: Any

    def merge(self, other: "Min") -> "Min":
        """Combine two metrics.

        Args:
            other: Another metric of the same kind.

        Returns:
            The metric over the examples of both.
        """
        return Min(torch.minimum(torch.as_tensor(self.value), torch.as_tensor(other.value)))


@dataclass(frozen=True, eq=False)
class Max(Scalar):
    """A number of which the largest is kept.

    Args:
        value: A scalar.
    """

    value: Any

    def merge(self, other: "Max") -> "Max":
        """Combine two metrics.

        Args:
            other: Another metric of the same kind.

        Returns:
            The metric over the examples of both.
        """
        return Max(torch.maximum(torch.as_tensor(self.value), torch.as_tensor(other.value)))


@dataclass(frozen=True, eq=False)
class Output:
    """Predictions, or anything else that is handed back rather than averaged.

    Args:
        tree: A tensor, or any nest of tensors and other values.
    """

    tree: Any

    @staticmethod
    def join(parts: Sequence["Output"]) -> "Output":
        """Join the outputs of several batches.

        Args:
            parts: The outputs, in order.

        Returns:
            One output, with tensors joined along dimension 0 and lists end to end.
        """
        return Output(_join([part.tree for part in parts]))


def _join(parts: list[Any]) -> Any:
    first = parts[0]
    if isinstance(first, Tensor | np.ndarray):
        if any(part.shape[1:] != first.shape[1:] for part in parts):
            return [row for part in parts for row in part]  # Each part has its own padding.
        library: Any = torch if isinstance(first, Tensor) else np
        return library.concatenate(parts) if first.ndim else library.stack(parts)
    if isinstance(first, list):
        return [item for part in parts for item in part]
    if geometric.is_graph(first) or (items := nest.children(first)) is None:
        return None if first is None else parts
    if isinstance(first, tuple) and all(isinstance(item, str) for item in first):
        return tuple(item for part in parts for item in part)
    others = [nest.children(part) or {} for part in parts]
    return nest.rebuild(first, {key: _join([other[key] for other in others]) for key in items})


def _register(cls: Any) -> None:
    names = tuple(field.name for field in dataclasses.fields(cls))
    register_pytree(
        cls,
        lambda metric: ([getattr(metric, name) for name in names], names),
        lambda _, values: cls(*values),
    )


for _cls in (Mean, SumOfMeans, Sum, Min, Max, Output):
    _register(_cls)
