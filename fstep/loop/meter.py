"""Metrics over many steps."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fstep.core import describe
from fstep.core.checks import optional_number
from fstep.core.metrics import Max, Mean, Min, Output, Sum, SumOfMeans
from fstep.loop.totals import Key, Label, Number, Tables, Totals, fold, key_of, vectors

# One torch op costs more than a meter may add to a small step, so steps wait in tables and this
# many are folded at once. Nothing else folds them: reading and saving leave no trace in the bits.
STEPS_PER_FOLD = 128


class Meter:
    """An accumulator of many steps' metrics, which stay on their device until they are read.

    The result is that of one big batch: a `Mean` weighs its count and a bare scalar its step's
    `examples`. A skipped step adds to `examples`, `skipped` and the `skipped/<name>` of each
    guard, and to no other metric.

    For the metrics of a sweep it keeps a value for each member.

    Args:
        members: The size of a sweep. By default it is read off the metric `examples`.

    Raises:
        ValueError: `members` is below 1.

    >>> meter = Meter()
    >>> meter.add({"loss": 1.0, "examples": 3, "skipped": False}, data_time=0.25)
    >>> meter.add({"loss": 5.0, "examples": 1, "skipped": False}, data_time=0.5)
    >>> meter.add({"loss": math.nan, "examples": 4, "skipped": True}, data_time=0.75)
    >>> meter.read()
    {'loss': 2.0, 'examples': 8.0, 'skipped': 1.0, 'data_time': 0.5}
    """

    def __init__(self, *, members: int | None = None) -> None:
        self._given = optional_number("members", members, 1)
        self.reset()

    def reset(self) -> None:
        """Start a new window."""
        self._totals: Totals = {}
        self._tables: Tables = {}
        self._waiting = 0
        self._members = self._given
        self._kinds: dict[str, str] = {}
        self._views: set[Label] = set()

    def add(self, metrics: Mapping[str, Any], /, **host_values: Any) -> None:
        """Take in one step. It waits for no device, and keeps no `Output`.

        Args:
            metrics: The metrics that the step returned.
            **host_values: The loop's own numbers, such as times. Each is averaged over the steps
                that gave it, unless it is wrapped in `Sum`, `Min`, `Max` or `Mean`. In a skipped
                step it counts if it is finite.

        Raises:
            TypeError: A metric is not one number, or has changed its kind.
            ValueError: A host value has the name of a metric.
        """
        if type(metrics) is not dict and not isinstance(metrics, Mapping):
            raise TypeError(
                f"Expected a dict of metrics, got {describe(metrics)}. A training step returns a "
                "pair: state, metrics = step(state, batch)."
            )
        row: dict[Label, Number] = {}
        if not self._kinds and getattr(metrics.get("examples"), "ndim", 0) == 1:
            self._members = self._given or len(metrics["examples"])
        for name, metric in metrics.items():
            if type(metric) is Tensor and not (metric.ndim or metric.requires_grad):
                row[name, None, "scalar", False] = metric
            else:
                row |= _cells(name, metric, self._members, is_host_value=False)
        for name, metric in host_values.items():
            if name in metrics or name == "examples" or name == "skipped":
                raise ValueError(f"{name!r} is a metric of the step. Give yours another name.")
            if type(metric) is float:
                row[name, None, "scalar", True] = metric
            else:
                row |= _cells(name, metric, self._members, is_host_value=True)
        if (rows := self._tables.get(labels := tuple(row))) is None:
            self._admit(row)
            rows = self._tables[labels] = []
        for label in self._views:
            if isinstance(view := row.get(label), Tensor):
                row[label] = view.clone()
        rows.append(tuple(row.values()))
        self._waiting += 1
        if self._waiting >= STEPS_PER_FOLD:
            self._totals = fold(self._totals, self._tables, on_host=False)
            self._tables, self._waiting = {}, 0

    def read(self) -> dict[str, Any]:
        """Read the metrics since the last `reset`. It waits for the device.

        Returns:
            A float for each name, or for a sweep a tensor on the CPU with an entry for each member.
            A mean, minimum or maximum of nothing is NaN.
        """
        return values_of(totals_of(self))

    def state_dict(self) -> dict[str, Any]:
        """Describe the open window, for a checkpoint's `extra`.

        Returns:
            Plain data for `load_state_dict`.
        """

        def columns(rows: Any) -> list[list[float]]:
            return [column.tolist() for column in vectors(rows, on_host=True)]

        return {
            "totals": [[list(key), columns([pair])] for key, pair in self._totals.items()],
            "tables": [[list(map(list, k)), columns(rows)] for k, rows in self._tables.items()],
            "waiting": self._waiting,
            **({"members": self._members} if self._members else {}),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go on with a saved window. It ends as if it had never been saved.

        Args:
            saved: What `state_dict` returned.

        Raises:
            ValueError: `saved` is not a meter's.
        """
        if not isinstance(saved, Mapping) or not {"totals", "tables", "waiting"} <= set(saved):
            raise ValueError(f"Expected what Meter.state_dict returned, got {describe(saved)}.")
        self.reset()
        self._totals = {tuple(key): (total, weight) for key, ([total], [weight]) in saved["totals"]}
        self._tables = {
            tuple(map(tuple, labels)): list(zip(*columns, strict=True))
            for labels, columns in saved["tables"]
        }
        self._waiting, self._members = saved["waiting"], saved.get("members", self._given)
        waiting = [key_of(label) for labels in self._tables for label in labels]
        self._kinds = {name: kind for name, _, kind in [*self._totals, *waiting]}

    def _admit(self, row: Mapping[Label, Number]) -> None:
        """The checks that are too slow for every step, on the first row of a table."""
        kinds = {name: kind for name, _, kind in map(key_of, row)}
        for name, kind in kinds.items():
            if (before := self._kinds.get(name, kind)) != kind:
                raise TypeError(
                    f"{name!r} is a {kind} in this step and was a {before} in an earlier one, and "
                    "the two do not combine. Give each a name of its own."
                )
        for label, number in row.items():
            _number(label[0], number, self._members, copy=False)
            # A number such as `logits[0, 0]` would keep all of `logits` alive while it waits.
            if type(number) is Tensor and number.untyped_storage().nbytes() > 4096:
                self._views.add(label)
        self._kinds |= kinds


