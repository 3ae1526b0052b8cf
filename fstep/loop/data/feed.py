"""Any loader as one stream of batches, with a position that a checkpoint can hold."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from fstep.core import TrainState
from fstep.core.checks import optional_number
from fstep.distributed.world import world
from fstep.loop.data.stream import Stream, is_loader, sampler_of
from fstep.loop.members import step_of


class Feed:
    """An iterator over a loader's batches, epoch after epoch, on the state's device. It can resume.

    How it gets back to a saved position depends on the loader. One with a `StepSampler` is told
    the step, and one with a `state_dict` is given that. Any other is replayed from the start of
    its epoch, with a warning.

    While the loader runs, the global generators are seeded from `state.rng`, the position and the
    rank, and `set_epoch` is called where a sampler or a dataset has it.

    Among several ranks, all make one, and all come to its end at the same batch.

    Args:
        loader: Any iterable of batches. For `Tasks`, a dict of them by task.
        state: Its step is the position until `load_state_dict` gives another.
        epochs: End after so many. By default it goes on while the loader has batches.

    Raises:
        TypeError: `loader` is a dataset or a single batch.
        ValueError: The ranks' loaders would end at different steps.
    """

    def __init__(self, loader: Any, state: TrainState, *, epochs: int | None = None) -> None:
        epochs, ranks = optional_number("epochs", epochs), world()
        self._stream: Stream | _ByTask
        if are_loaders(loader):
            self._stream = _ByTask(loader, state, epochs)
        else:
            self._stream = Stream(loader, state, epochs, ranks)
            if ranks.size > 1:
                self._stream.end_with_others(step_of(state))

    @property
    def epoch(self) -> float:
        """The epochs so far, with a fraction if the loader has a length."""
        return self._stream.epoch

    @property
    def total(self) -> int | None:
        """The number of batches in the whole run, if it is known."""
        return self._stream.total

    @property
    def is_over(self) -> bool:
        return self._stream.is_over

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._stream)

    def close(self) -> None:
        """Let go of the loader's iterator, and with it of its workers."""
        self._stream.close()

    def state_dict(self) -> dict[str, Any]:
        """Describe the position just after the last batch that was taken.

        Returns:
            Plain data for `load_state_dict`.
        """
        return self._stream.state_dict()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go back to a saved position.

        Args:
            saved: What `state_dict` returned.
        """
        if ("tasks" in saved) == isinstance(self._stream, _ByTask):
            self._stream.load_state_dict(saved)
        else:
            _warn_of_lost("the data, which has changed between one loader and one for each task")


class _ByTask:
    """Batches `{task: batch}`, of the tasks that this rank has a share in."""

    def __init__(self, loaders: Mapping[str, Any], state: TrainState, epochs: int | None) -> None:
        if epochs is not None:
            raise ValueError(
                "Each task's loader has epochs of its own length, so `epochs` cannot end the run. "
                "Say how long to train with steps=..."
            )
        ranks, samplers = world(), {name: sampler_of(each) for name, each in loaders.items()}
        self._streams = {
            name: Stream(loaders[name], state, None, ranks)
            for name, sampler in samplers.items()
            if sampler is None or sampler.is_for_this_rank
        }
        self._by_step = {name for name, sampler in samplers.items() if sampler}
        self._step, self._ahead = step_of(state), dict[str, Any]()
        stops = [sampler.stop for sampler in samplers.values() if sampler]
        stops = [stop for each in ranks.exchange(stops, "a Feed's start") for stop in each]
        self.total = min((stop for stop in stops if stop is not None), default=None)

    @property
    def epoch(self) -> float:
        return min((stream.epoch for stream in self._streams.values()), default=0.0)

    @property
    def is_over(self) -> bool:
        has_ended = self.total is not None and self._step >= self.total
        return has_ended or any(stream.is_over for stream in self._streams.values())

    def __next__(self) -> dict[str, Any]:
        if self.is_over:
            raise StopIteration
        for name, stream in self._streams.items():
            if name not in self._ahead:  # It is, if a later task's loader failed last time.
                self._ahead[name] = next(stream)
        batch, self._ahead = self._ahead, {}
        self._step += 1
        return batch

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close()

    def state_dict(self) -> dict[str, Any]:
        positions = {name: stream.state_dict() for name, stream in self._streams.items()}
        return {"step": self._step, "tasks": positions}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._step = saved["step"]
        for name, stream in self._streams.items():
            if name in saved["tasks"]:
                stream.load_state_dict(saved["tasks"][name])
            elif name not in self._by_step:
                _warn_of_lost(f"the data of task {name!r}, which this rank did not have before")


def are_loaders(thing: Any) -> bool:
    """Whether it is a dict of loaders by task, and not one batch."""
    return isinstance(thing, Mapping) and bool(thing) and all(map(is_loader, thing.values()))


def _warn_of_lost(what: str) -> None:
    message = f"No position was saved for {what}, so examples may be repeated or left out."
    warnings.warn(message, RuntimeWarning, stacklevel=3)
