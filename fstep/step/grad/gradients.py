"""The `grad` stage: one forward and backward pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fstep.core import FrozenDict, Mean
from fstep.core.foreach import copies, foreach, rows_of
from fstep.core.frozen import as_dict
from fstep.core.history import differentiated_loss, keeps_history
from fstep.core.numerics import can_branch_on, cast, widen, without_history
from fstep.core.sparse import is_sparse
from fstep.core.state import TrainState, overlay
from fstep.core.tracing import current_tracer, update_scope
from fstep.step.exchange import Exchange
from fstep.step.grad.backward import PROBE, backward, with_autograd, with_differentiable_copies
from fstep.step.grad.losses import LossFunction, LossOutput
from fstep.step.grad.objective import Objective
from fstep.step.grad.result import GradResult
from fstep.step.grad.taps import TapRecorder, Taps
from fstep.step.model.batches import fresh_copy
from fstep.step.model.precision import no_autocast
from fstep.step.rng import Key, seeded, stream_of_rank
from fstep.step.strategy import Strategy


@dataclass(frozen=True, eq=False)
class Grad:
    """The stage that takes a microbatch's gradient with respect to the `trained` parameters."""

    objective: Objective
    trained: Sequence[str]
    taps: Taps
    strategy: Strategy

    def __call__(
        self,
        loss_fn: LossFunction,
        state: TrainState,
        batch: Any,
        *,
        examples: int,
        microbatch: Tensor | int | None = None,
        counts: Mapping[str, Tensor] | None = None,
        alone: bool = False,
        is_fused: bool = False,
    ) -> GradResult:
        """With `counts`, each loss term is divided by its count there and not by its own.

        A microbatch that needs them and has none skips its backward pass, and only reports its
        own. One that is `alone` is a batch by itself, and needs none.

        `is_fused` says that the caller is in the same graph. If a graph has this stage alone, it
        avoids collectives, since those keep a graph from following branches.
        """
        objective, strategy, device = self.objective, self.strategy, state.applied.device
        forward = partial(objective.forward, partial(_differentiated, loss_fn))

        def run(tracked: dict[str, Tensor]) -> GradResult:
            for name in filter(exchange.weights.__contains__, exchange.takes):
                tracked[name] = exchange.weights[name].requires_grad_()
            live = self._working_copy(exchange.lend(state), tracked | dict(exchange.weights))
            recorder = TapRecorder(self.taps, tracked.get(PROBE), device)

            def forward_and_backward(model: Any) -> tuple[Any, LossOutput, Any]:
                objective.binding.hooks.register_on(tracked)
                output, carry = strategy.forward(forward, model, live, batch, examples)
                output, divisors = exchange.end_forward(output), fresh_copy(counts)
                if counts is None and not alone and self.needs_counts(output):
                    if microbatch is not None:
                        return ({}, {}), output.detached(), carry
                    divisors = strategy.sum_counts(output.counts())

                def unscaled(grad: Tensor) -> Tensor:
                    return self._unscaled({"": grad}, state, output)[""]

                recorder.begin_backward(unscaled)
                exchange.weigh(output, divisors is not None, unscaled)
                grads = self._backward(_share_of_loss(output, divisors), state, tracked, exchange)
                tapped = replace(output, aux=recorder.added_to(output.aux))
                return grads, strategy.mask(tapped, examples).detached(), carry

            with recorder.attached():
                ((grads, reduced), output, carry), after = objective.call(
                    live, forward_and_backward
                )
            before, after = as_dict(state.buffers), exchange.close(after)
            params = {name: p for name, p in after.items() if name not in before}
            if strategy.is_collective:
                params |= _left_alone(params, live, state)
            if not keeps_history():
                params = {k: p.detach() if p.requires_grad else p for k, p in params.items()}
            buffers = {
                name: self._next_buffer(name, after[name], old)
                for name, old in before.items()
                if not (after[name] is old and is_sparse(old))  # No graph could return it.
            }
            grads = self._unscaled(grads, state, output)
            return GradResult(grads, output, params, buffers, carry, reduced=reduced)

        params = as_dict(state.params)
        stream = stream_of_rank(0 if microbatch is None else microbatch, strategy.rank)
        with update_scope(), seeded(Key(state.rng, state.step, stream), state), with_autograd():
            is_part = microbatch is not None
            may_defer = is_part or (current_tracer() is not None and not is_fused)
            exchange = strategy.begin_pass(state, is_microbatch=is_part, may_defer=may_defer)
            inputs = {name: params[name] for name in self.trained if name not in exchange.weights}
            if self.taps.need_gradients:
                inputs[PROBE] = torch.zeros((), device=device)
            return with_differentiable_copies(run, inputs)

    def needs_counts(self, output: LossOutput) -> bool:
        """Whether no factor could turn the gradients of a part into its share of the whole's.

        Then each term must be divided by its count in the whole, before the backward pass.
        """
        terms = output.terms.values()
        weigh_differently = len(terms) > 1 and any(isinstance(term, Mean) for term in terms)
        # Microbatches may differ in their terms, and a rank in lockstep cannot repeat them alone.
        weigh_differently |= self.strategy.in_lockstep and "loss" not in output.terms
        return weigh_differently or self.strategy.needs_counts or self.taps.need_gradients

    def _working_copy(self, state: TrainState, tracked: dict[str, Tensor]) -> TrainState:
        """The state with weights and buffers that the model may write into."""
        params = tracked | copies({k: p for k, p in state.params.items() if k not in tracked})
        ordered = FrozenDict({name: params[name] for name in state.params})
        return overlay(state, params=ordered, buffers=FrozenDict(copies(state.buffers)))

    def _backward(
        self, loss: Tensor, state: TrainState, tracked: dict[str, Tensor], exchange: Exchange
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        with no_autocast(state.applied.device):
            scaled = loss if (scale := self._scale(state)) is None else loss * scale
            return backward(scaled, tracked, self.objective.binding, exchange)

    def _unscaled(
        self, grads: dict[str, Tensor], state: TrainState, output: LossOutput
    ) -> dict[str, Tensor]:
        scale = self._scale(state)
        if scale is not None:
            grads = foreach(lambda g: widen(g) / scale, rows_of(grads))
        # Through shared statistics, even a fully masked batch bears on other ranks' losses.
        return grads if self.strategy.syncs_batch_norm else _zero_if_empty(grads, output)

    def _scale(self, state: TrainState) -> Tensor | None:
        is_scaled = self.objective.precision == "fp16"
        return state.scaler["scale"] if is_scaled and state.scaler else None

    def _next_buffer(self, name: str, new: Tensor, old: Tensor) -> Tensor:
        if new.shape != old.shape and name in self.objective.binding.transient:
            return old  # A cache that grew. The module makes it again when it needs to.
        if new.is_floating_point() == old.is_floating_point():
            new = cast(new, old.dtype)
        return without_history(new)


def _left_alone(
    after: Mapping[str, Tensor], lent: TrainState, state: TrainState
) -> dict[str, Tensor]:
    """In a trace, the state's own tensors for the copies that nothing has written into.

    The compiler finds that out by itself only for its inputs, and not for weights that it gathers.
    """
    if (tracer := current_tracer()) is None or keeps_history():
        return {}
    kept = {name: p for name, p in after.items() if p is lent.params.get(name)}
    written = tracer.written_among(kept)
    return {name: state.params[name] for name in kept if name not in written}


def _differentiated(loss_fn: LossFunction, model: Any, batch: Any, **keywords: Any) -> Any:
    with differentiated_loss(True):
        return loss_fn(model, batch, **keywords)


def _share_of_loss(output: LossOutput, counts: Mapping[str, Tensor] | None) -> Tensor:
    if counts is None:
        return output.loss_and_count()[0]
    means = {name: output.weighted(term) for name, term in output.terms.items()}
    return sum(Mean(mean.value * mean.count, counts[name]).value for name, mean in means.items())  # type: ignore[return-value]


def _zero_if_empty(grads: dict[str, Tensor], output: LossOutput) -> dict[str, Tensor]:
    if all(isinstance(term, Mean) for term in output.terms.values()):
        # The loss of a fully masked batch may have been 0/0 on its way to becoming 0.
        is_empty = output.loss_and_count()[1] == 0
        if not can_branch_on(is_empty) or is_empty:
            grads = foreach(lambda g: torch.where(is_empty, 0, g), rows_of(grads))
    return grads
