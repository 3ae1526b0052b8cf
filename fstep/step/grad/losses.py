"""Reading what a loss function returns."""

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fstep.core import FrozenDict, describe, nest
from fstep.core.metrics import Max, Mean, Min, Output, Sum, SumOfMeans
from fstep.core.numerics import is_inexact, scalar, widen, without_history

LossFunction = Callable[..., Any]
Terms = Mapping[str, Tensor | Mean]


@dataclass(frozen=True)
class LossOutput:
    """The result of a loss function for one batch: its loss terms and its other metrics.

    Attributes:
        terms: The losses whose sum is differentiated, by the names they are reported under.
        aux: The other metrics.
        examples: The weight of each bare scalar among them.
    """

    terms: Terms
    aux: Mapping[str, Any]
    examples: Tensor

    def weighted(self, metric: Any) -> Any:
        """A metric in the form in which it merges with those of other batches."""
        if isinstance(metric, Tensor):
            return Mean(metric * self.examples, self.examples)
        return metric

    def loss(self) -> Tensor | Mean:
        terms: list[Any] = list(self.terms.values())
        if not any(isinstance(term, Mean) for term in terms):
            return sum(terms[1:], terms[0])
        if self.terms.keys() & {"loss", "loss/loss"}:
            return terms[0]
        return SumOfMeans.of(FrozenDict({k: self.weighted(v) for k, v in self.terms.items()}))

    def loss_and_count(self) -> tuple[Tensor, Tensor]:
        loss = self.loss()
        if isinstance(loss, SumOfMeans):
            return sum(term.value for term in loss.terms.values()), loss.count  # type: ignore[return-value]
        return (loss.value, loss.count) if isinstance(loss, Mean) else (loss, self.examples)

    def counts(self) -> dict[str, Tensor]:
        """The count that each term is a mean over."""
        return {name: self.weighted(term).count for name, term in self.terms.items()}

    def metrics(self) -> dict[str, Any]:
        loss = {"loss": self.loss()} if self.terms else {}
        return {**loss, **self.terms, "examples": self.examples, **self.aux}

    def detached(self) -> "LossOutput":
        terms, aux = nest.map_tensors(without_history, (self.terms, self.aux))
        return LossOutput(terms, aux, self.examples)


def merge_outputs(outputs: Sequence[LossOutput]) -> LossOutput:
    """The output that the loss would give for all these batches as one."""

    def merged(name: str, values: list[tuple[LossOutput, Any]]) -> Any:
        metrics = [output.weighted(value) for output, value in values]
        if len({type(metric) for metric in metrics}) > 1:
            raise TypeError(f"{name} is not the same kind of metric in every microbatch.")
        if isinstance(metrics[0], Output):
            return Output.join(metrics)
        metric = functools.reduce(lambda a, b: a.merge(b), metrics)
        return metric.value if all(isinstance(value, Tensor) for _, value in values) else metric

    def by_name(tables: list[Mapping[str, Any]]) -> dict[str, Any]:
        names = dict.fromkeys(name for table in tables for name in table)
        pairs = list(zip(outputs, tables, strict=True))
        return {k: merged(k, [(output, t[k]) for output, t in pairs if k in t]) for k in names}

    examples = torch.stack([output.examples for output in outputs]).sum()
    terms, aux = by_name([each.terms for each in outputs]), by_name([each.aux for each in outputs])
    return LossOutput(terms, aux, examples)


def takes_state(loss_fn: LossFunction) -> bool:
    """Whether the loss function declares the keyword `state`. Also checks its signature."""
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of (model, batch), not {describe(loss_fn)}.")
    if type(loss_fn).__module__ == torch.nn.MSELoss.__module__:
        raise TypeError(
            f"loss_fn is called with (model, batch), but {type(loss_fn).__name__} takes "
            "(input, target). Wrap it: lambda model, batch: criterion(model(batch[0]), batch[1])."
        )
    is_module = isinstance(loss_fn, torch.nn.Module)
    signature = inspect.signature(loss_fn.forward if is_module else loss_fn)  # type: ignore[attr-defined]
    keywords = {"state": None} if "state" in signature.parameters else {}
    try:
        signature.bind(None, None, **keywords)
    except TypeError:
        raise TypeError(
            f"loss_fn must take (model, batch) or (model, batch, *, state), not {signature}."
        ) from None
    return bool(keywords)


