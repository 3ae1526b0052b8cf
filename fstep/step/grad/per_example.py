"""Per-example clipping with noise: the gradients of DP-SGD."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fstep.core import Max, Mean, Min, Number, Output, Sum, TrainState, factory, hypers_in, nest
from fstep.core.checks import check_non_negative
from fstep.core.internals import varies_by_row, write_count
from fstep.core.numerics import cast, global_norm, scalar, widen, without_history
from fstep.core.sparse import is_sparse
from fstep.step.grad.losses import LossFunction, LossOutput
from fstep.step.grad.methods import Differentiate, Gradients, value_in
from fstep.step.grad.objective import Objective
from fstep.step.grad.result import GradResult
from fstep.step.model.binding import BATCH_NORMS, Binding
from fstep.step.rng import NOISE, Key, seeded
from fstep.step.vmap import loop, rows_of, vmap, with_rows

_STREAMS_OF_AN_EXAMPLE = 2**16  # One for each microbatch.


@factory
def clip_per_example(
    max_norm: Number, *, noise_multiplier: Number = 0.0, expected_batch_size: float | None = None
) -> Gradients:
    """The gradients of DP-SGD: each example's is clipped, and noise is added to their sum.

        g_i = g_i * min(1, max_norm / (|g_i| + 1e-6))
        g = (sum(g_i) + noise_multiplier * max_norm * normal(0, 1)) / expected_batch_size

    `g_i` is the gradient of the loss of a batch that holds example i alone, so a `Mean`'s count
    gives no example more weight. Without `expected_batch_size` the divisor is the batch's own
    size, which will not do for Poisson sampling. Reports `example_grad_norm`, the mean of `|g_i|`
    before clipping, and `clipped`, the share of examples above `max_norm`.

    The noise follows from `state.rng`, and metrics get none. Privacy accounting is not done here.

    Args:
        max_norm: The largest norm that one example's gradient may have.
        noise_multiplier: The noise's standard deviation, in units of `max_norm`.
        expected_batch_size: What the sum is divided by.

    Returns:
        A value for `make_step(gradients=...)`.

    Raises:
        ValueError: A number is out of range. The step also refuses whatever would let an example
            past the clip, such as BatchNorm or a carry.

    >>> import fstep
    >>> step = fstep.make_step(
    ...     {"w": torch.tensor(0.0)},
    ...     lambda model, x: (model["w"] * x).mean(),
    ...     fstep.sgd(1.0),
    ...     gradients=clip_per_example(1.0),
    ... )
    >>> state, metrics = step(step.init(), torch.tensor([0.5, 100.0]))
    >>> state.params["w"], metrics["clipped"]
    (tensor(-0.7500), tensor(0.5000))
    """
    check_non_negative("clip_per_example", max_norm=max_norm, noise_multiplier=noise_multiplier)
    if expected_batch_size is not None and not 0 < expected_batch_size < float("inf"):
        raise ValueError(
            f"clip_per_example: expected_batch_size must be above 0, not {expected_batch_size}."
        )
    adds_noise = noise_multiplier != 0

    def clip(result: GradResult, state: TrainState) -> GradResult:
        limit = value_in(max_norm, state)
        norm = global_norm(result.grads.values(), 2.0, state.applied.device)
        factor = cast((limit / (norm + 1e-6)).clamp(max=1.0), norm.dtype)
        return result.replace(
            grads={name: widen(g) * factor for name, g in result.grads.items()},
            metrics={"example_grad_norm": norm, "clipped": cast(norm > limit, norm.dtype)},
        )

    def per_example(
        grad: Any, loss_fn: Any, state: TrainState, batch: Any, *, examples: int, **options: Any
    ) -> GradResult:
        def of_example(example: Any, index: int | None) -> GradResult:
            loss, own = loss_fn, options
            if index is not None:  # In a loop, which tells apart neither draws nor writes.
                stream = options.get("microbatch", 0) + index * _STREAMS_OF_AN_EXAMPLE
                loss, own = partial(_without_writes, loss_fn), options | {"microbatch": stream}
            return clip(grad(loss, state, example, examples=1, alone=True, **own), state)

        return _mean_over_examples(of_example, state, batch, examples)

    def of_batch(differentiate: Differentiate, state: TrainState, batch: Any) -> GradResult:
        result = differentiate(state, batch)
        examples = result.output.examples
        size = examples.clamp_min(1) if expected_batch_size is None else expected_batch_size
        sums = {name: g * examples for name, g in result.grads.items()}
        if adds_noise:
            deviation = value_in(noise_multiplier, state) * value_in(max_norm, state)
            with seeded(Key(state.rng, state.step, NOISE), state):
                sums = {k: cast(g + deviation * _noise(g), g.dtype) for k, g in sums.items()}
        grads = {name: g / size for name, g in sums.items()}
        return dataclasses.replace(result, grads=grads, count=scalar(size, examples.device))

    def check(objective: Objective) -> None:
        _refuse_batch_statistics(objective.binding)
        if adds_noise and objective.precision == "fp16":
            raise ValueError(
                "With fp16, one example's overflow skips the step and lowers the loss scale. No "
                'noise hides that, so it would void the privacy guarantee. Use precision="bf16".'
            )

    hypers = hypers_in([max_norm, noise_multiplier])
    return Gradients(
        of_batch, wrap_grad=lambda g: partial(per_example, g), check=check, hypers=hypers
    )


def _mean_over_examples(
    of_example: Callable[[Any, int | None], GradResult], state: TrainState, batch: Any, size: int
) -> GradResult:
    """One pass from those of each example. `of_example` gets its index if `vmap` has to loop."""
    if state.carry is not None:
        raise ValueError(_KEEPS_DATA.format("The state has a carry"))
    rows = _rows(batch, size)
    results: list[GradResult] = []

    def mapped(index: int | None, *rows: Tensor) -> list[Tensor]:
        result = of_example(with_rows(batch, [row[None] for row in rows]), index)
        if result.carry is not None:
            raise ValueError(_KEEPS_DATA.format("The loss returns a carry"))
        if index is not None:  # Not even a write through `.data` may reach the state.
            result = dataclasses.replace(result, params=state.params, buffers={})
        for name, tensor in {**result.params, **result.buffers}.items():
            if index is None and varies_by_row(tensor):
                raise ValueError(_KEEPS_DATA.format(f"The model writes an example into {name}"))
        results.append(result)
        return nest.tensors_of((result.grads, result.output))

    try:
        if any(map(is_sparse, state.buffers.values())):
            stacked = loop(mapped, *rows, cause="a sparse buffer")
        else:
            stacked = vmap(partial(mapped, None), *rows, in_a_loop=mapped)
    except RuntimeError as error:
        if state.buffers and re.search("in-?place|broadcast shape", str(error)):
            error.add_note(_KEEPS_DATA.format("The model may write an example into its buffers"))
        raise
    one, each = results.pop(), [without_history(tensor[:size]) for tensor in stacked]
    grads, output = nest.with_tensors((one.grads, one.output), each)
    params, buffers = nest.map_tensors(without_history, (one.params, one.buffers))
    examples = scalar(size, state.applied.device)
    output = LossOutput(_merged(output.terms, size), _merged(output.aux, size), examples)
    return GradResult(_merged(grads, size), output, params, buffers, None, examples)


_KEEPS_DATA = (
    "{}, through which examples would reach the next state unclipped. clip_per_example needs a "
    "model and a loss that keep nothing of a batch."
)


def _without_writes(loss_fn: LossFunction, model: Any, batch: Any, **keywords: Any) -> Any:
    def tensors() -> dict[str, Tensor]:
        if isinstance(model, nn.Module):
            return dict([*model.named_parameters(), *model.named_buffers()])
        return dict(nest.named_leaves(model, "model"))

    before = {name: (x, write_count(x)) for name, x in tensors().items() if x is not None}
    result, after = loss_fn(model, batch, **keywords), tensors()
    for name, (tensor, count) in before.items():
        if after.get(name) is not tensor or write_count(tensor) != count:
            raise ValueError(_KEEPS_DATA.format(f"The model writes into {name}"))
    return result


def _rows(batch: Any, size: int) -> list[Tensor]:
    rows = rows_of(batch, size, "examples")
    if not rows:
        raise ValueError("clip_per_example needs a batch of tensors, with a row for each example.")
    if size > 1 and (name := _list_of_examples(batch, "batch", size)):
        raise TypeError(
            f"{name} seems to have an item for each example, which vmap cannot map. Make it a "
            "tensor, or leave it out of the batch."
        )
    # Poisson sampling may draw no example. One of zeros then shows the result's form.
    return rows if size else [row.new_zeros(1, *row.shape[1:]) for row in rows]


def _list_of_examples(node: Any, name: str, size: int) -> str | None:
    """Each example would be shown the whole of such a list."""
    if isinstance(node, list | tuple) and len(node) == size and not nest.tensors_of(node):
        return name
    items = (nest.children(node) or {}).items()
    found = (_list_of_examples(child, nest.child_name(name, node, k), size) for k, child in items)
    return next(filter(None, found), None)


def _merged(values: Mapping[str, Any], size: int) -> dict[str, Any]:
    """Values that have a row for each example, as those of the batch."""
    merged: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Tensor):
            merged[name] = value.sum(0) / (size or 1)
        elif isinstance(value, Mean):
            merged[name] = Mean(value.total.where(value.count != 0, 0).sum(), value.count.sum())
        elif isinstance(value, Output):
            merged[name] = nest.map_tensors(lambda t: t.flatten(0, min(1, t.ndim - 1)), value)
        elif isinstance(value, Sum):
            merged[name] = Sum(value.value.sum())
        elif size:
            is_min = isinstance(value, Min)
            merged[name] = Min(value.value.min()) if is_min else Max(value.value.max())
    return merged


def _noise(like: Tensor) -> Tensor:
    """Of unit variance in each real number, and the same whatever the strides."""
    noise = torch.randn(like.shape, dtype=like.dtype, device=like.device)
    return noise * 2**0.5 if like.is_complex() else noise


def _refuse_batch_statistics(binding: Binding) -> None:
    model = binding.model
    for name, module in model.named_modules() if isinstance(model, nn.Module) else ():
        tracks = getattr(module, "track_running_stats", False)
        if module.training if tracks else isinstance(module, BATCH_NORMS):
            raise ValueError(
                f"{name or 'The model'} is a {type(module).__name__} that takes statistics over "
                "the batch, so no example has a gradient of its own. Use GroupNorm or LayerNorm, "
                "or freeze its running statistics with .eval()."
            )
