"""BatchNorm statistics for weights that no forward pass has had."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fstep.core import FrozenDict, Mean, TrainState, evolve
from fstep.core.numerics import scalar, widen
from fstep.step.grad.backward import with_autograd
from fstep.step.grad.objective import Objective
from fstep.step.model.binding import BATCH_NORMS
from fstep.step.model.checks import check_weights
from fstep.step.model.weights import copy_of_weights, with_buffers, with_whole_weights
from fstep.step.rng import EVALUATION, Key, seeded
from fstep.step.train import Step, require_step


def recompute_batch_norm(
    train_step: Any, state: TrainState, batches: Iterable[Any], *, weights: str
) -> TrainState:
    """Measure BatchNorm's statistics anew for some weights, such as an average.

    It runs the step's loss on each batch, eagerly, and each statistic becomes the mean of the
    batches', weighted by their examples. Layers that the step keeps in eval mode, or that the loss
    does not call, keep theirs. Under a mesh, every rank calls it with its own batches.

    An average made with `buffers="average"` gets the statistics for itself. Any other goes with
    the live buffers, so those are replaced: use the result to evaluate or export, and go on
    training with `state`.

    Args:
        train_step: The step from `make_step`, compiled or not.
        state: The state of the run.
        batches: The batches to measure on.
        weights: "params", or the name of an average such as "ema".

    Returns:
        A state with the new statistics. It shares its other leaves with `state`.

    Raises:
        ValueError: There is no batch, or the state has no such weights.
        TypeError: `train_step` is not a training step.

    >>> import fstep
    >>> model, transform = nn.BatchNorm1d(1), fstep.chain(fstep.sgd(), fstep.swa())
    >>> step = fstep.make_step(model, lambda m, x: m(x).sum(), transform)
    >>> batches = [torch.tensor([[1.0], [3.0]]), torch.tensor([[4.0], [8.0]])]
    >>> final = recompute_batch_norm(step, step.init(), batches, weights="swa")
    >>> fstep.state_dict(model, final, weights="swa")["running_mean"]
    tensor([4.])
    """
    step = require_step(train_step, "recompute_batch_norm")
    check_weights(state, step.binding)
    whole = with_whole_weights(state, weights)
    params, buffers = copy_of_weights(whole, weights)
    live = evolve(whole, params=FrozenDict(params), buffers=FrozenDict(buffers))
    if not (layers := _layers(step.binding.model)):
        return state
    totals: dict[str, Mean] = {}
    number = -1
    for number, batch in enumerate(batches):
        if (size := step.count_examples(batch)) == 0:
            continue
        examples = scalar(size, state.applied.device)
        with seeded(Key(state.rng, number, EVALUATION), state), _cumulative(layers.values()):
            after, carry = _forward(step, live, batch, size, layers)
        live = evolve(live, carry=carry)
        for prefix, name in itertools.product(layers, ("running_mean", "running_var")):
            count = examples * after[f"{prefix}num_batches_tracked"]
            _add(totals, {prefix + name: Mean(widen(after[prefix + name]) * count, count)})
    by_rank, totals = step.strategy.exchange(totals, "recompute_batch_norm"), {}
    for each in by_rank:
        _add(totals, each)
    if number < 0 and not totals:
        raise ValueError("recompute_batch_norm got no batch. A generator can be used only once.")
    measured = {k: torch.where(m.count == 0, buffers[k], m.value) for k, m in totals.items()}
    return with_buffers(state, weights, measured)


def _add(totals: dict[str, Mean], parts: Mapping[str, Mean]) -> None:
    totals |= {key: totals[key].merge(m) if key in totals else m for key, m in parts.items()}


def _layers(model: Any) -> dict[str, Any]:
    """The layers that keep statistics, by what the names of their buffers begin with."""
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    return {
        f"{path}.".lstrip("."): module
        for path, module in modules
        if isinstance(module, BATCH_NORMS) and module.running_mean is not None
    }


@contextmanager
def _cumulative(layers: Iterable[Any]) -> Iterator[None]:
    """Without a momentum, a layer takes the plain mean over the calls that it has counted."""
    momenta = [(layer, layer.momentum) for layer in layers]
    try:
        for layer, _ in momenta:
            layer.momentum = None
        yield
    finally:
        for layer, momentum in momenta:
            layer.momentum = momentum


def _forward(
    step: Step, state: TrainState, batch: Any, examples: int, layers: Mapping[str, Any]
) -> tuple[dict[str, Tensor], Any]:
    """The model's tensors and the carry after one batch, which the layers take for their first."""
    objective = Objective(step.binding, step.loss_fn, step.precision, needs_loss=False)
    with with_autograd():
        buffers = {name: buffer.clone() for name, buffer in state.buffers.items()}
        for prefix in layers:
            buffers[f"{prefix}num_batches_tracked"].zero_()
        fresh = evolve(state, buffers=FrozenDict(buffers))
        (_, carry), after = objective.call(
            fresh, lambda model: objective.forward(step.loss_fn, model, fresh, batch, examples)
        )
    return {name: tensor.detach() for name, tensor in after.items()}, carry
