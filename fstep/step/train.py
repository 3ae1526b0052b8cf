"""The training step: its options, its first state, and the stages that it is made of."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass, fields, replace
from functools import partial
from typing import Any

import torch

from fstep.core import Selector, TrainState, describe, evolve, listing, nest, selected, tree
from fstep.core.calls import Call
from fstep.core.checks import whole_number
from fstep.core.history import in_differentiated_loss, keeps_history, warn_if_cut
from fstep.core.numerics import scalar, without_history
from fstep.core.state import store_of
from fstep.core.transform import Transform, require_transform
from fstep.step import initial
from fstep.step.base import BaseStep, outside_dynamo
from fstep.step.grad.gradients import Grad
from fstep.step.grad.losses import LossFunction
from fstep.step.grad.methods import Gradients, Method, as_method
from fstep.step.grad.microbatches import Accumulate
from fstep.step.grad.objective import Objective
from fstep.step.grad.skipped_steps import depends_on_differentiated, shielded
from fstep.step.grad.taps import Tap, Taps
from fstep.step.grad.tasks import Tasks
from fstep.step.grad.trial_points import at_trial_points
from fstep.step.half_precision import warning_of_lost_updates
from fstep.step.model.batches import CountExamples, Split, count_examples, fresh_copy
from fstep.step.model.binding import Binding, ModuleSelector, Weights
from fstep.step.model.checks import check_entries, check_weights
from fstep.step.model.donation import move_to_meta
from fstep.step.model.precision import Precision, init_scaler
from fstep.step.pretrained.files import Source
from fstep.step.pretrained.loading import load_weights
from fstep.step.pretrained.matching import Rename
from fstep.step.pretty import Verbatim, render
from fstep.step.remat import RematObjective
from fstep.step.rng import Key
from fstep.step.stages import Metrics, TrainStages
from fstep.step.strategy import Strategy
from fstep.step.update import Update


@dataclass(eq=False, repr=False)
class Step(BaseStep):
    """A training step: `state, metrics = step(state, batch)`. `make_step` makes one.

    It has each option of `make_step` as an attribute.

    Attributes:
        stages: The pure functions that a call runs.
        strategy: How the step is spread over ranks.
        trained: The names of the parameters that it trains.
        count_examples: The function that tells how many examples a batch has.
    """

    binding: Binding
    loss_fn: LossFunction
    transform: Transform
    _: KW_ONLY
    precision: Precision = None
    microbatches: int = 1
    split: Split | None = None
    examples: CountExamples | None = None
    freeze: Selector = ()
    remat: ModuleSelector = ()
    gradients: Gradients | Method | None = None
    taps: Sequence[Tap] = ()
    carry: Any
    mesh: Any = None
    shard: str | None = None
    sync_batch_norm: bool = False
    buffers: str = "mean"
    make_strategy: Callable[["Step"], Strategy]
    kept_strategy: Strategy | None

    def __post_init__(self) -> None:
        require_transform(self.transform, "make_step: transform")
        whole_number("microbatches", self.microbatches, 1, plain=True)
        for name in ("split", "examples"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise TypeError(f"{name} must be a function, not {getattr(self, name)!r}.")
        params = self.binding.weights.params
        left_alone = set(selected(self.freeze, params, "freeze"))
        self.trained = [name for name in params if name not in left_alone]
        if not self.trained:
            raise ValueError(
                "There is nothing to train: the model has no parameter with requires_grad=True"
                + (" that `freeze` does not select." if left_alone else ".")
            )
        self.binding.start_training()
        self.strategy = self.kept_strategy or self.make_strategy(self)
        method = as_method(self.gradients)
        self._hypers = initial.declared_hypers(self.transform, method.hypers)
        self._token = object()
        self.stages: TrainStages = self._make_stages(method)
        with warning_of_lost_updates(self.binding, self.trained):
            self._entries = self._outline_entries()

    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        """Train on one batch. Nothing that the call is given is changed.

        Args:
            state: The state from `init`, or from the call before.
            batch: What the loss function takes, on the state's device.

        Returns:
            The next state, and a flat dict of metrics with "loss", "examples" and "skipped".

        Raises:
            ValueError: The state belongs to another model or step, or the batch is on another
                device.
        """
        if torch.compiler.is_dynamo_compiling() and in_differentiated_loss():
            return outside_dynamo("a step inside a loss", self._call, state, batch, None)
        return self._call(state, batch, None)

    def init(
        self,
        seed: int = 0,
        *,
        state: TrainState | None = None,
        donate: bool = False,
        weights: Source | None = None,
        new: Selector = (),
        rename: Rename | None = None,
        device: torch.device | str | None = None,
    ) -> TrainState:
        """Make the first state, with copies of the weights that the model has now.

        Under a mesh every rank calls it, and a new state has rank 0's weights and seed.

        Args:
            seed: The root of all random draws in the run.
            state: Another step's state, to which this one adds what it needs. An entry that is
                already there under the same name, with the same structure, is taken over.
            donate: Give the model's parameters to the state, in place of copies. The model's own
                are then on the meta device, and `bind` or `state_dict` gets the weights out.
            weights: Read the weights from a safetensors file, a folder of them, a model on the
                Hugging Face Hub or a `state_dict`. The model may be on the meta device, and each
                rank reads only the rows that it holds.
            new: Selects what is not to come from `weights`, such as a new head. It keeps the
                model's values, or on the meta device is initialized as the model would do it.
            rename: `key -> name` for the tensors of `weights`. `None` leaves one out.
            device: Where `weights` go. By default, that of the mesh, of the model, or torch's.

        Returns:
            A state that this step can be called with.

        Raises:
            ValueError: The seed is out of range, `state` or `weights` belongs to another model,
                or the ranks have made different steps.
            FileNotFoundError: There are no such `weights`.
        """
        self.strategy.check_ranks(self)
        if weights is None and (new or rename or device):
            raise ValueError("new, rename and device say how to read weights=, which is not given.")
        if weights is not None and state is not None:
            raise ValueError("Give init either weights= or state=, which has weights of its own.")
        if weights is not None:
            options: dict[str, Any] = {"new": new, "rename": rename, "device": device}
            loaded = load_weights(self.binding, self.strategy, weights, seed, **options)
            state = initial.bare_state(*loaded, copies=False)
        elif state is None:
            own = self.binding.read()
            initial.require_values(own, was_donated=self.binding.was_donated)
            state = initial.bare_state(*self.strategy.broadcast(own, seed), copies=not donate)
        state = self._completed(state)
        if donate:
            params, frozen, _ = self.binding.read()
            move_to_meta(self.binding.model, params | frozen)
            self.binding.was_donated = True
        return state

    def _completed(self, state: TrainState) -> TrainState:
        """The state, placed as this step needs it and with all of its entries."""
        check_weights(state, self.binding)
        state = self.strategy.place(initial.refrozen(state, self.binding.weights))
        shared = {name: entry for name, entry in self._entries.items() if name in state.opt_state}
        check_entries(state, shared, "Give this step's transform a name of its own with name=...")
        state = self.strategy.init_opt_state(self._new_entries, state)
        device = state.applied.device
        hypers = tree.map(lambda value: scalar(value, device).clone(), self._hypers)
        state = evolve(
            state,
            hypers=state.hypers | {k: v for k, v in hypers.items() if k not in state.hypers},
            scaler=state.scaler or (init_scaler(device) if self.precision == "fp16" else None),
        )
        return state.replace(carry=fresh_copy(self.carry)) if state.carry is None else state

    def replace(self, **changes: Any) -> "Step":
        """Make a step with other options, as in `step.replace(microbatches=4)`.

        Args:
            **changes: Any of `make_step`'s arguments but `model` and `allow_eval_mode`.

        Returns:
            The new step. This one stays as it is.

        Raises:
            TypeError: There is no such argument. Bad values raise as in `make_step`.
        """
        # One rank may change its microbatches alone, so nothing must be agreed again.
        is_local = changes.keys() == {"microbatches"}
        changes.setdefault("kept_strategy", self.strategy if is_local else None)
        return replace(self, **changes)

    def __repr__(self) -> str:
        size = sum(self.binding.weights.params[name].numel() for name in self.trained)
        model = Verbatim(f"<{type(self.binding.model).__name__}, training {size:,} values>")
        options = {
            field.name: value
            for field in fields(self)
            if field.default is not MISSING
            and (value := getattr(self, field.name)) != field.default
        }
        return render(Call("Step", (model, self.loss_fn, self.transform), options))

    def _make_stages(self, method: Gradients) -> TrainStages:
        binding, strategy, loss_fn = self.binding, self.strategy, self.strategy.loss_fn
        tasks = loss_fn if isinstance(loss_fn, Tasks) else None
        self.count_examples = self.examples or (tasks.examples if tasks else count_examples)
        kind = partial(RematObjective, remat=self.remat) if self.remat else Objective
        objective = kind(binding, loss_fn, self.precision, needs_loss=True)
        method.check(objective)
        grad = Grad(objective, self.trained, Taps(binding.model, self.taps), strategy)
        accumulate = Accumulate(
            checked=self._checked,
            microbatches=self.microbatches,
            split=self.split or (tasks.split if tasks else None),
            count=self.count_examples,
            method=method.of_batch,
            needs_counts=grad.needs_counts,
            has_hooks=bool(self.taps or self.remat),
            strategy=strategy,
        )
        aliases = binding.weights.params.aliases
        self._update = Update(self.transform, self.trained, aliases, self.precision, strategy)
        of_batch = at_trial_points(accumulate, self.transform, self.trained)
        stages = loss_fn, method.wrap_grad(grad), of_batch, self._update
        return TrainStages(
            *stages, self.microbatches, strategy.is_collective, strategy.syncs_batch_norm
        )

    def _run(self, state: TrainState, batch: Any, seed: None) -> tuple[TrainState, Metrics]:
        stages = self.stages
        if torch.compiler.is_dynamo_compiling():
            return stages.run(state, batch)
        if not keeps_history():
            new, metrics = stages.run(state, batch)
            store_of(new).maker = self._token
            return new, metrics
        result = stages.accumulate(partial(stages.grad, stages.loss), state, batch)
        new, metrics, guarded = self._update.apply(state, result)
        if guarded and depends_on_differentiated(state, batch):
            return shielded(stages.run, state, batch, metrics["skipped"])
        return new, metrics

    def _key(self, state: TrainState, seed: None) -> Key:
        return Key(state.rng, state.step, 0)

    def _check(self, state: TrainState) -> None:
        check_weights(state, self.binding)
        warn_if_cut("params", state.params)
        warn_if_cut("hypers", state.hypers)
        if store_of(state).maker is self._token:  # Its commit has kept the structure.
            return
        check_entries(state, self._entries, "It was made with another `freeze` or other options.")
        self.strategy.check(state, [state.params, state.opt_state])
        missing = [f"params[{name!r}]" for name in self.trained if name not in state.params]
        missing += [f"hypers[{name!r}]" for name in self._hypers if name not in state.hypers]
        missing += ["scaler"] if self.precision == "fp16" and state.scaler is None else []
        if missing:
            raise ValueError(
                f"The state lacks {listing(missing)}, which this step needs. Add what is missing "
                "with step.init(state=state)."
            )

    def _new_entries(self, state: TrainState) -> dict[str, Any]:
        """This step's entries of `opt_state` that the state lacks."""
        params = self._update.trained_of(state.params)
        entries = initial.initial_entries(self.transform, params, state)
        return {name: entry for name, entry in entries.items() if name not in state.opt_state}

    def _outline_entries(self) -> Any:
        """This step's entries of `opt_state`, on the meta device."""

        def entries(weights: Weights) -> Any:
            return self._new_entries(initial.bare_state(weights, 0))

        to_meta = partial(nest.map_tensors, lambda t: without_history(t).to("meta"))
        try:
            return entries(to_meta(self.binding.weights))
        except (RuntimeError, NotImplementedError):  # An `init` that reads the weights' values.
            return to_meta(entries(nest.map_tensors(_with_values, self.binding.weights)))


def _with_values(tensor: torch.Tensor) -> torch.Tensor:
    return torch.ones(tensor.shape, dtype=tensor.dtype, device="cpu") if tensor.is_meta else tensor


def unwrap_step(function: Any) -> Step | None:
    """The training step inside a compiled one, or inside a wrapper that keeps it as `.step`."""
    inner = inspect.unwrap(getattr(function, "step", function))
    return inner if isinstance(inner, Step) else None


def require_step(function: Any, caller: str) -> Step:
    """`unwrap_step`, which raises in the name of `caller` where there is none."""
    if (step := unwrap_step(function)) is None:
        raise TypeError(
            f"{caller} takes the training step first: the result of fstep.make_step, compiled or "
            f"not. It got {describe(function)}. Give it one step at a time."
        )
    return step
