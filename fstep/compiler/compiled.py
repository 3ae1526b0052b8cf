"""The function that `fstep.compile` returns: it chooses a route for each call."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fstep.compiler.backend import has_compiler
from fstep.compiler.errors import CompileError, FallbackWarning, NotCompiled, OutOfRange
from fstep.compiler.options import Options
from fstep.compiler.program import Program
from fstep.core import nest
from fstep.core.internals import in_func_transform
from fstep.core.metrics import Output
from fstep.core.state import TrainState, require_state, store_of
from fstep.step.batches import fresh_copy
from fstep.step.evaluation import EvalStep
from fstep.step.gradients import Pass
from fstep.step.randomness import traced_seeding
from fstep.step.train import Step

_NO_COMPILER = (
    "fstep.compile found no C++ compiler, which torch needs to compile. Install one: "
    "`apt install g++` on Debian or Ubuntu, `xcode-select --install` on macOS, the Visual Studio "
    "Build Tools on Windows. Or name yours in the environment variable CXX."
)
_OUT_OF_RANGE = (
    "An index, such as a token or a label, is out of range. Compare the batch with the model's "
    "vocabulary and number of classes. The state is unchanged, and was not donated."
)


class Compiled:
    """Called like the function that it was made from, whose attributes it has too.

    A call is one graph where it can be. With microbatches, or a loss that cannot be traced, a
    step runs in its two stages, the gradients and the update, each compiled if it can be.
    """

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self.__wrapped__ = function
        self.donate = options.donate
        self._options = options
        self._has_warned = False
        source = getattr(function, "loss_fn", function)
        self._whole = Program(function, source, options)
        self._programs = [self._whole]
        self._step = function if isinstance(function, Step) else None
        if self._step is not None:
            keeping = dataclasses.replace(options, donate=False, cuda_graphs=False)
            self._microbatch = Program(self._step._differentiate, source, keeping, lend=True)
            self._update = Program(self._step._update, source, options)
            self._programs += [self._microbatch, self._update]
        self._can_compile = has_compiler()
        if not self._can_compile:
            self._report(_NO_COMPILER, "Until then, training runs eagerly.")

    @property
    def compilations(self) -> int:
        """How many graphs have been compiled, or loaded from the disk cache."""
        return sum(program.compilations for program in self._programs)

    def replace(self, **changes: Any) -> "Compiled":
        """`step.replace(...)`, compiled in the same way."""
        return Compiled(self.__wrapped__.replace(**changes), self._options)  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return f"compile({self.__wrapped__!r}, donate={self.donate})"

    def __call__(self, state: TrainState, batch: Any, **options: Any) -> Any:
        require_state(state)
        if torch.compiler.is_dynamo_compiling() or in_func_transform() or traced_seeding.get():
            return self.__wrapped__(state, batch, **options)  # Part of a larger function.
        if not self._can_compile:
            return self._spending(state, self.__wrapped__(state, batch, **options))
        if self._step is not None and self._step.microbatches > 1 and not options:
            with self._step._checked(state, batch):
                gradients = self._step._gradients(state, batch, self._differentiate)
            return self._apply(self._step, state, gradients)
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
        result = dataclasses.replace(
            result,
            report=dataclasses.replace(result.report, aux=numbers),
            params=_changed(result.params, state.params),
            buffers=_changed(result.buffers, state.buffers),
        )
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
                error.add_note(_OUT_OF_RANGE)
            else:
                program.forget_failure()
            raise
        if isinstance(reason, NotCompiled):
            self._report(
                f"fstep.compile cannot make one graph of this call: {reason}.",
                "That part runs eagerly: more slowly, with the same results.",
            )

    def _report(self, problem: str, consequence: str) -> None:
        if self._options.fullgraph:
            raise CompileError(problem)
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{problem} {consequence}", FallbackWarning, stacklevel=1)

    def _spending(self, state: TrainState, result: Any) -> Any:
        """A donated state is gone on every route, so that no program comes to rely on one."""
        states = [leaf for _, leaf in nest.named_leaves(result) if isinstance(leaf, TrainState)]
        if self.donate and states and not any(new is state for new in states):
            store_of(state).give_up()
        return result


def _changed(new: Mapping[str, Tensor], old: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in new.items() if tensor is not old[name]}
