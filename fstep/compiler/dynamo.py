"""The rung on which the loss runs through Dynamo, with graph breaks, and the rest eagerly."""

import logging
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fstep.compiler.backends.damaged_files import remove_damaged
from fstep.compiler.capture.transformer_encoder import padding_as_in_eager_code
from fstep.compiler.errors import NotCompiled, summary
from fstep.compiler.ladder import Rung
from fstep.compiler.options import Options
from fstep.compiler.verification.requests import current_request
from fstep.compiler.verification.schedule import CheckSchedule
from fstep.compiler.verification.subgraphs import SubgraphCheck
from fstep.core import TrainState, patches
from fstep.core.contexts import set_variable
from fstep.core.internals import is_dtensor


class DynamoRung(Rung):
    """A rung that runs `stage(loss, state, batch)` with the loss under `torch.compile`."""

    graphs = 0  # How many Dynamo has compiled, for all rungs.

    def __init__(
        self, stage: Callable[..., Any], loss: Any, options: Options, note: Callable[..., None]
    ) -> None:
        super().__init__("Dynamo", self._run)
        self._stage, self._eager_loss, self._note = stage, loss, note
        self._compiled_loss: Callable[..., Any] | None = None
        self._failure = "Dynamo is off for this step" if "dynamo" in options.without else None
        self._has_run, self._verifies = False, options.verify
        self._settings = {
            "recompile_limit": max(8, 2 * options.exact_shapes),
            "fail_on_recompile_limit_hit": True,
            "trace_numpy": False,  # It would draw NumPy's numbers from torch's generator.
        }

    def objection(self, failure: NotCompiled, state: TrainState) -> str | None:
        if not failure.is_branch:  # It might compile for each value, and resume would be inexact.
            return "Dynamo is only tried for a branch on a tensor"
        # It costs half a millisecond a call, which only many or large operations win back.
        weights = [*state.params.values(), *state.frozen.values(), *state.buffers.values()]
        if any(map(is_dtensor, weights)):  # A failure midway would repeat their gathers.
            return "Dynamo is not tried on weights that are split among ranks"
        if len(weights) < 24 and sum(weight.numel() for weight in weights) < 2**20:
            return "the model is too small to make up for Dynamo's overhead"
        if self._failure and self._has_run:
            self._has_run = False
            logging.getLogger("fstep").warning(_GIVEN_UP, self._failure)
        return self._failure

    def forget_failure(self) -> None:
        self._failure = None

    def _run(self, state: TrainState, batch: Any, **options: Any) -> Any:
        began, graphs = time.perf_counter(), DynamoRung.graphs
        try:
            with set_variable(_verifies, self._verifies):
                result = self._stage(self._loss, state, batch, **options)
        except NotCompiled as mismatch:
            self._failure = f"with Dynamo, {mismatch}"
            raise replace(mismatch, reason=self._failure) from None
        except Exception as error:
            self._failure = f"Dynamo failed with {summary(error)}"
            raise NotCompiled(self._failure) from None
        if DynamoRung.graphs != graphs:
            self._note(batch, backend="Inductor", seconds=time.perf_counter() - began)
        self._has_run = True
        return result

    def _loss(self, *args: Any, **kwargs: Any) -> Any:
        if self._compiled_loss is None:
            with patches.validation_restored():
                compiled = torch.compile(self._eager_loss, backend=_compile, dynamic=False)
            self._compiled_loss = compiled
        with torch._dynamo.config.patch(self._settings), padding_as_in_eager_code():
            return self._compiled_loss(*args, **kwargs)


def _compile(module: fx.GraphModule, inputs: list[Any]) -> Any:
    from fstep.compiler.backends.inductor.compilation import compile_for_dynamo  # A slow import.

    DynamoRung.graphs += 1
    remove_damaged()
    check, schedule = SubgraphCheck(module), CheckSchedule(verify=True)
    compiled = compile_for_dynamo(module, inputs)

    def run(*args: Any) -> Any:
        # Dynamo shares a graph among all functions, whatever their options.
        if schedule.is_due() and (_verifies.get() or current_request.get() is not None):
            schedule.run(lambda _: check.run(compiled, args))
        return compiled(*args)

    return run


_verifies: ContextVar[bool] = ContextVar("verifies", default=False)


_GIVEN_UP = (
    "%s, and the loss runs eagerly from now on. A resumed run may therefore differ in rounding. "
    'Pad batches to a few shapes, or pass without="dynamo", to avoid that.'
)
