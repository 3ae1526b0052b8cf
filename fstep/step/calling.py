"""How a step is called: its checks, and what must stay outside Dynamo's graph."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from fstep.core.internals import dynamo_traces_autograd, hidden_from_dynamo, in_func_transform
from fstep.core.state import TrainState, fields_of, from_fields
from fstep.step.batches import check_devices
from fstep.step.binding import Binding
from fstep.step.randomness import Key, seeded


class PureFunction:
    """The base of the training and the evaluation step."""

    binding: Binding
    mesh: Any = None

    def _run(self, state: TrainState, batch: Any, seed: Any) -> Any:
        raise NotImplementedError

    def _check(self, state: TrainState) -> None:
        raise NotImplementedError

    def _key(self, state: TrainState, seed: Any) -> Key:
        """What the whole call draws from, where it is seeded only once."""
        raise NotImplementedError

    def _call(self, state: TrainState, batch: Any, seed: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if self.mesh is not None:
                return outside_dynamo("a step with a mesh", self._call, state, batch, seed)
            return _around_dynamo(self, state, batch, seed)
        with self._checked(state, batch):
            return self._run(state, batch, seed)

    @contextmanager
    def _checked(self, state: TrainState, batch: Any) -> Iterator[None]:
        self._check(state)
        if self.mesh is not None and in_func_transform():
            raise ValueError(
                "A step with a mesh cannot run under torch.func's transforms or in a sweep, since "
                "its collectives have no rules for them. Use step.replace(mesh=None)."
            )
        weights = [*state.params.values(), *state.frozen.values()] or [state.applied]
        devices = {weight.device for weight in weights}
        check_devices(batch, devices)
        try:
            yield
        except RuntimeError as error:
            if "device" in str(error):
                check_devices(batch, devices, strict=True)
            raise


@hidden_from_dynamo
def outside_dynamo(what: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For what needs hooks, `vmap` or seeding in mid-step, none of which Dynamo keeps."""
    warnings.warn(
        f"torch.compile cannot trace {what}, so that part runs eagerly. fstep.compile can.",
        stacklevel=1,
    )
    return function(*args, **kwargs)


@functools.partial(hidden_from_dynamo, recursive=False)
def _around_dynamo(step: PureFunction, state: TrainState, batch: Any, seed: Any) -> Any:
    """Dynamo can trace neither seeding nor the saving of a module, so it gets `_run` alone."""
    scope, state = _enter(step, state, batch, seed)
    try:
        return step._run(state, batch, seed)
    finally:
        _leave(scope)


@hidden_from_dynamo
def _enter(
    step: PureFunction, state: TrainState, batch: Any, seed: Any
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
