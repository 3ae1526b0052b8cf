"""The `accumulate` stage: the gradients of a whole batch, from those of its microbatches."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fstep.core import nest
from fstep.core.foreach import foreach, rows_of
from fstep.core.frozen import as_dict, freeze
from fstep.core.internals import is_dtensor
from fstep.core.numerics import cast, wide_dtype, widen
from fstep.core.state import TrainState, overlay
from fstep.core.tracing import changes, current_tracer, update_scope
from fstep.distributed.sharding import local_part
from fstep.step.base import outside_dynamo
from fstep.step.grad.losses import LossOutput, merge_outputs
from fstep.step.grad.methods import Method
from fstep.step.grad.result import GradResult
from fstep.step.model.batches import CountExamples, Split, count_examples, split_batch
from fstep.step.strategy import Strategy

GradFunction = Callable[..., GradResult]


@dataclass(frozen=True, eq=False, kw_only=True)
class Accumulate:
    """The stage that splits this rank's batch, calls `grad` on each part, and sums the results.

    Of the parameters and buffers, its result has only those that the forward pass may have changed.

    Attributes:
        checked: The step's checks of a state and a batch.
        method: What `make_step(gradients=...)` puts around the whole batch, if anything.
        needs_counts: See `Grad.needs_counts`.
        has_hooks: Whether `grad` relies on hooks, which Dynamo would drop.
    """

    checked: Callable[[TrainState, Any], AbstractContextManager[None]]
    microbatches: int
    split: Split | None
    count: CountExamples
    method: Method | None
    needs_counts: Callable[[LossOutput], bool]
    has_hooks: bool
    strategy: Strategy

    def __call__(self, grad: GradFunction, state: TrainState, batch: Any) -> GradResult:
        if torch.compiler.is_dynamo_compiling() and (self.method is not None or self.has_hooks):
            return outside_dynamo("taps, `remat=` or `gradients=`", self, grad, state, batch)
        with self.checked(state, batch), update_scope():
            state = self.strategy.gather_params(state)
            if self.method is None:
                result = self._of_this_rank(grad, state, batch)
            else:
                result = self.method(partial(self._of_all_ranks, grad), state, batch)
        whole = {name: p for name, p in result.params.items() if not is_dtensor(p)}
        weights = as_dict(state.params | state.frozen)
        params = changes(whole, {name: local_part(weights[name]) for name in whole})
        return replace(result, params=params, buffers=changes(result.buffers, state.buffers))

    def _of_all_ranks(self, grad: GradFunction, state: TrainState, batch: Any) -> GradResult:
        """A method such as SAM looks at the gradients, so they are reduced first."""
        return self.strategy.reduce(state, self._of_this_rank(grad, state, batch))

    def _of_this_rank(self, grad: GradFunction, state: TrainState, batch: Any) -> GradResult:
        if self.microbatches == 1:
            options = {} if current_tracer() is None else {"is_fused": True}
            result = self._marked(grad(state, batch, examples=self.count(batch), **options))
            if result.reduced:
                return result
        else:
            result = self._marked(self._over_microbatches(grad, state, batch))
        return self.strategy.after_microbatches(state, result)

    def _marked(self, result: GradResult) -> GradResult:
        return replace(result, is_share=result.count is None and self.needs_counts(result.output))

    def _over_microbatches(self, grad: GradFunction, state: TrainState, batch: Any) -> GradResult:
        """A loss with one count takes one pass, and its gradients are weighted afterwards. Terms
        with different counts need theirs before the backward pass, so a first pass collects them.
        """
        count = None if self.count is count_examples else self.count
        parts, sizes = split_batch(batch, self.microbatches, self.split, count)
        if self.strategy.in_lockstep:
            missing = self.microbatches - len(parts)
            parts, sizes = parts + parts[:1] * missing, sizes + [0] * missing
            grad = grad if self.strategy.syncs_batch_norm else partial(_keeping_buffers, grad)
        one_pass = partial(_one_pass, grad, state, parts, sizes, self.split is None)
        result, terms_vary = one_pass(None)
        output = result.output
        if result.count is not None or not (terms_vary or self.needs_counts(output)):
            return result
        if self.strategy.in_lockstep and not self.needs_counts(output):
            raise ValueError(_MIXED_LOSSES)
        del result  # Its gradients would outlive the next backward pass.
        counts = output.counts()
        summed = self.strategy.sum_counts(counts) if self.needs_counts(output) else None
        return one_pass(summed or counts)[0]


_MIXED_LOSSES = (
    "The loss is a dict for some microbatches and a single value for others. Among these ranks, "
    "return a dict for all."
)


def _keeping_buffers(grad: GradFunction, *args: Any, examples: int, **options: Any) -> GradResult:
    """A microbatch that only keeps this rank in step must not move the model's statistics."""
    result = grad(*args, examples=examples, **options)
    return result if examples else replace(result, buffers={})


