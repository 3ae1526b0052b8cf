"""One forward and backward pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from fstep.core import nest
from fstep.core.foreach import copies, foreach, rows_of
from fstep.core.frozen import FrozenDict
from fstep.core.internals import in_func_transform, write_count
from fstep.core.metrics import Mean
from fstep.core.numerics import cast, scalar, widen, without_history
from fstep.core.state import TrainState, as_leaves, evolve
from fstep.core.tracing import model_scope
from fstep.distributed.collectives import current_turn
from fstep.step.backward import PROBE, backward, with_autograd, with_differentiable_copies
from fstep.step.batches import fresh_copy
from fstep.step.binding import Binding
from fstep.step.losses import LossFunction, Report, read_metric, read_result, takes_state
from fstep.step.mesh.absent import muted, stand_in
from fstep.step.mesh.peers import Peers
from fstep.step.mesh.sync_norm import synchronize
from fstep.step.precision import Precision, autocast, check_precision, no_autocast
from fstep.step.randomness import STREAMS_OF_A_RANK, Key, seeded
from fstep.step.taps import Recording, Taps

Result = TypeVar("Result")


@dataclass(frozen=True)
class Pass:
    """What a batch yields. `params`, `buffers` and `carry` are as the forward pass left them.

    `count` is what the gradients are a mean over, where that is not the loss's own count.
    """

    grads: Mapping[str, Tensor]
    report: Report
    params: Mapping[str, Tensor]
    buffers: Mapping[str, Tensor]
    carry: Any
    count: Tensor | None = None

    @property
    def loss(self) -> Tensor:
        return self.report.loss_and_count()[0]

    @property
    def weight(self) -> Tensor:
        """How much the gradients count beside those of another batch."""
        return self.report.loss_and_count()[1] if self.count is None else self.count

    def replace(
        self, *, grads: Mapping[str, Tensor] | None = None, metrics: Mapping[str, Any] | None = None
    ) -> "Pass":
        """A pass with other gradients, or with more metrics."""
        aux, device = dict(self.report.aux), self.report.examples.device
        for name, value in (metrics or {}).items():
            if name in self.report.metrics():
                raise ValueError(f"The loss and `gradients` both report {name!r}. Rename one.")
            aux[name] = read_metric(value, f"metrics[{name!r}]", device)
        report = replace(self.report, aux=aux)
        return replace(self, grads=self.grads if grads is None else dict(grads), report=report)


class Objective:
    """A model and its loss, as a function of a state and a batch."""

    def __init__(
        self,
        binding: Binding,
        loss_fn: LossFunction,
        precision: Precision,
        taps: Taps | None = None,
        peers: Peers | None = None,
    ) -> None:
        check_precision(precision)
        self.binding = binding
        self.loss_fn = loss_fn
        self.precision = precision
        self.taps = taps or Taps()
        self.peers = peers
        self.rank = 0 if peers is None else peers.rank
        self._takes_state = takes_state(loss_fn)

    def needs_counts(self, report: Report) -> bool:
        """Whether no factor could turn the gradients of a part into its share of the whole's.

        Then each term must be divided by its count in the whole, before the backward pass.
        """
        terms = report.terms.values()
        weigh_differently = len(terms) > 1 and any(isinstance(term, Mean) for term in terms)
        is_coupled = self.peers is not None and bool(self.peers.norms or self.peers.has_tasks)
        return weigh_differently or is_coupled or self.taps.need_gradients

    def counts(self, report: Report) -> dict[str, Tensor]:
        """What the terms are divided by, given the report of all of this rank's batch."""
        own = {name: report.weighted(term).count for name, term in report.terms.items()}
        return self.peers.pooled(own) if self.peers and self.needs_counts(report) else own

    def call(
        self, state: TrainState, function: Callable[[Any], Result]
    ) -> tuple[Result, dict[str, Tensor]]:
        """`binding.call` with the state's tensors, of which the frozen ones are not copies."""
        if torch.compiler.is_dynamo_compiling() or in_func_transform():
            tensors = {**state.frozen, **state.params, **state.buffers}
            with model_scope():
                return self.binding.call(tensors, function)
        flattened = self.binding.flattened
        shared = {k: p for k, p in state.frozen.items() if not (k in flattened and p.is_cuda)}
        lent = {k: p.detach() if k in shared else p.clone() for k, p in state.frozen.items()}
        writes = [write_count(p) for p in shared.values()]
        with model_scope():
            result, after = self.binding.call({**lent, **state.params, **state.buffers}, function)
        for (name, p), count in zip(shared.items(), writes, strict=True):
            has_moved = type(p) is Tensor and after[name].data_ptr() != p.data_ptr()
            if has_moved or write_count(p) != count:
                raise ValueError(
                    f"The model wrote into {name}, which has requires_grad=False and is therefore "
                    "shared with the module and never updated. To let the forward pass change it, "
                    "leave requires_grad on and select it with make_step(freeze=...)."
                )
        return result, after

    def forward(
        self, model: Any, state: TrainState, batch: Any, examples: Tensor, *, needs_loss: bool
    ) -> tuple[Report, Any]:
        """The report and the next carry, from a model that has the state's weights."""
        keywords = {}
        if self._takes_state:
            keywords["state"] = evolve(state, carry=fresh_copy(state.carry))
        with autocast(self.precision, examples.device):
            result = self.loss_fn(model, fresh_copy(batch, keep_requires_grad=True), **keywords)
        report, returned = read_result(result, examples, needs_loss=needs_loss)
        if not returned:
            return report, state.carry
        carry = as_leaves(returned["carry"], state.carry, "aux['carry']", examples.device)
        # A view would keep all of the activation that it was cut from.
        return report, nest.map_tensors(_compact, carry)

    def differentiate(
        self,
        state: TrainState,
        batch: Any,
        *,
        trained: list[str],
        examples: int,
        microbatch: Tensor | int | None = None,
        counts: Mapping[str, Tensor] | None = None,
        alone: bool = False,
    ) -> Pass:
        """The gradient of the loss with respect to the parameters in `trained`.

        With `counts`, each term is divided by its count there and not by its own. A microbatch
        that cannot do without them skips its backward pass, and only reports its own. One that
        is `alone` is a batch of its own, and needs none.
        """
        device = state.applied.device
        scale = state.scaler["scale"] if self.precision == "fp16" and state.scaler else None
        is_uncounted = counts is None and not alone
        peers, given_carry = self.peers, state.carry
        if is_absent := peers is not None and bool(examples == 0):
            batch, state = stand_in(batch), evolve(state, carry=stand_in(given_carry))
        is_coupled = peers is not None and bool(peers.norms)

        def run(tracked: dict[str, Tensor]) -> Pass:
            # Made here, since autograd cannot keep a tensor from a caller's inference mode.
            weight = scalar(examples, device)
            for name, hooks in self.binding.hooks.items():
                for hook in hooks if name in tracked else ():
                    tracked[name].register_hook(hook)
            own = tracked | copies({k: p for k, p in state.params.items() if k not in tracked})
            params, buffers = {name: own[name] for name in state.params}, copies(state.buffers)
            live = evolve(state, params=FrozenDict(params), buffers=FrozenDict(buffers))
            recording = Recording(self.taps, tracked.get(PROBE), device) if self.taps.taps else None

            def both_ways(model: Any) -> tuple[dict[str, Tensor], Report, Any]:
                if peers is not None:
                    synchronize(peers.norms, current_turn(weight), peers.group, is_absent=is_absent)
                report, carry = self.forward(model, live, batch, weight, needs_loss=True)
                if is_absent:
                    report, carry = muted(report), given_carry
                divisors = fresh_copy(counts)
                if is_uncounted and self.needs_counts(report):
                    if microbatch is not None:
                        return {}, report.detached(), carry
                    divisors = None if peers is None else self.counts(report)
                loss = _share_of_loss(report, divisors)
                if recording is not None:
                    recording.turn_back(lambda grad: finished({"": grad}, report)[""])
                with no_autocast(device):
                    scaled = loss if scale is None else loss * scale
                    grads = backward(scaled, tracked, self.binding.own.params)
                if recording is not None:
                    report = replace(report, aux=recording.added_to(report.aux))
                    report = muted(report) if is_absent else report
                return grads, report.detached(), carry

            if recording is None:
                (grads, report, carry), after = self.call(live, both_ways)
            else:
                with recording.attached():
                    (grads, report, carry), after = self.call(live, both_ways)
            params = {name: without_history(after[name]) for name in params}
            buffers = {k: self._kept(k, after[k], old) for k, old in state.buffers.items()}
            return Pass(finished(grads, report), report, params, buffers, carry)

        def finished(grads: dict[str, Tensor], report: Report) -> dict[str, Tensor]:
            if scale is not None:
                grads = foreach(lambda g: widen(g) / scale, rows_of(grads))
            # Through shared statistics, even a fully masked batch bears on other ranks' losses.
            return grads if is_coupled else _zero_if_empty(grads, report)

        stream = 0 if microbatch is None else microbatch
        stream = stream + self.rank * STREAMS_OF_A_RANK if self.rank else stream
        inputs = {name: state.params[name] for name in trained}
        if self.taps.need_gradients:
            inputs[PROBE] = torch.zeros((), device=device)
        with seeded(Key(state.rng, state.step, stream), state), with_autograd():
            return with_differentiable_copies(run, inputs)

    def _kept(self, name: str, new: Tensor, old: Tensor) -> Tensor:
        if new.shape != old.shape and name in self.binding.transient:
            return old  # A cache that grew. The module makes it again when it needs to.
        if new.is_floating_point() == old.is_floating_point():
            new = cast(new, old.dtype)
        return without_history(new)


def changed(new: Mapping[str, Tensor], old: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Without the tensors that are known to be the old ones."""
    return {name: tensor for name, tensor in new.items() if tensor is not old[name]}


def _share_of_loss(report: Report, counts: Mapping[str, Tensor] | None) -> Tensor:
    if counts is None:
        return report.loss_and_count()[0]
    means = {name: report.weighted(term) for name, term in report.terms.items()}
    return sum(Mean(mean.value * mean.count, counts[name]).value for name, mean in means.items())  # type: ignore[return-value]


def _zero_if_empty(grads: dict[str, Tensor], report: Report) -> dict[str, Tensor]:
    if all(isinstance(term, Mean) for term in report.terms.values()):
        # The loss of a fully masked batch may have been 0/0 on its way to becoming 0.
        is_empty = report.loss_and_count()[1] == 0
        grads = foreach(lambda g: torch.where(is_empty, 0, g), rows_of(grads))
    return grads


def _compact(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
