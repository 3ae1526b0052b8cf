"""The training step: gradients, then the transform, then commit."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fstep.core import nest
from fstep.core.calls import Call
from fstep.core.flow import Flow
from fstep.core.frozen import FrozenDict
from fstep.core.internals import in_func_transform
from fstep.core.messages import listing
from fstep.core.numerics import global_norm, is_finite, scalar, without_history
from fstep.core.selectors import Selector, selected
from fstep.core.state import TrainState, evolve
from fstep.core.tracing import update_scope
from fstep.core.transform import Transform, require_transform, update_entries
from fstep.distributed.spread import made_whole, spreading
from fstep.step import initial
from fstep.step.batches import CountExamples, Split, count_examples, fresh_copy, split_batch
from fstep.step.binding import Binding, Weights
from fstep.step.calling import PureFunction, outside_dynamo
from fstep.step.commit import commit
from fstep.step.gradients import Objective, Pass, changed
from fstep.step.losses import LossFunction
from fstep.step.matching import check_entries, check_weights, require_whole
from fstep.step.mesh import agreement
from fstep.step.mesh.placement import Placement, for_the_model, settled
from fstep.step.mesh.reduction import reduced
from fstep.step.mesh.team import BufferPolicy, Shard, Team, check_options
from fstep.step.methods import Gradients, Method, as_method
from fstep.step.microbatches import Differentiate, accumulate
from fstep.step.precision import Precision, init_scaler, next_scaler, no_autocast
from fstep.step.printing import Verbatim, render
from fstep.step.randomness import TRANSFORMS, Key, seeded
from fstep.step.refusals import depends_on_differentiated, shielded
from fstep.step.taps import Tap, Taps
from fstep.step.tasks import Tasks

Metrics = dict[str, Any]
Changed = Callable[[Mapping[str, Tensor], Mapping[str, Tensor]], Any]


@dataclass(eq=False, repr=False)
class Step(PureFunction):
    """`state, metrics = step(state, batch)`. Made by `make_step`, and changed by `replace`."""

    binding: Binding
    loss_fn: LossFunction
    transform: Transform
    _: KW_ONLY
    precision: Precision = None
    microbatches: int = 1
    split: Split | None = None
    examples: CountExamples | None = None
    freeze: Selector = ()
    gradients: Gradients | Method | None = None
    taps: Sequence[Tap] = ()
    carry: Any
    mesh: Any = None
    shard: Shard = None
    sync_batch_norm: bool = False
    buffers: BufferPolicy = "mean"

    def __post_init__(self) -> None:
        require_transform(self.transform, "make_step: transform")
        count: Any = self.microbatches
        if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 1:
            raise ValueError(f"microbatches must be a whole number, 1 or more, not {count!r}.")
        for name in ("split", "examples"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise TypeError(f"{name} must be a function, not {getattr(self, name)!r}.")
        check_options(self.shard, self.buffers)
        team = self._team = None if self.mesh is None else Team(self)
        self._placement = team.placement if team else Placement({}, ())
        loss_fn = team.loss_fn if team else self.loss_fn
        tasks = loss_fn if isinstance(loss_fn, Tasks) else None
        self._count = self.examples or (tasks.examples if tasks else count_examples)
        self._split = self.split or (tasks.split if tasks else None)
        taps, peers = Taps(self.binding.model, self.taps), team.peers if team else None
        self._objective = Objective(self.binding, loss_fn, self.precision, taps, peers)
        self._method = as_method(self.gradients)
        self._method.check(self._objective)
        self._hypers = initial.declared_hypers(self.transform, self._method.hypers)
        params = self.binding.own.params
        left_alone = set(selected(self.freeze, params, "freeze"))
        self._trained = [name for name in params if name not in left_alone]
        if not self._trained:
            raise ValueError(
                "There is nothing to train: the model has no parameter with requires_grad=True"
                + (" that `freeze` does not select." if left_alone else ".")
            )
        self._entries = self._outline_entries()
        self._has_users_part = agreement.has_users_part(self.transform)

    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        return self._call(state, batch, None)

    def init(self, seed: int = 0, *, state: TrainState | None = None) -> TrainState:
        """The first state, with copies of the weights that the model has now.

        Given another step's `state`, add what this step needs to it. An entry that is already
        there under the same name, and has the same structure, is taken over as it is.

        Under a mesh, every rank calls it. A new state has rank 0's weights and seed, and a given
        one is split as this step needs it.
        """
        if self._team is not None:
            agreement.require_same_steps(self, self._trained, self._team.peers)
        if state is None:
            weights = self.binding.read()
            if self._team is not None:
                weights, seed = agreement.those_of_first(weights, seed, self._team.group)
            state = initial.bare_state(weights, seed)
        check_weights(state, self.binding)
        if self._team is None:
            require_whole([state.params, state.opt_state])
        state = self._placement.placed(initial.refrozen(state, self.binding.own))
        device = state.applied.device
        shared = {name: own for name, own in self._entries.items() if name in state.opt_state}
        check_entries(state, shared, "Give this step's transform a name of its own with name=...")
        with spreading():
            params = self._own_params(self._placement.for_transforms(state).params)
            entries = initial.initial_entries(self.transform, params, state)
            news = {name: own for name, own in entries.items() if name not in shared}
            state = self._placement.placed(evolve(state, opt_state=state.opt_state | news))
        hypers = {name: scalar(value, device) for name, value in self._hypers.items()}
        state = evolve(
            state,
            hypers=state.hypers | {k: v for k, v in hypers.items() if k not in state.hypers},
            scaler=state.scaler or (init_scaler(device) if self.precision == "fp16" else None),
        )
        return state.replace(carry=fresh_copy(self.carry)) if state.carry is None else state

    def replace(self, **changes: Any) -> "Step":
        """A step with some of `make_step`'s arguments changed: `step.replace(microbatches=4)`."""
        step = replace(self, **changes)
        if changes.keys() == {"microbatches"}:
            step._team = self._team  # One rank may do this alone, so nothing must be agreed again.
        return step

    def __repr__(self) -> str:
        size = sum(self.binding.own.params[name].numel() for name in self._trained)
        model = Verbatim(f"<{type(self.binding.model).__name__}, training {size:,} values>")
        options = {
            field.name: value
            for field in fields(self)
            if field.default is not MISSING
            and (value := getattr(self, field.name)) != field.default
        }
        return render(Call("Step", (model, self.loss_fn, self.transform), options))

    def _run(self, state: TrainState, batch: Any, seed: None) -> tuple[TrainState, Metrics]:
        if torch.compiler.is_dynamo_compiling() or not in_func_transform():
            return self._run_once(state, batch)
        new, metrics, guarded = self._conclude(
            state, self._gradients(state, batch, self._differentiate)
        )
        if guarded and depends_on_differentiated(state, batch):
            return shielded(self._run_once, state, batch, metrics["skipped"])
        return new, metrics

    def _run_once(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        return self._update(state, self._gradients(state, batch, self._differentiate))

    def _key(self, state: TrainState, seed: None) -> Key:
        return Key(state.rng, state.step, 0)

    def _check(self, state: TrainState) -> None:
        check_weights(state, self.binding)
        check_entries(state, self._entries, "It was made with another `freeze` or other options.")
        if self._team is None:
            require_whole([state.params, state.opt_state])
        else:
            self._placement.check(state)
        missing = [f"params[{name!r}]" for name in self._trained if name not in state.params]
        missing += [f"hypers[{name!r}]" for name in self._hypers if name not in state.hypers]
        missing += ["scaler"] if self.precision == "fp16" and state.scaler is None else []
        if missing:
            raise ValueError(
                f"The state lacks {listing(missing)}, which this step needs. Add what is missing "
                "with step.init(state=state)."
            )

    def _differentiate(self, state: TrainState, batch: Any, **options: Any) -> Pass:
        of_part = self._method.of_part
        with update_scope():
            return of_part(self._objective, state, batch, trained=self._trained, **options)

    def _gradients(
        self, state: TrainState, batch: Any, differentiate: Differentiate, only: Changed = changed
    ) -> Pass:
        """Under a mesh this rank's own, with `only` the weights that the forward pass changed."""
        if torch.compiler.is_dynamo_compiling() and (self.gradients is not None or self.taps):
            return outside_dynamo(
                "taps or `gradients=`", self._gradients, state, batch, differentiate
            )
        with update_scope():
            if self._team is None:
                return self._method.of_batch(partial(self._own, differentiate), state, batch)
            state = for_the_model(state)
            of_batch = self._own if self.gradients is None else self._joint
            result = self._method.of_batch(partial(of_batch, differentiate), state, batch)
        params, buffers = only(result.params, state.params), only(result.buffers, state.buffers)
        return replace(result, params=params, buffers=buffers)

    def _own(self, differentiate: Differentiate, state: TrainState, batch: Any) -> Pass:
        """The pass of this process's batch, over all its microbatches."""
        if self.microbatches == 1:
            return differentiate(state, batch, examples=self._count(batch))
        count = None if self._count is count_examples else self._count
        parts, sizes = split_batch(batch, self.microbatches, self._split, count)
        if self._team is not None and self._team.peers.norms:  # Each layer meets the other ranks.
            missing = self.microbatches - len(parts)
            parts, sizes = parts + parts[:1] * missing, sizes + [0] * missing
        in_order = self._split is None
        return accumulate(self._objective, differentiate, state, parts, sizes, in_order=in_order)

    def _joint(self, differentiate: Differentiate, state: TrainState, batch: Any) -> Pass:
        """A method such as SAM looks at the gradients, so they must be those of all ranks."""
        return self._reduced(state, self._own(differentiate, state, batch), {})

    def _reduced(self, state: TrainState, own: Pass, splits: Mapping[str, Any]) -> Pass:
        assert self._team is not None
        is_share = own.count is None and self._objective.needs_counts(own.report)
        return reduced(self._team, state, own, self._trained, is_share=is_share, splits=splits)

    def _update(self, state: TrainState, result: Pass) -> tuple[TrainState, Metrics]:
        if self._team is None:
            with update_scope():
                return self._conclude(state, result)[:2]
        placement = self._placement
        with update_scope(), spreading():
            if self.gradients is None:
                result = self._reduced(state, result, placement.splits)
            grads, params = placement.spread(result.grads), placement.spread(result.params)
            result = replace(result, grads=grads, params=params)
            new, metrics, _ = self._conclude(placement.for_transforms(state), result)
            return settled(new, like=state), made_whole(metrics)

    def _conclude(self, state: TrainState, result: Pass) -> tuple[TrainState, Metrics, bool]:
        """The next state, the metrics, and whether anything could have refused the update."""
        device = state.applied.device
        loss, count = result.report.loss_and_count()
        unguarded = accept = torch.ones((), dtype=torch.bool, device=device)
        metrics, scaler = result.report.metrics(), state.scaler
        if self.precision == "fp16" and scaler is not None:
            accept = is_finite(global_norm(result.grads.values(), math.inf, device))
            metrics["loss_scale"], scaler = scaler["scale"].clone(), next_scaler(scaler, accept)
        flow = Flow(
            params=self._own_params(state.params | result.params),
            grads=FrozenDict(result.grads, self.binding.own.params.aliases),
            buffers=state.buffers | result.buffers,
            carry=result.carry,
            loss=loss,
            count=count if result.count is None else result.count,
            metrics=FrozenDict(metrics),
            accept=accept,
            state=state,
        )
        with (
            seeded(Key(state.rng, state.step, TRANSFORMS), state),
            no_autocast(device),
            _no_graph(),
        ):
            flow, opt_state = update_entries(self.transform, flow, state.opt_state)
            if self._team is not None:
                may_differ = flow.accept is not unguarded and flow.carry is not None
                if may_differ or self._has_users_part:
                    flow = agreement.unanimous(flow, self._team.group)
            guarded = flow.accept is not unguarded
            state = commit(flow, result.params, opt_state, guarded=guarded)
        # A metric such as a hyper's value must outlive the donation of the state that it is from.
        reported = {k: v if metrics.get(k) is v else fresh_copy(v) for k, v in flow.metrics.items()}
        return evolve(state, scaler=scaler), {**reported, "skipped": ~flow.accept}, guarded

    def _own_params(self, params: Any) -> FrozenDict[Tensor]:
        return FrozenDict({k: params[k] for k in self._trained}, self.binding.own.params.aliases)

    def _outline_entries(self) -> Any:
        """This step's entries of `opt_state`, without their values."""

        def entries(weights: Weights) -> Any:
            state = initial.bare_state(weights, 0)
            return initial.initial_entries(self.transform, self._own_params(state.params), state)

        hollow = partial(nest.map_tensors, lambda t: without_history(t).to("meta"))
        try:
            return entries(hollow(self.binding.own))
        except (RuntimeError, NotImplementedError):  # An `init` that reads the weights' values.
            return hollow(entries(self.binding.own))


def _no_graph() -> Any:
    """Tensors that a transform closes over must not give the state an autograd history."""
    return torch.enable_grad() if in_func_transform() else torch.no_grad()
