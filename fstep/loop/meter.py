"""Metrics over many steps."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from fstep.core.messages import describe
from fstep.core.metrics import Max, Mean, Min, Output, Sum, SumOfMeans
from fstep.loop.tally import Entry, Number, Tally

# A metric's name, the name of one of its terms if it has several, and its kind.
Key = tuple[str, str | None, str]

_KINDS = {Sum: "sum", Min: "min", Max: "max"}
_MEANS = ("mean", "scalar")


class Meter:
    """Combines the metrics of many steps on their device, and reads them only when asked.

    The result is that of one big batch: a `Mean` weighs its count and a bare scalar its step's
    `examples`. A skipped step adds to `skipped` and `examples`, and to no other metric.

    >>> meter = Meter()
    >>> meter.add({"loss": 1.0, "examples": 3, "skipped": False}, data_time=0.25)
    >>> meter.add({"loss": 5.0, "examples": 1, "skipped": False}, data_time=0.5)
    >>> meter.add({"loss": math.nan, "examples": 4, "skipped": True}, data_time=0.75)
    >>> meter.read()
    {'loss': 2.0, 'examples': 8.0, 'skipped': 1.0, 'data_time': 0.5}
    """

    def __init__(self) -> None:
        self._tallies: dict[Key, Tally] = {}

    def add(self, metrics: Mapping[str, Any], /, **host_values: Any) -> None:
        """Take in one step. It waits for no device, and keeps no `Output`.

        `host_values` are the loop's own numbers, such as times. Each is averaged over the steps
        that gave it, unless it is wrapped in `Sum`, `Min`, `Max` or `Mean`. In a skipped step it
        counts if it is a finite Python number.
        """
        if type(metrics) is not dict and not isinstance(metrics, Mapping):
            raise TypeError(
                f"Expected a dict of metrics, got {describe(metrics)}. A training step returns a "
                "pair: state, metrics = step(state, batch)."
            )
        examples = _number("examples", metrics.get("examples", 1))
        skipped = _number("skipped", metrics.get("skipped", False))
        entries: dict[Key, Entry] = {}
        for name, metric in metrics.items():
            if name == "examples" or name == "skipped":
                entries[name, None, "sum"] = examples if name == "examples" else skipped, 1, False
            else:
                entries |= _entries(name, metric, examples, skipped)
        for name, metric in host_values.items():
            if name in metrics:
                raise ValueError(f"The step already reports {name!r}. Give yours another name.")
            for key, entry in _entries(name, metric, 1, skipped).items():
                entries[key] = _of_the_loop(*entry)
        if not entries.keys() <= self._tallies.keys():
            self._admit([key for key in entries if key not in self._tallies])
        # Nothing is added until all is checked, so an error leaves the meter as it was.
        for key, entry in entries.items():
            self._tallies[key].add(entry)

    def read(self) -> dict[str, float]:
        """Each metric since the last `reset`. A mean, minimum or maximum of nothing is NaN."""
        parts: dict[str, dict[Key, tuple[float, float]]] = {}
        for key, tally in self._tallies.items():
            parts.setdefault(key[0], {})[key] = tally.read()
        return {name: _value(own) for name, own in parts.items()}

    def reset(self) -> None:
        """Start a new window."""
        self._tallies = {}

    def state_dict(self) -> dict[str, Any]:
        """The open window as plain data, for a checkpoint's `extra`."""
        return {"tallies": [[*key, tally.state_dict()] for key, tally in self._tallies.items()]}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go on with a saved window. It ends on the same bits as if it had never been saved."""
        if not isinstance(saved, Mapping) or "tallies" not in saved:
            raise ValueError(f"Expected what Meter.state_dict returned, got {describe(saved)}.")
        self._tallies = {
            (name, term, kind): Tally(kind, **own) for name, term, kind, own in saved["tallies"]
        }

    def _admit(self, keys: list[Key]) -> None:
        kinds = {name: kind for name, _, kind in self._tallies}
        for name, _, kind in keys:
            before = kinds.get(name, kind)
            if before != kind and not (before in _MEANS and kind in _MEANS):
                raise TypeError(
                    f"{name!r} is a {kind} in this step and was a {before} in an earlier one, and "
                    "the two do not combine. Give each a name of its own."
                )
        self._tallies |= {key: Tally(key[2]) for key in keys}


def _entries(name: str, metric: Any, examples: Number, skipped: Number) -> dict[Key, Entry]:
    if type(metric) is Tensor or type(metric) is float:
        return {(name, None, "scalar"): (_number(name, metric), examples, skipped)}
    if isinstance(metric, Mean):
        terms: Any = metric.terms if isinstance(metric, SumOfMeans) else {None: metric}
        return {
            (name, term, "mean"): (_number(name, mean.total), _number(name, mean.count), skipped)
            for term, mean in terms.items()
        }
    if isinstance(metric, Output):
        return {}
    for cls, kind in _KINDS.items():
        if isinstance(metric, cls):
            return {(name, None, kind): (_number(name, metric.value), 1, skipped)}
    return {(name, None, "scalar"): (_number(name, metric), examples, skipped)}


def _of_the_loop(value: Number, weight: Number, skipped: Number) -> Entry:
    """Time passes in a skipped step too. A tensor may be a state's, which donation overwrites."""
    if type(weight) is not int and isinstance(weight, Tensor):
        weight = weight.clone()
    if type(value) is float or not isinstance(value, Tensor):
        return value, weight, False if math.isfinite(value) else skipped
    return value.clone(), weight, skipped


def _number(name: str, value: Any) -> Number:
    if type(value) is float or type(value) is int:
        return value
    if isinstance(value, Tensor):
        if not (value.ndim or value.requires_grad):
            return value
        if value.numel() == 1:
            return value.detach().reshape(())
    elif isinstance(value, np.generic | np.ndarray) and value.size == 1:
        return _number(name, value.item())
    elif isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise TypeError(
        f"The metric {name!r} must be one number, but is {describe(value)}. Reduce it, or wrap it "
        "in fstep.Output(...), which a meter passes over."
    )


def _value(parts: dict[Key, tuple[float, float]]) -> float:
    """One metric, from the total and the weight of each of its tallies."""
    (_, _, kind), (total, weight) = next(iter(parts.items()))
    if kind not in _MEANS:
        return float(total) if weight or kind == "sum" else math.nan
    means = [part for (_, term, _), part in parts.items() if term is None]
    terms = [part for (_, term, _), part in parts.items() if term is not None and part[1]]
    if terms:  # As in SumOfMeans: each under its own count, and together under the largest.
        count = max(count for _, count in terms)
        means.append((sum(total / count for total, count in terms) * count, count))
    weight = sum(count for _, count in means)
    return sum(total for total, _ in means) / weight if weight else math.nan
