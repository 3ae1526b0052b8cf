"""Keeping the state and the batch of a skipped step, to be explained later."""

import math
import os
import re
import warnings
from collections.abc import Mapping
from typing import Any

from fstep.checkpoint import extras
from fstep.checkpoint.checkpointer import Checkpointer
from fstep.core import TrainState, nest
from fstep.core.checks import whole_number
from fstep.inspection.explain import rewind
from fstep.loop.data.devices import to_device

_FOLDER = re.compile(r"bad_(\d{8,})")


class BadSteps:
    """A store for the first few skipped steps of a run, as checkpoints that hold their batches.

        fstep.fit(step, state, loader, steps=1000, bad_steps=fstep.BadSteps("runs/a/bad"))
        state, batch = fstep.BadSteps("runs/a/bad").load(like=step.init())
        print(fstep.explain(step, state, batch))

    Until it has that many, it waits for the device at every step. A skip with a finite loss that
    lowers fp16's loss scale is routine, and is not saved.

    Args:
        directory: Each step gets a folder in it. It may be that of the run's checkpoints.
        limit: The most steps to save.

    Raises:
        ValueError: `limit` is below 1.
    """

    def __init__(self, directory: str | os.PathLike[str], *, limit: int = 3) -> None:
        self.limit = whole_number("The limit on saved bad steps", limit, 1)
        self.directory = Checkpointer(directory).directory
        self._saved = set(self.steps())

    def check(self, state: TrainState, metrics: Mapping[str, Any], batch: Any) -> None:
        """Look at one call of the step, and save it if it was skipped.

        Args:
            state: The state that it returned.
            metrics: The metrics that the step returned.
            batch: The batch that the step was called with.

        Raises:
            CheckpointError: The save has failed.
        """
        if len(self._saved) >= self.limit or not metrics["skipped"] or _is_routine(state, metrics):
            return
        state = rewind(state, metrics)
        if (number := int(state.step)) not in self._saved:
            with self._checkpoints(number) as checkpoints:
                checkpoints.save(state, extra=_plain(batch, "batch"))
            self._saved.add(number)

    def steps(self) -> list[int]:
        """List the saved steps.

        Returns:
            The `state.step` that each was called with.
        """
        found = [_FOLDER.fullmatch(path.name) for path in self.directory.glob("bad_*")]
        numbers = sorted(int(match[1]) for match in found if match)
        return [number for number in numbers if self._checkpoints(number).steps()]

    def load(
        self,
        *,
        like: TrainState,
        step: int | None = None,
        rank: int | None = None,
        batch_like: Any = None,
    ) -> tuple[TrainState, Any]:
        """Read a bad step back, for `explain`.

        Args:
            like: A state of the same step, such as `step.init()`, which gives the structure and the
                devices.
            step: The step. By default, the first.
            rank: Whose batch to read, in a run on several ranks. By default this rank's.
            batch_like: Any other batch, which shows the named tuples and dataclasses to put this
                one in. Without it, a batch comes back in dicts, lists and tuples.

        Returns:
            The state and the batch that the step was given.

        Raises:
            FileNotFoundError: No such step was saved.
        """
        steps = self.steps()
        if not steps or step not in (None, *steps):
            which = "" if step is None else f" {step}"
            raise FileNotFoundError(f"No bad step{which} is in {self.directory}. It has: {steps}.")
        checkpoints = self._checkpoints(steps[0] if step is None else step)
        state = checkpoints.restore(like=like)
        batch = _shaped(checkpoints.extra(rank=rank), batch_like)
        device = state.applied.device
        return state, batch if device.type == "cpu" else to_device(batch, device)

    def _checkpoints(self, step: int) -> Checkpointer:
        return Checkpointer(self.directory / f"bad_{step:08}")


def check_bad_steps(bad_steps: Any) -> None:
    if not (bad_steps is None or isinstance(bad_steps, BadSteps)):
        raise TypeError(f"bad_steps must be a fstep.BadSteps(directory): {bad_steps!r}.")


def _is_routine(state: TrainState, metrics: Mapping[str, Any]) -> bool:
    if state.scaler is None or "loss_scale" not in metrics:
        return False
    return math.isfinite(metrics["loss"]) and bool(state.scaler["scale"] < metrics["loss_scale"])


def _plain(node: Any, name: str) -> Any:
    if (items := nest.children(node)) is not None:
        plain = {k: _plain(child, nest.child_name(name, node, k)) for k, child in items.items()}
        if isinstance(node, list | tuple):
            return list(plain.values()) if isinstance(node, list) else tuple(plain.values())
        return plain
    try:
        extras.encode(node, name)
    except TypeError:  # That is no reason to end a run.
        message = f"{name} cannot be saved without pickle, so the bad step has None in its place."
        warnings.warn(message, stacklevel=1)
        return None
    return node


def _shaped(saved: Any, like: Any) -> Any:
    items, models = nest.children(saved), nest.children(like)
    if items is None or not models:
        return saved
    if isinstance(like, list):  # Its length may vary from batch to batch.
        return [_shaped(item, models.get(i, like[0])) for i, item in items.items()]
    shaped = {key: _shaped(item, models.get(key)) for key, item in items.items()}
    return nest.rebuild(like if shaped.keys() == models.keys() else saved, shaped)
