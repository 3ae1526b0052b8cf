"""Surviving a step that runs out of memory."""

import gc
import os
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from fstep.core.checks import optional_number
from fstep.core.state import TrainState, require_state, store_of
from fstep.distributed.collectives import CollectiveCounter
from fstep.loop.members import step_of
from fstep.step.train import unwrap_step

# Only an accelerator's caching allocator has an exception class of its own.
_ALLOCATION_FAILED = re.compile(
    "DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
    "|(CUDA|HIP) error: out of memory|MPS backend out of memory|_STATUS_ALLOC_FAILED"
)


class RetryOutOfMemory:
    """A step that, when it runs out of memory, frees what it can and tries once more.

    A step changes nothing until it succeeds, so the second try gives the same bits. If that
    fails too, `torch.OutOfMemoryError` is raised, with the step and the rank. Other errors are
    never retried, and neither is a call that has begun to overwrite a donated state, or to
    talk to other ranks.

    Args:
        step: The step to run, compiled or not.
        max_microbatches: Before giving up, double the step's microbatches, up to this many. The
            number that fits stays in use, and `state_dict` holds it. It changes rounding, random
            draws and batch statistics.

    Raises:
        TypeError: `max_microbatches` is given for a function that is not a step.
        ValueError: It is given for a step with synchronized BatchNorm.
    """

    def __init__(self, step: Any, *, max_microbatches: int | None = None) -> None:
        self._most = optional_number("max_microbatches", max_microbatches, 1) or 0
        if not callable(step):
            raise TypeError(f"Expected a step, as make_step returns it, not {step!r}.")
        if self._most and not _can_split(step):
            raise TypeError(
                f"max_microbatches needs a step from make_step, compiled or not: {step!r} is none."
            )
        if self._most and _shares_statistics(step):
            raise ValueError(
                "With synchronized BatchNorm all ranks need the same number of microbatches, which "
                "max_microbatches would change on one."
            )
        self.step = step
        self._chosen: int | None = None

    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, Any]:
        """Call the step.

        Args:
            state: The state of the run.
            batch: The batch.

        Returns:
            The next state and the metrics.

        Raises:
            torch.OutOfMemoryError: No try has fitted, or none can be made.
        """
        require_state(state)
        number = step_of(state)  # It cannot be read once the state is donated.
        step, has_retried, calls = self.step, False, CollectiveCounter.calls
        while True:
            try:
                result = step(state, batch)
                break
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if CollectiveCounter.calls != calls or (has_retried and _is_in_lockstep(step)):
                    raise torch.OutOfMemoryError(_where(number) + _AMONG_RANKS) from error
                is_donated = store_of(state).donated
                if is_donated or (has_retried and not self._may_split(step)):
                    raise torch.OutOfMemoryError(_failure(number, step, is_donated)) from error
            # Only here, after the except clause, has the traceback let go of the activations.
            _free_memory()
            if has_retried:
                step = step.replace(microbatches=min(2 * step.microbatches, self._most))
            has_retried = True
        if has_retried:
            self._keep(step, number)
        return result

    def state_dict(self) -> dict[str, Any]:
        """Describe the number of microbatches that it has chosen, for a checkpoint.

        Returns:
            Plain data for `load_state_dict`.
        """
        return {"microbatches": self._chosen}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go back to the saved number of microbatches, unless the step has more by now.

        Args:
            saved: What `state_dict` returned.
        """
        chosen = saved["microbatches"]
        if chosen and _can_split(self.step) and chosen > self.step.microbatches:
            self.step, self._chosen = self.step.replace(microbatches=chosen), chosen

    def _may_split(self, step: Any) -> bool:
        return self._most > 0 and step.microbatches < self._most

    def _keep(self, step: Any, number: int) -> None:
        outcome = "It fitted at the second try."
        if step is not self.step:
            self.step, self._chosen = step, step.microbatches
            outcome = f"Going on with {step.microbatches} microbatches."
        warnings.warn(f"{_where(number)}. {outcome}", RuntimeWarning, stacklevel=3)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_ALLOCATION_FAILED.search(str(error)))


def _can_split(step: Any) -> bool:
    return hasattr(step, "microbatches") and hasattr(step, "replace")


def _shares_statistics(step: Any) -> bool:
    inner = unwrap_step(step)
    return inner is not None and inner.strategy.syncs_batch_norm


def _is_in_lockstep(step: Any) -> bool:
    """Whether the other ranks would need more microbatches too."""
    inner = unwrap_step(step)
    return inner is not None and inner.strategy.in_lockstep


def _free_memory() -> None:
    gc.collect()
    if (device := torch.accelerator.current_accelerator(check_available=True)) is not None:
        torch.get_device_module(device).empty_cache()


def _where(number: int) -> str:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if is_distributed else os.environ.get("RANK", 0)
    return f"Out of memory at step {number} on rank {rank}"


_AMONG_RANKS = (
    ", after a collective that the other ranks will not repeat, so the step cannot be tried again. "
    "Resume from the last checkpoint, with smaller batches or more microbatches."
)


def _failure(number: int, step: Any, is_donated: bool) -> str:
    if is_donated:
        return (
            f"{_where(number)}, after the donated state had been given up, so the step cannot be "
            "tried again. Resume from the last checkpoint."
        )
    parts = f" with microbatches={step.microbatches}" if _can_split(step) else ""
    return (
        f"{_where(number)}{parts}, also after freeing memory. The state is intact. Use smaller "
        "batches or more microbatches, or let max_microbatches=... find a number that fits."
    )
