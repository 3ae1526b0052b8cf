"""One pass over a validation set."""

import contextlib
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from fstep.core import Output, describe, listing, nest
from fstep.core.checks import optional_number, require_choice
from fstep.core.members import by_member, count_members
from fstep.core.state import TrainState, require_state
from fstep.distributed.collectives import CollectiveCounter
from fstep.distributed.world import RankError, World, world
from fstep.loop.callbacks import says_stop
from fstep.loop.data.empty import is_empty
from fstep.loop.data.feed import are_loaders
from fstep.loop.data.one_pass import one_pass, refuse_share
from fstep.loop.interrupts import Cancelled, wants_to_abandon
from fstep.loop.lockstep import Lockstep
from fstep.loop.meter import Meter, totals_of, values_of
from fstep.loop.totals import Totals, joined
from fstep.step.model.weights import with_whole_weights
from fstep.step.sweep import member


def evaluate(
    eval_step: Callable[..., Mapping[str, Any]],
    state: TrainState,
    loader: Any,
    *,
    max_batches: int | None = None,
    on_batch: Callable[[Any, dict[str, Any]], Any] | None = None,
    gather: bool = False,
    nonfinite: Literal["warn", "raise"] = "warn",
) -> dict[str, Any]:
    """Run an evaluation step over a loader, and combine the metrics as if of one big batch.

    With a step that has a mesh, every rank calls it with its own share of the data, and gets the
    result of all. The shares may differ in length or be empty. A large model whose weights are
    split stays so, and then the ranks take their batches in step.

    Args:
        eval_step: From `make_eval_step`, compiled or not, which also chooses raw or averaged
            weights. It is called as `eval_step(state, batch, seed=index)`. For a stacked state,
            it is a `sweep` of one.
        state: The state to evaluate. It is neither changed nor donated.
        loader: Any iterable of batches. They may differ in size. An endless `StepLoader` gives one
            epoch. For `Tasks`, it may be a dict of loaders by task.
        max_batches: Take only the first so many.
        on_batch: Called as `on_batch(batch, outputs)`, where `outputs` holds the content of each
            `Output` by name. It stops the evaluation by returning `True`.
        gather: Also return each `Output`, joined over the batches and ranks, on the CPU.
        nonfinite: Whether a loss that is NaN or infinite warns, or raises `FloatingPointError`.
            In a sweep, that takes one that is so for every member.

    Returns:
        A float for each metric, and with `gather` each `Output`. For a sweep, each metric is a
        tensor with an entry for each member.

    Raises:
        ValueError: The loader gives no batch.
        FloatingPointError: With `nonfinite="raise"`, a loss is NaN or infinite.
        TypeError: `eval_step` is a training step, or `loader` a single batch.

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
    members = count_members(state)
    has_mesh = getattr(eval_step, "mesh", None) is not None
    ranks, calls = world() if has_mesh else World(), CollectiveCounter.calls
    strategy: Any = eval_step.strategy if has_mesh else None  # type: ignore[attr-defined]
    in_lockstep = has_mesh and strategy.needs_others(state)
    if in_lockstep:
        eval_step = _twin(eval_step, "reduces", False)
    elif has_mesh:
        state = with_whole_weights(state, eval_step.weights)  # type: ignore[attr-defined]
        eval_step = _twin(eval_step, "mesh", None)

    def evaluate_locally() -> RankResult:
        meter, kept = Meter(members=members), []
        lockstep = Lockstep(ranks if in_lockstep else World(), state.applied.device)
        batches = lockstep.told(one_pass(loader, max_batches, is_share=has_mesh))
        for index, batch in enumerate(batches):
            if has_mesh and wants_to_abandon() and not in_lockstep:
                break
            if has_mesh and is_empty(batch):
                continue
            if not lockstep.announce(batch, stops=in_lockstep and wants_to_abandon()):
                break
            seed = index if in_lockstep else index * ranks.size + ranks.rank
            # As a tensor, one graph of a compiled sweep serves all its values.
            given = seed if members is None else torch.tensor(seed, device="cpu")
            metrics = eval_step(state, batch, seed=given)
            if index == 0 and not has_mesh and CollectiveCounter.calls == calls:
                refuse_share(loader, "make_eval_step")
            meter.add(metrics)
            outputs = {name: m.tree for name, m in metrics.items() if isinstance(m, Output)}
            kept.append((index, nest.map_tensors(_kept, outputs) if gather else {}))
            with lockstep.telling_errors():
                must_stop = on_batch is not None and says_stop(on_batch(batch, outputs))
            if must_stop:
                lockstep.stop()
                break
        for spare in lockstep.spare_batches():
            eval_step(state, spare)
        if has_mesh and strategy.repeats_batches:
            meter, kept = Meter(), []
        return RankResult(totals_of(meter), kept)

    shares = _of_every_rank(ranks, evaluate_locally, tells_errors=not in_lockstep)
    batches = sorted((pair for share in shares for pair in share.outputs), key=lambda pair: pair[0])
    if not batches:
        raise ValueError(
            "There is nothing to evaluate: the loader gave no batch. An iterator or a generator "
            "is empty after its first pass, and drop_last=True drops a set smaller than one batch."
        )
    values = values_of(joined(share.totals for share in shares))
    _report_nonfinite(values, nonfinite)
    parts: dict[str, list[Output]] = {}
    for _, outputs in batches:
        for name, tree in outputs.items():
            parts.setdefault(name, []).append(Output(tree))
    return values | {name: _joined(pieces, members) for name, pieces in parts.items()}


def _joined(pieces: list[Output], members: int | None) -> Output:
    if members is None:
        return Output.join(pieces)
    each = [Output.join([member(piece, index) for piece in pieces]) for index in range(members)]
    columns = zip(*map(nest.tensors_of, each), strict=True)
    return nest.with_tensors(each[0], map(torch.stack, columns))


class RankResult(NamedTuple):
    """One rank's result. `outputs` has each batch's index, and what is to be gathered."""

    totals: Totals
    outputs: list[tuple[int, dict[str, Any]]]


def _of_every_rank(
    ranks: World, work: Callable[[], RankResult], *, tells_errors: bool
) -> list[RankResult]:
    """If one rank fails or is told to stop, all leave the evaluation in the same way."""
    if ranks.size == 1:
        return [work()]
    try:
        local = work()
    except Exception as error:
        with contextlib.suppress(RankError):
            if tells_errors:  # Otherwise the others may be waiting inside a step.
                ranks.exchange(f"{type(error).__name__}: {error}", _OCCASION)
        raise
    shares: list[Any] = ranks.exchange(None if wants_to_abandon() else local, _OCCASION)
    for rank, share in enumerate(shares):
        if isinstance(share, str):
            raise RankError(f"The evaluation failed on rank {rank}, with {share}")
    if None in shares:
        raise Cancelled
    return shares


_OCCASION = "the end of `evaluate`"
_twins: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def _twin(eval_step: Any, option: str, value: Any) -> Any:
    """The step with another option. Remembered, since a compiled one would compile again."""
    known = _twins.setdefault(eval_step, {})
    if option not in known:
        known[option] = eval_step.replace(**{option: value})
    return known[option]


def _check_arguments(eval_step: Any, loader: Any, on_batch: Any, nonfinite: str) -> None:
    if not callable(eval_step) or hasattr(eval_step, "init"):
        raise TypeError(
            f"evaluate takes the result of fstep.make_eval_step(model, loss_fn), not {eval_step!r}."
        )
    if isinstance(loader, Tensor | np.ndarray | Mapping) and not are_loaders(loader):
        raise TypeError(
            f"The loader must be an iterable of batches, but is {describe(loader)}. To evaluate "
            "one batch, put it in a list."
        )
    if on_batch is not None and not callable(on_batch):
        raise TypeError(f"on_batch must be a function of (batch, outputs), not {on_batch!r}.")
    require_choice("nonfinite", nonfinite, ("warn", "raise"))


def _kept(tensor: Tensor) -> Tensor:
    """A copy, since a slice would hold on to all of the activation that it was cut from."""
    return tensor.to("cpu", copy=True)


def _report_nonfinite(values: Mapping[str, Any], action: str) -> None:
    losses = {k: value for k, value in values.items() if k.partition("/")[0] == "loss"}
    rows = {name: by_member(value) or [value] for name, value in losses.items()}
    # A member that has diverged is a result of the sweep, and no fault.
    bad = [f"{k} is {row[0]}" for k, row in rows.items() if not any(map(math.isfinite, row))]
    if not bad:
        return
    message = (
        f"The validation loss is not finite: {listing(bad)}. Either a batch gave that value, or "
        "the loss is a Mean whose count was 0 in every batch."
    )
    if action == "raise":
        raise FloatingPointError(message)
    warnings.warn(message, RuntimeWarning, stacklevel=3)
