"""Replaying a bad step, to name the value that spoilt it."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from fstep.core import Flow, nest
from fstep.core.metrics import REFUSALS
from fstep.core.numerics import global_norm
from fstep.core.state import TrainState, fields_of
from fstep.distributed.gather import unshard
from fstep.inspection.hooks import Updated, around_transforms, running_modules
from fstep.inspection.origins import Origin, Origins, kinds_in
from fstep.inspection.sites import Locator, Place, Site
from fstep.step.grad.result import GradResult
from fstep.step.model.batches import fresh_copy
from fstep.step.model.checks import require_one_run
from fstep.step.train import Step, require_step


@dataclass(frozen=True, repr=False, kw_only=True)
class Explanation:
    """The result of `explain`. It prints as a few sentences.

    Attributes:
        place: Where the first harmful NaN or infinity arose: "batch", "state", "forward",
            "backward" or "transform". "guard" if all was finite and a guard refused the update,
            and `None` for a sound step.
        name: The leaf, the module ("" is the model itself) or the transform. `None` for an
            operation outside the model, such as the loss function's own.
        operation: Such as "log", or "SqrtBackward0" in the backward pass.
        line: The innermost line of your code, as "file:number". For the backward pass, that of
            the forward operation.
        microbatch: The one in which the operation ran, if there are several.
        skipped: Whether the update was refused.
        message: All of this as text.
    """

    place: Place | None = None
    name: str | None = None
    operation: str | None = None
    line: str | None = None
    microbatch: int | None = None
    skipped: bool
    message: str

    def __repr__(self) -> str:
        return self.message


def explain(step: Any, state: TrainState, batch: Any) -> Explanation:
    """Replay `step(state, batch)` with the same random draws, and name what went wrong in it.

    The replay is eager, and neither changes nor donates the state. A NaN or an infinity is blamed
    only if it reaches the loss, a gradient or the next state, so an attention mask is not.

    Under a mesh, each rank replays its own batch as if there were no others, so the one that had
    the fault finds it. If the state is split, every rank must call it.

    Args:
        step: The step from `make_step`, compiled or not.
        state: The one that the bad call was given. `rewind` makes it from the one it returned.
        batch: The batch that it was given.

    Returns:
        An `Explanation`, which prints as a few sentences.

    Raises:
        TypeError: `step` is not a single training step.
        ValueError: The state is stacked, or on the meta device.

    >>> import fstep, torch
    >>> guarded = fstep.chain(fstep.skip_nonfinite(), fstep.sgd(0.1))
    >>> step = fstep.make_step({"w": torch.ones(2)}, lambda m, x: (m["w"] * x).sum(), guarded)
    >>> explain(step, step.init(), torch.tensor([1.0, torch.nan]))
    The first harmful value is nan in batch.
    It reaches the loss.
    The update was refused by skip_nonfinite.
    """
    step = require_step(step, "explain")
    require_one_run(state)
    if state.applied.is_meta:
        raise ValueError("explain reads values, and a state on the meta device has none.")
    step, state = step.replace(mesh=None, kept_strategy=step.strategy.alone()), unshard(state)
    return _Replay(step, state).run(fresh_copy(batch, keep_requires_grad=True))


def rewind(state: TrainState, metrics: Mapping[str, Any]) -> TrainState:
    """Make the state that a skipped call was given, from what that call returned.

    A skip moves only the counters and the loss scale, so this works after donation too. The result
    shares its tensors with `state`.

    Args:
        state: The state that it returned.
        metrics: The metrics that the step returned.

    Returns:
        The state with which to replay the call.

    Raises:
        ValueError: The call was not skipped.

    >>> import fstep, torch
    >>> guarded = fstep.chain(fstep.skip_nonfinite(), fstep.sgd(0.1))
    >>> step = fstep.make_step({"w": torch.ones(())}, lambda m, x: m["w"] / x, guarded)
    >>> state, metrics = step(step.init(), torch.tensor(0.0))
    >>> explain(step, rewind(state, metrics), torch.tensor(0.0)).operation
    'div'
    """
    require_one_run(state)
    if not (metrics["skipped"] and state.skip_streak):
        raise ValueError(
            "Only a skipped call can be rewound, from the state and the metrics that it returned. "
            "This one was applied, and the weights that it began with are gone."
        )
    if state.scaler is not None and "loss_scale" in metrics:
        state = state.replace(scaler=state.scaler | {"scale": metrics["loss_scale"].clone()})
    return state.replace(step=state.step - 1, skip_streak=state.skip_streak - 1)


class _Replay:
    """One eager run of a step, in which every value that is not finite is followed."""

    def __init__(self, step: Step, state: TrainState) -> None:
        self.step, self.state = step, state
        self.refusal: tuple[str, Flow] | None = None

    def run(self, batch: Any) -> Explanation:
        state, stages = self.state, self.step.stages
        watched = replace(stages, grad=self._grad, update=self._update)
        with running_modules() as running:
            self.locator = Locator(self.step.binding.model, running, _Replay.run.__code__)
            origins = Origins(self.locator)
            for name, leaf in nest.named_leaves(batch, "batch"):
                origins.declare(Site("batch", name), leaf)
            for name, leaf in nest.leaves_by_name("state.", fields_of(state)).items():
                origins.declare(Site("state", name), leaf)
            with origins:
                new, metrics = watched.run(state, batch)
        result, loss = self.result, self.loss

        # What follows a refusal is thrown away, and so can do no harm.
        last = self.refusal[1] if self.refusal else new
        outcomes = [self._spoilt(loss, result.grads, result), self._spoilt(loss, {}, last)]
        if self.refusal:
            outcomes.append(self._spoilt(self.refusal[1].loss, self.refusal[1].grads, last))
        found = [(origins.of(value), label) for spoilt in outcomes for label, value in spoilt]
        harmful = [(origin, label) for origin, label in found if origin is not None]
        skipped = bool(metrics["skipped"])
        if harmful:
            return self._blame(*min(harmful, key=lambda pair: pair[0].order), loss, skipped)
        if found:
            message = f"Not finite: {found[0][1]}. No torch operation was seen to make it so."
            return Explanation(place="forward", skipped=skipped, message=message)
        return self._acquit(skipped)

    def _grad(self, *args: Any, **options: Any) -> GradResult:
        self.locator.microbatch = options.get("microbatch")
        result = self.step.stages.grad(*args, **options)
        self.locator.microbatch = None
        return result

    def _update(self, state: TrainState, result: GradResult) -> Any:
        self.result, self.loss = result, result.loss
        self.locator.transform = ""
        with around_transforms(self._transform):
            return self.step.stages.update(state, result)

    def _transform(self, path: str, flow: Flow, run: Callable[[], Updated]) -> Updated:
        outer, self.locator.transform = self.locator.transform, path
        after, opt_state = run()
        self.locator.transform = outer
        if after.accept:
            self.refusal = None  # A `when` may overrule the guard inside it.
        elif self.refusal is None:
            # A combinator that refuses has no path, but reports under a name.
            reported = (k for k, m in after.metrics.items() if k.startswith(REFUSALS) and m)
            guard = path or next(reported, "a guard").removeprefix(REFUSALS)
            self.refusal = (guard if flow.accept else "the loss scaler"), flow
        return after, opt_state

    def _spoilt(
        self, loss: Tensor, grads: Mapping[str, Tensor], holder: GradResult | Flow | TrainState
    ) -> Iterator[tuple[str, Tensor]]:
        """The results that are not finite, less those entries of the state that never were."""
        values = {"the loss": loss} | {f"the gradient of {k}": g for k, g in grads.items()}
        yield from ((label, value) for label, value in values.items() if kinds_in(value))
        fields = [k for k in ("params", "buffers", "carry", "opt_state") if hasattr(holder, k)]
        before = nest.leaves_by_name("the new ", {k: getattr(self.state, k) for k in fields})
        for label, new in nest.leaves_by_name(
            "the new ", {k: getattr(holder, k) for k in fields}
        ).items():
            old = before.get(label)
            if kinds_in(new) and (
                old is None or old.shape != new.shape or (old.isfinite() & ~new.isfinite()).any()
            ):
                yield label, new

    def _blame(self, origin: Origin, label: str, loss: Tensor, skipped: bool) -> Explanation:
        site = origin.site
        link = "in" if site.operation is None else "given to" if origin.is_constant else "from"
        lines = [f"The first harmful value is {origin.kinds[0]} {link} {site}."]
        if origin.mask is not None:
            lines += [
                f"It was given {origin.mask.kinds[0]}, harmless so far, by {origin.mask.site}."
            ]
        lines += [f"It reaches {label}."]
        is_scaled = self.step.precision == "fp16" and site.place == "backward"
        if is_scaled and self.state.scaler and loss.isfinite():
            lines += [_SCALED.format(float(self.state.scaler["scale"]))]
        lines += [f"The update was refused by {self.refusal[0]}." if self.refusal else _APPLIED]
        where = {key: value for key, value in vars(site).items() if key != "kind"}
        return Explanation(**where, skipped=skipped, message="\n".join(lines))

    def _acquit(self, skipped: bool) -> Explanation:
        if self.refusal is None:
            return Explanation(skipped=skipped, message=_SOUND)
        guard, flow = self.refusal
        norm = math.hypot(*(float(g.abs().cpu().double().norm()) for g in flow.grads.values()))
        message = (
            f"All values are finite, but the update was refused by {guard}. It saw a loss of "
            f"{float(flow.loss):.4g} and a gradient norm of {norm:.4g}."
        )
        if not global_norm(flow.grads.values(), 2.0, flow.loss.device).square().isfinite():
            largest = max(flow.grads, key=lambda name: float(flow.grads[name].abs().max()))
            message += f"\nThe square of that norm overflows. The largest gradient is of {largest}."
        return Explanation(place="guard", name=guard, skipped=skipped, message=message)


_APPLIED = "The update was applied: no guard refused it."
_SCALED = "The loss scale was {:g}. If that is the cause, the skip is routine and lowers the scale."
_SOUND = (
    "This step is sound: its results are finite, and its update is applied. If you saw it skipped, "
    "replay it with the state that it was given, or with fstep.rewind(state, metrics)."
)