def _one_pass(
    grad: GradFunction,
    state: TrainState,
    parts: Sequence[Any],
    sizes: Sequence[int],
    in_order: bool,
    counts: Mapping[str, Tensor] | None,
) -> tuple[GradResult, bool]:
    """The result of all the parts, and whether their losses differ in their terms.

    `in_order` says that the parts are consecutive rows, so that a carry can be cut to match.
    """
    sums: dict[str, Tensor] = {}
    reduced: dict[str, Tensor] = {}
    outputs, carries, weights, current, start = [], [], [], state, 0
    for index, (part, size) in enumerate(zip(parts, sizes, strict=True)):
        carry = _cut(state.carry, current.carry, slice(start, start + size), sum(sizes), in_order)
        given = overlay(current, carry=carry)
        result = grad(given, part, examples=size, microbatch=index, counts=counts)
        sums |= _added(sums, result.grads, result.weight if counts is None else None)
        # These are weighted already, and nothing else holds them.
        reduced |= {k: reduced[k].add_(g) if k in reduced else g for k, g in result.reduced.items()}
        params, buffers = current.params | result.params, current.buffers | result.buffers
        current = overlay(state, params=params, buffers=buffers, carry=result.carry)
        outputs.append(result.output)
        carries.append(result.carry)
        weights += [] if result.count is None else [result.count]
        start += size
        del result  # Its gradients would outlive the next backward pass.
    output = merge_outputs(outputs)
    weight = torch.stack(weights).sum() if weights else None
    if counts is None:
        count = output.loss_and_count()[1] if weight is None else weight
        sums = _divided(sums, torch.where(count == 0, 1, count))
    grads = {name: sums[name] for name in state.params if name in sums}
    carry = _join(state.carry, carries, sizes)
    terms_vary = any(set(each.terms) != set(output.terms) for each in outputs)
    whole = GradResult(grads, output, current.params, current.buffers, carry, weight)
    return replace(whole, reduced=reduced), terms_vary


def _added(
    sums: Mapping[str, Tensor], grads: Mapping[str, Tensor], weight: Tensor | None
) -> dict[str, Tensor]:
    def added(grad: Tensor, *total: Tensor) -> Tensor:
        grad = widen(grad) if weight is None else cast(widen(grad) * weight, wide_dtype(grad.dtype))
        return total[0] + grad if total else grad

    return foreach(added, {k: (g, sums[k]) if k in sums else (g,) for k, g in grads.items()})


def _divided(sums: Mapping[str, Tensor], count: Tensor) -> dict[str, Tensor]:
    return foreach(lambda total: cast(total / count, total.dtype), rows_of(sums))


# A leaf of the carry with one row per example is cut and joined like the batch. Any other goes
# from one microbatch to the next, like a buffer.


def _example_dim(leaf: Any, examples: int) -> int | None:
    """Dimension 0, or 1 in the (layers, examples, features) of torch's recurrent layers."""
    shape = getattr(leaf, "shape", ())
    candidates = shape[:2] if len(shape) == 3 else shape[:1]
    return next((dim for dim, size in enumerate(candidates) if size == examples), None)


def _cut(carry: Any, latest: Any, rows: slice, total: int, in_order: bool) -> Any:
    handed_on = dict(nest.named_leaves(latest, "state.carry"))

    def part(name: str, leaf: Any) -> Any:
        if (dim := _example_dim(leaf, total)) is None:
            return leaf if leaf is None else handed_on.get(name, leaf)
        if not in_order:
            raise ValueError(
                f"{name} has a row for each example, and fstep cannot know which rows your "
                "`split` gave to a microbatch. Use the default split, or put it in the batch."
            )
        return leaf[rows] if dim == 0 else leaf[:, rows].contiguous()

    return nest.with_leaves(carry, [part(*x) for x in nest.named_leaves(carry, "state.carry")])


def _join(before: Any, carries: list[Any], sizes: Sequence[int]) -> Any:
    old = dict(nest.named_leaves(before, "state.carry"))
    tables = [dict(nest.named_leaves(carry, "state.carry")) for carry in carries]

    def whole(name: str, last: Any) -> Any:
        if last is not None and old.get(name) is None:
            raise ValueError(
                f"{name} has no initial value, which microbatches need in order to tell whether "
                "it has a row for each example. Give one with make_step(carry=...)."
            )
        dim = _example_dim(old.get(name), sum(sizes))
        return last if dim is None else torch.cat([table[name] for table in tables], dim)

    return freeze(nest.with_leaves(carries[-1], [whole(*named) for named in tables[-1].items()]))
