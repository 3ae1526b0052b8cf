"""What the training and the evaluation step share: checks, and calls under `torch.compile`."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from fstep.core.internals import dynamo_traces_autograd, hidden_from_dynamo, in_func_transform
from fstep.core.layout import Layout
from fstep.core.state import TrainState, fields_of, from_fields, require_state, store_of
from fstep.step.model.batches import check_devices
from fstep.step.model.binding import Binding
from fstep.step.rng import Key, seeded
from fstep.step.stages import EvalStages, TrainStages
from fstep.step.strategy import Strategy


class BaseStep:
    """The base class of the training and the evaluation step."""

    binding: Binding
    strategy: Strategy
    stages: TrainStages | EvalStages
    _checked_layout: Layout | None = None

    def _run(self, state: TrainState, batch: Any, seed: Any) -> Any:
        raise NotImplementedError

    def _check(self, state: TrainState) -> None:
        raise NotImplementedError

    def _key(self, state: TrainState, seed: Any) -> Key:
        """The key that a whole call draws from under Dynamo, where it is seeded only once."""
        raise NotImplementedError

    def _call(self, state: TrainState, batch: Any, seed: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return self._run(state, batch, seed)
        if self.strategy.is_collective:
            return outside_dynamo("a step with a mesh", self._run, state, batch, seed)
        return _around_dynamo(self, state, batch, seed)

    def _checked(self, state: TrainState, batch: Any) -> AbstractContextManager[None]:
        if torch.compiler.is_dynamo_compiling():
            return nullcontext()  # `_enter` has checked, outside Dynamo's graph.
        return self._checking(state, batch)

    @contextmanager
    def _checking(self, state: TrainState, batch: Any) -> Iterator[None]:
        require_state(state)
        # Between compiled calls, a state has a layout that says all that the checks look at.
        layout = store_of(state).layout
        if layout is None or layout is not self._checked_layout or in_func_transform():
            self._check(state)
            self._checked_layout = layout
        weights = [*state.params.values(), *state.frozen.values()] or [state.applied]
        devices = {weight.device for weight in weights}
        check_devices(batch, devices)
        try:
            yield
        except RuntimeError as error:
            if "device" in str(error):
                check_devices(batch, devices, strict=True)
            raise


def stages_of(function: Any) -> TrainStages | EvalStages | None:
    """The stages of a step. `None` for any other function, which is a single stage."""
    return function.stages if isinstance(function, BaseStep) else None


@hidden_from_dynamo
def outside_dynamo(what: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` eagerly, with a warning. Dynamo keeps no hooks, `vmap` or seeding."""
    warnings.warn(
        f"torch.compile cannot trace {what}, so that part runs eagerly. fstep.compile can.",
        stacklevel=1,
    )
    return function(*args, **kwargs)


@functools.partial(hidden_from_dynamo, recursive=False)
def _around_dynamo(step: BaseStep, state: TrainState, batch: Any, seed: Any) -> Any:
    """Dynamo can trace neither seeding nor the saving of a module, so it gets `_run` alone."""
    scope, state = _enter(step, state, batch, seed)
    try:
        return step._run(state, batch, seed)
    finally:
        _leave(scope)


@hidden_from_dynamo
def _enter(
    step: BaseStep, state: TrainState, batch: Any, seed: Any
) -> tuple[ExitStack, TrainState]:
    with ExitStack() as scope:
        scope.enter_context(step._checked(state, batch))
        scope.enter_context(seeded(step._key(state, seed), state))
        scope.enter_context(step.binding.preserved())
        scope.enter_context(dynamo_traces_autograd())
        return scope.pop_all(), from_fields(fields_of(state))


@hidden_from_dynamo
def _leave(scope: ExitStack) -> None:
    scope.close()