def read_result(
    result: Any, examples: Tensor, *, needs_loss: bool
) -> tuple[LossOutput, dict[str, Any]]:
    """Check a loss function's result. Returns its output, and `{"carry": ...}` if it has one."""
    try:
        return _read_result(result, examples, needs_loss)
    except (TypeError, ValueError) as error:
        if (problem := _whole_output(result)) is None:
            raise
        raise type(error)(problem) from None


def _whole_output(result: Any) -> str | None:
    """What to do, if a model's output, such as those of transformers, stands for a loss."""
    loss = result[0] if type(result) is tuple and len(result) == 2 else result
    for value in (loss, *(loss.values() if type(loss) is dict else ())):
        if "loss" not in dir(value) and "to_tuple" not in dir(value):
            continue
        if getattr(value, "loss", None) is not None:
            fix = "Return its `.loss`, as in `model(**batch).loss`."
        elif hasattr(value, "loss"):
            fix = "Its `.loss` is None: give the model `labels`, and return `model(**batch).loss`."
        else:
            fix = "It has no `.loss`: compute a loss from its entries, or use a model with a head."
        return f"loss_fn returned a model's whole output as a loss: {describe(value)}. {fix}"
    return None


def _read_result(
    result: Any, examples: Tensor, needs_loss: bool
) -> tuple[LossOutput, dict[str, Any]]:
    loss, aux = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(aux, Mapping):
        raise TypeError(
            f"loss_fn must return `loss` or `(loss, aux)` with a dict as aux, not {describe(aux)}. "
            'Name its entries, as in {"accuracy": accuracy, "logits": fstep.Output(logits)}.'
        )
    is_dict = isinstance(loss, Mapping)
    named = {f"loss/{k}": v for k, v in loss.items()} if is_dict else {"loss": loss}
    if loss is None or not named:
        if needs_loss:
            raise TypeError("loss_fn returned no loss. It must return `loss` or `(loss, aux)`.")
        named = {}
    losses = {name: _read_loss(value, name, examples.device) for name, value in named.items()}
    terms = {"loss/loss": losses["loss/loss"]} if "loss/loss" in losses else losses
    metrics = {name: value for name, value in losses.items() if name not in terms}
    for name, value in aux.items():
        if not isinstance(name, str) or name in ("loss", "examples", "skipped") or name in losses:
            raise ValueError(
                f"aux cannot have an entry {name!r}. Its names are strings, other than those "
                "that the step reports itself: 'loss', 'examples', 'skipped' and the losses'."
            )
        if name != "carry":
            metrics[name] = read_metric(value, f"aux[{name!r}]", examples.device)
    return LossOutput(terms, metrics, examples), {"carry": aux["carry"]} if "carry" in aux else {}


def _read_loss(value: Any, name: str, device: torch.device) -> Tensor | Mean:
    if name == "loss" and not isinstance(value, Tensor | Mean):
        raise TypeError(
            f"The loss must be a scalar tensor, a fstep.Mean or a dict of them, not "
            f"{describe(value)}. Return the tensor itself: `.item()` cuts off the gradient."
        )
    if isinstance(value, Mean):
        return read_metric(value, name, device)
    hint = "Reduce it with `.mean()`, or return fstep.Mean(total=losses.sum(), count=n)."
    if name != "loss":
        hint += ' If the dict is a model\'s output, return only its `["loss"]`.'
    return _read_scalar(value, name, device, hint)


def read_metric(value: Any, name: str, device: torch.device) -> Any:
    hint = "Reduce it to one number, or wrap it in fstep.Output(...) to get it back whole."
    if isinstance(value, Output):
        return value
    if isinstance(value, Mean):
        total = _read_scalar(value.total, f"The total of {name}", device, "Sum it.")
        count = _read_scalar(value.count, f"The count of {name}", device, "Sum it.")
        return Mean(total, count.detach())
    if isinstance(value, Sum | Min | Max):
        return type(value)(_read_scalar(value.value, name, device, hint))
    return _read_scalar(value, name, device, hint)


def _read_scalar(value: Any, name: str, device: torch.device, hint: str) -> Tensor:
    if isinstance(value, Tensor) and all(size == 1 for size in value.shape):
        value = widen(value.reshape(()) if value.ndim else value)
    elif isinstance(value, numbers.Real):
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    elif not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        raise ValueError(f"{name} must be a scalar, but is {describe(value)}. {hint}")
    value = scalar(value, device)
    # Bools would add up to True, and narrow integers wrap around.
    return value if is_inexact(value) else value.long()