def totals_of(meter: Meter) -> Totals:
    """A meter's totals, on the host."""
    return fold(meter._totals, meter._tables, on_host=True)


def values_of(totals: Totals) -> dict[str, Any]:
    parts: dict[str, Totals] = {}
    for key, pair in totals.items():
        parts.setdefault(key[0], {})[key] = pair
    return {name: _values(terms) for name, terms in parts.items()}


def _values(terms: Totals) -> Any:
    """One metric's value, or that of each member."""
    arrays = np.array(np.broadcast_arrays(*(x for pair in terms.values() for x in pair)), float)

    def value(numbers: list[float]) -> float:
        return _value(dict(zip(terms, zip(numbers[::2], numbers[1::2], strict=True), strict=True)))

    if arrays.ndim == 1:
        return value(arrays.tolist())
    return torch.tensor(list(map(value, arrays.T.tolist())), dtype=torch.float64, device="cpu")


def _cells(
    name: str, metric: Any, members: int | None, *, is_host_value: bool
) -> dict[Label, Number]:
    found: dict[tuple[str | None, str], Any] = {}
    if isinstance(metric, Mean):
        terms: Any = metric.terms if isinstance(metric, SumOfMeans) else {None: metric}
        for term, mean in terms.items():
            found[term, "total"], found[term, "count"] = mean.total, mean.count
    elif isinstance(metric, Sum | Min | Max):
        role = "sum" if isinstance(metric, Sum) else "min" if isinstance(metric, Min) else "max"
        found[None, "scalar" if name in ("examples", "skipped") else role] = metric.value
    elif not isinstance(metric, Output):
        found[None, "scalar"] = metric
    return {
        (name, *part, is_host_value): _number(name, value, members, is_host_value)
        for part, value in found.items()
    }


def _number(name: str, value: Any, members: int | None, copy: bool) -> Number:
    """`copy` is for the loop's own tensors: one may be a state's, which donation overwrites."""
    if isinstance(value, Tensor):
        shape = () if members is None or not value.ndim else (members,)
        if value.numel() == math.prod(shape) and not value.is_complex():
            is_ready = value.shape == shape and not value.requires_grad
            value = value if is_ready else value.detach().reshape(shape)
            return value.clone() if copy else value
    elif isinstance(value, np.generic | np.ndarray) and value.size == 1:
        return _number(name, value.item(), members, copy)
    elif isinstance(value, int | float | numbers.Real):
        return int(value) if isinstance(value, int) and value.bit_length() < 64 else float(value)
    raise TypeError(
        f"The metric {name!r} must be one real number, but is {describe(value)}. Reduce it, or "
        "wrap it in fstep.Output(...), which a meter passes over."
    )


def _value(parts: dict[Key, tuple[float, float]]) -> float:
    """One metric, from the total and the weight of each of its terms."""
    (name, _, kind), (total, weight) = next(iter(parts.items()))
    if kind != "mean":
        return total if weight or kind == "sum" else math.nan
    total, weight = parts.get((name, None, kind), (0.0, 0.0))
    if terms := [part for (_, term, _), part in parts.items() if term is not None and part[1]]:
        # As in SumOfMeans: each under its own count, and together under the largest.
        count = max(count for _, count in terms)
        total += sum(term_total / n for term_total, n in terms) * count
        weight += count
    return total / weight if weight else math.nan
