"""One pass over a validation set."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import numpy as np
from torch import Tensor

from fstep.core import nest
from fstep.core.messages import describe, listing
from fstep.core.metrics import Output
from fstep.core.state import TrainState, require_state
from fstep.loop.arguments import optional_number
from fstep.loop.callbacks import says_stop
from fstep.loop.data.feed import sampler_of
from fstep.loop.meter import Meter


def evaluate(
    eval_step: Callable[..., Mapping[str, Any]],
    state: TrainState,
    loader: Iterable[Any],
    *,
    max_batches: int | None = None,
    on_batch: Callable[[Any, dict[str, Any]], Any] | None = None,
    gather: bool = False,
    nonfinite: Literal["warn", "raise"] = "warn",
) -> dict[str, Any]:
    """The metrics of all the loader's batches as if they were one, as `{name: float}`.

    Args:
        eval_step: From `make_eval_step`, compiled or not, which also chooses raw or averaged
            weights. It is called as `eval_step(state, batch, seed=index)`.
        state: It is neither changed nor donated.
        loader: Any iterable of batches. They may differ in size. An endless `StepLoader` gives
            one epoch.
        max_batches: Take only the first so many.
        on_batch: Called as `on_batch(batch, outputs)`, where `outputs` holds the content of each
            `Output` by name. It stops the evaluation by returning `True`.
        gather: Also return each `Output`, joined over the batches, on the CPU.
        nonfinite: Whether a loss that is NaN or infinite warns, or raises `FloatingPointError`.

    >>> import fstep, torch
    >>> model, loss_fn = {"w": torch.tensor(0.0)}, lambda m, x: (x - m["w"]).mean()
    >>> state = fstep.make_step(model, loss_fn, fstep.sgd(0.1)).init()
    >>> batches = [torch.tensor([1.0, 1.0, 1.0]), torch.tensor([5.0])]
    >>> evaluate(fstep.make_eval_step(model, loss_fn), state, batches)
    {'loss': 2.0, 'examples': 4.0}
    """
    require_state(state)
    _check_arguments(eval_step, loader, on_batch, nonfinite)
    max_batches = optional_number("max_batches", max_batches, 1)
    if (sampler := sampler_of(loader)) and sampler.stop is None:
        max_batches = min(max_batches or sampler.steps_per_epoch, sampler.steps_per_epoch)
    meter, index = Meter(), None
    parts: dict[str, list[Output]] = {}
    for index, batch in enumerate(itertools.islice(loader, max_batches)):
        metrics = eval_step(state, batch, seed=index)
        meter.add(metrics)
        outputs = {name: m.tree for name, m in metrics.items() if isinstance(m, Output)}
        for name, tree in outputs.items() if gather else ():
            parts.setdefault(name, []).append(Output(nest.map_tensors(_kept, tree)))
        if on_batch is not None and says_stop(on_batch(batch, outputs)):
            break
    if index is None:
        raise ValueError(
            "There is nothing to evaluate: the loader gave no batch. An iterator or a generator "
            "is empty after its first pass, and drop_last=True drops a set smaller than one batch."
        )
    values = meter.read()
    _report_nonfinite(values, nonfinite)
    return values | {name: Output.join(pieces) for name, pieces in parts.items()}


def _check_arguments(eval_step: Any, loader: Any, on_batch: Any, nonfinite: str) -> None:
    if not callable(eval_step) or hasattr(eval_step, "init"):
        raise TypeError(
            f"evaluate takes the result of fstep.make_eval_step(model, loss_fn), not {eval_step!r}."
        )
    if isinstance(loader, Tensor | np.ndarray | Mapping):
        raise TypeError(
            f"The loader must be an iterable of batches, but is {describe(loader)}. To evaluate "
            "one batch, put it in a list."
        )
    if on_batch is not None and not callable(on_batch):
        raise TypeError(f"on_batch must be a function of (batch, outputs), not {on_batch!r}.")
    if nonfinite not in ("warn", "raise"):
        raise ValueError(f"nonfinite must be 'warn' or 'raise', not {nonfinite!r}.")


def _kept(tensor: Tensor) -> Tensor:
    """A copy, since a slice would hold on to all of the activation that it was cut from."""
    return tensor.to("cpu", copy=True)


def _report_nonfinite(values: Mapping[str, float], action: str) -> None:
    bad = [
        f"{name} is {value}"
        for name, value in values.items()
        if name.partition("/")[0] == "loss" and not math.isfinite(value)
    ]
    if not bad:
        return
    message = (
        f"The validation loss is not finite: {listing(bad)}. Either a batch gave that value, or "
        "the loss is a Mean whose count was 0 in every batch."
    )
    if action == "raise":
        raise FloatingPointError(message)
    warnings.warn(message, RuntimeWarning, stacklevel=3)
