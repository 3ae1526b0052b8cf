"""The members of a sweep, in its values and in its stacked state."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fstep.core import nest
from fstep.core.metrics import Mean, Scalar
from fstep.core.state import TrainState, evolve, fields_of


def by_member(value: Any, size: int | None = None) -> list[Any] | None:
    """The number of each member, or `None` if the value is not one number for each."""
    if isinstance(value, Mean) and isinstance(value.count, Tensor):
        value = value.value.where(value.count != 0, torch.nan)  # And not 0, the best loss ever.
    elif isinstance(value, Scalar):
        value = value.value
    if isinstance(value, Tensor | np.ndarray) and value.ndim == 1:
        value = value.tolist()
    is_row = isinstance(value, list) and all(isinstance(x, int | float | None) for x in value)
    return value if is_row and size in (None, len(value)) else None


def member_name(name: str, member: int | str) -> str:
    """What a log or a checkpoint calls one member's value."""
    return f"{name}/member_{member}"


def count_members(state: TrainState) -> int | None:
    """`None` for the state of one run."""
    return len(state.step) if state.step.ndim else None


def members_of(state: TrainState, indices: list[int]) -> dict[str, Tensor]:
    """Copies of these members' rows, in each leaf that training changes."""
    return {name: leaf[indices] for name, leaf in _leaves(state).items()}


def with_members(state: TrainState, indices: list[int], rows: Mapping[str, Tensor]) -> TrainState:
    """A copy of the state, with what `members_of` gave for another."""

    def replaced(name: str, leaf: Tensor) -> Tensor:
        if name in rows and rows[name].shape[1:] == leaf.shape[1:]:  # A carry may change its form.
            leaf = leaf.clone()
            leaf[indices] = rows[name]
        return leaf

    leaves = [replaced(*named) for named in _leaves(state).items()]
    return evolve(state, **nest.with_tensors(_changing(state), leaves))


def _changing(state: TrainState) -> dict[str, Any]:
    return {name: field for name, field in fields_of(state).items() if name != "frozen"}


def _leaves(state: TrainState) -> dict[str, Tensor]:
    return {k: leaf for k, leaf in nest.named_leaves(_changing(state)) if isinstance(leaf, Tensor)}
