"""A sweep in a loop: its one step count and seed, and the members that have stopped."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from fstep.core import listing
from fstep.core.members import by_member, count_members, members_of, with_members
from fstep.core.state import TrainState


def step_of(state: TrainState) -> int:
    """The step that a run is at. In a sweep, members that have stopped are behind."""
    step = state.step
    return int(step.max() if step.ndim else step)


def seed_of(state: TrainState) -> int:
    """The seed of a run's data. In a sweep, that is the first member's."""
    return int(state.rng.flatten()[0])


class StoppedMembers:
    """The members of a sweep that train no more, each with the state that it had then.

    A sweep computes all its rows. So theirs are put back whenever the state is to be looked at.
    """

    def __init__(self, state: TrainState) -> None:
        self.size = count_members(state)
        self.indices: list[int] = []
        self._rows: dict[str, Tensor] = {}

    @property
    def are_all(self) -> bool:
        return len(self.indices) == self.size

    def add(self, indices: Iterable[int], state: TrainState) -> None:
        """Stop these members as they are in this state."""
        if new := set(indices) - set(self.indices):
            state, self.indices = self.put_back(state), sorted({*self.indices, *new})
            self._rows = members_of(state, self.indices)

    def put_back(self, state: TrainState) -> TrainState:
        """The state in which each stopped member is as it was."""
        return with_members(state, self.indices, self._rows) if self.indices else state

    def left_out_of(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The values with `None` for each stopped member, whose curves thereby end."""
        rows = {k: by_member(value, self.size) for k, value in values.items() if self.indices}
        hidden = {
            name: [None if index in self.indices else x for index, x in enumerate(row)]
            for name, row in rows.items()
            if row is not None
        }
        return {**values, **hidden}

    def require_same_step(self, state: TrainState) -> None:
        steps = by_member(state.step) or []
        if len(found := {n for index, n in enumerate(steps) if index not in self.indices}) > 1:
            raise ValueError(
                f"The members are at different steps, {listing(map(str, sorted(found)))}, but fit "
                "gives all of them the same batch. Stack only those that are to go on."
            )
