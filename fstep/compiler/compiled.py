"""Choosing a route for each call of a compiled function."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fstep.compiler.changes import changes
from fstep.compiler.cuda.backend import warn_uncaptured
from fstep.compiler.errors import OUT_OF_RANGE, NotCompiled, OutOfRange
from fstep.compiler.options import Options
from fstep.compiler.program import Program
from fstep.compiler.wrapper import Wrapper
from fstep.core.internals import in_func_transform
from fstep.core.metrics import Output
from fstep.core.state import TrainState, require_state
from fstep.step.batches import fresh_copy
from fstep.step.evaluation import EvalStep
from fstep.step.gradients import Pass, changed
from fstep.step.randomness import traced_seeding
from fstep.step.train import Step


class Compiled(Wrapper):
    """A call is one graph where it can be. With microbatches, or a loss that cannot be traced, a
    step runs in its two stages, the gradients and the update, each compiled if it can be.

    So does a step with a mesh. Ranks may differ in their batches, and so in their first graphs,
    but they share the second, and with it every rounding of the update. A CUDA graph holds both:
    there the update is cut off from the model and compiled by itself anyway.
    """

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        super().__init__(function, options)
        source = getattr(function, "loss_fn", function)
        self._whole = Program(function, source, options)
        self._programs = [self._whole]
        self._step = function if isinstance(function, Step) else None
        if self._step is not None:
            options = dataclasses.replace(options, cuda_graphs=False)
            keeping = dataclasses.replace(options, donate=False)
            self._microbatch = Program(self._step._differentiate, source, keeping, lend=True)
            self._update = Program(self._step._update, source, options)
            self._own = Program(partial(_own_pass, self._step), source, keeping)
            self._programs += [self._microbatch, self._update, self._own]

    @property
    def compilations(self) -> int:
        return sum(program.compilations for program in self._programs)

    def __call__(self, state: TrainState, batch: Any, **options: Any) -> Any:
        require_state(state)
        if torch.compiler.is_dynamo_compiling() or in_func_transform() or traced_seeding.get():
            return self.__wrapped__(state, batch, **options)  # Part of a larger function.
        step = self._step
        if step is not None and (step.microbatches > 1 or step.mesh is not None) and not options:
            is_graphed = self._options.cuda_graphs and state.applied.is_cuda
            return (self._graphed if is_graphed else self._in_stages)(step, state, batch)
        if type(self.__wrapped__) is EvalStep and not isinstance(options.get("seed"), Tensor):
            options["seed"] = torch.tensor(options.get("seed", 0), device="cpu")
        try:
            return self._whole(state, batch, options)
        except (NotCompiled, OutOfRange) as error:
            reason = error.with_traceback(None)
        if self._step is None or options:
            with self._falling_back(self._whole, reason):
                result = self.__wrapped__(state, batch, **options)
            return self._spending(state, result)
        with self._falling_back(self._whole, reason), self._step._checked(state, batch):
            gradients = self._step._gradients(state, batch, self._step._differentiate)
            if not self._has_warned:
                self._step._update(state, gradients)  # The mistake may be in this half.
        return self._apply(self._step, state, gradients)

    def _graphed(self, step: Step, state: TrainState, batch: Any) -> Any:
        """A replay has no host between the stages, so they are one graph."""
        try:
            return self._whole(state, batch, {})
        except (NotCompiled, OutOfRange) as error:
            reason = error.with_traceback(None)
        if isinstance(reason, NotCompiled):
            warn_uncaptured(str(reason))
        return self._in_stages(step, state, batch)

    def _in_stages(self, step: Step, state: TrainState, batch: Any) -> Any:
        if step.microbatches == 1:
            return self._apply(step, state, self._own_pass(step, state, batch))
        with step._checked(state, batch):
            gradients = step._gradients(state, batch, self._differentiate)
        return self._apply(step, state, gradients)

    def _own_pass(self, step: Step, state: TrainState, batch: Any) -> Pass:
        try:
            return self._own(state, batch, {})
        except (NotCompiled, OutOfRange) as error:
            reason = error.with_traceback(None)
        with self._falling_back(self._own, reason), step._checked(state, batch):
            return step._gradients(state, batch, step._differentiate)

    def _differentiate(
        self, state: TrainState, batch: Any, *, microbatch: int, **rest: Any
    ) -> Pass:
        options = {"microbatch": torch.tensor(microbatch, device="cpu"), **rest}
        try:
            return self._microbatch(state, batch, options)
        except (NotCompiled, OutOfRange) as error:
            reason = error.with_traceback(None)
        with self._falling_back(self._microbatch, reason):
            return self._microbatch.function(state, batch, **options)

    def _apply(self, step: Step, state: TrainState, result: Pass) -> tuple[TrainState, Any]:
        # The update's graph is spared what may vary in shape, and what the state has already.
        aux = result.report.aux
        outputs = fresh_copy({name: v for name, v in aux.items() if isinstance(v, Output)})
        numbers = {name: value for name, value in aux.items() if name not in outputs}
        result = dataclasses.replace(result, report=dataclasses.replace(result.report, aux=numbers))
        if step.mesh is None:
            params = changed(result.params, state.params)
            buffers = changed(result.buffers, state.buffers)
            result = dataclasses.replace(result, params=params, buffers=buffers)
        try:
            new, metrics = self._update(state, result, {})
            return new, metrics | outputs
        except (NotCompiled, OutOfRange) as error:
            reason = error.with_traceback(None)
        with self._falling_back(self._update, reason):
            new, metrics = step._update(state, result)
        return self._spending(state, (new, metrics | outputs))

    @contextmanager
    def _falling_back(self, program: Program, reason: Exception) -> Iterator[None]:
        """Around the eager run that takes a graph's place.

        A mistake in the call makes a trace fail too. Then eager code raises the better error, and
        there is no fallback to report.
        """
        try:
            yield
        except BaseException as error:
            if isinstance(reason, OutOfRange):
                error.add_note(OUT_OF_RANGE)
            else:
                program.forget_failure()
            raise
        if isinstance(reason, NotCompiled):
            self._report(
                f"fstep.compile cannot make one graph of this call: {reason}.",
                "That part runs eagerly: more slowly, with the same results.",
            )


def _own_pass(step: Step, state: TrainState, batch: Any) -> Pass:
    with step._checked(state, batch):
        return step._gradients(state, batch, step._differentiate, changes)
