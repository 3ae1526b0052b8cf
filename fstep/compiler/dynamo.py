"""The rung on which the loss runs through Dynamo, with graph breaks, and the rest eagerly."""

import logging
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fstep.compiler.errors import NotCompiled, summary
from fstep.compiler.options import Options
from fstep.core.state import TrainState


class DynamoRung:
    """A rung that runs `stage(loss, state, batch)` with the loss under `torch.compile`.

    It takes a loss that branches on a tensor. For one that reads numbers out of tensors, Dynamo
    would compile again for each value, and a resumed run would not round as the first one did.
    """

    def __init__(
        self, stage: Callable[..., Any], loss: Any, options: Options, note: Callable[..., None]
    ) -> None:
        self._stage, self._eager_loss, self._note = stage, loss, note
        self._compiled_loss: Callable[..., Any] | None = None
        self._failure = "it is switched off" if "dynamo" in options.without else None
        self._settings = {
            "recompile_limit": max(8, 2 * options.exact_shapes),
            "fail_on_recompile_limit_hit": True,
            "trace_numpy": False,  # It would draw NumPy's numbers from torch's generator.
        }
        self._has_run = False

    def __call__(self, reason: NotCompiled, state: TrainState, batch: Any, options: Any) -> Any:
        if not reason.is_branch:
            raise NotCompiled("Dynamo is only tried for a branch on a tensor")
        if _is_tiny(state):
            raise NotCompiled("the model is too small to make up for Dynamo's overhead")
        if self._failure is None:
            began, graphs = time.perf_counter(), _Graphs.count
            try:
                result = self._stage(self._loss, state, batch, **options)
            except Exception as error:
                return self._give_up(error, state, batch, options)
            seconds = 0.0 if _Graphs.count == graphs else time.perf_counter() - began
            self._has_run = True
            if seconds or reason.is_new:
                self._note(batch, rung="Dynamo", backend="Inductor", seconds=seconds)
            return result
        raise NotCompiled(f"Dynamo is not used ({self._failure})")

    def _loss(self, *args: Any, **kwargs: Any) -> Any:
        if self._compiled_loss is None:
            self._compiled_loss = torch.compile(self._eager_loss, backend=_compile, dynamic=False)
        with torch._dynamo.config.patch(self._settings):
            return self._compiled_loss(*args, **kwargs)

    def _give_up(self, error: Exception, state: TrainState, batch: Any, options: Any) -> Any:
        """If eager code raises too, the fault is the call's, and Dynamo serves later ones."""
        result = self._stage(self._eager_loss, state, batch, **options)
        self._failure = f"it failed with {summary(error)}"
        if self._has_run:
            logging.getLogger("fstep").warning(_GIVEN_UP, summary(error))
        self._note(batch, rung="eager", backend="")
        return result


def _is_tiny(state: TrainState) -> bool:
    """Dynamo costs half a millisecond a call, which only many or large operations win back."""
    weights = [*state.params.values(), *state.frozen.values(), *state.buffers.values()]
    return len(weights) < 24 and sum(weight.numel() for weight in weights) < 2**20


class _Graphs:
    count = 0


def _compile(module: fx.GraphModule, inputs: list[Any]) -> Any:
    from fstep.compiler.backends.inductor.compilation import compile_for_dynamo  # A slow import.

    _Graphs.count += 1
    return compile_for_dynamo(module, inputs)


_GIVEN_UP = (
    "Dynamo has failed (%s), and the loss runs eagerly from now on. A resumed run may therefore "
    'differ in rounding. Pad batches to a few shapes, or pass without="dynamo", to avoid that.'
)
