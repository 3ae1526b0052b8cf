"""Whether a state belongs to a model and a step."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fstep.core import listing, nest, tree
from fstep.core.frozen import as_dict
from fstep.core.state import TrainState, require_state
from fstep.step.model.binding import Binding


def require_one_run(state: TrainState) -> None:
    """Refuse what is not a state, or is a sweep's."""
    require_state(state)
    if state.step.ndim:
        raise ValueError(
            "This state is stacked, which only a call of fstep.sweep(step) takes. For anything "
            "else, take one member out with fstep.member(state, index)."
        )


def check_weights(state: TrainState, binding: Binding) -> None:
    """Refuse a state whose weights are not those of this model."""
    require_one_run(state)
    weights = binding.weights
    wrong = _differences(state.params | state.frozen, weights.params | weights.frozen)
    wrong += _differences(state.buffers, weights.buffers, shapes=False)
    if wrong:
        raise ValueError(
            f"This state was made for another model: {listing(wrong)}. Use the state from `init` "
            "of a step made with this model."
        )


def check_entries(state: TrainState, expected: Mapping[str, Any], fix: str) -> None:
    """Refuse a state whose `opt_state` lacks these entries, or has them in another structure."""
    for name, entry in expected.items():
        if name not in state.opt_state:
            raise ValueError(
                f"state.opt_state has no entry {name!r}, only {listing(map(repr, state.opt_state))}"
                ". It was made by another step. Add this one's with step.init(state=state)."
            )
        if tree.flatten(state.opt_state[name])[1] != tree.flatten(entry)[1]:
            where = f"opt_state[{name!r}]"
            found = dict(nest.named_leaves(state.opt_state[name], where))
            wanted = dict(nest.named_leaves(entry, where))
            if wrong := _differences(found, wanted, shapes=False):
                raise ValueError(
                    f"state.{where} is another transform's: {listing(wrong, 3)}. {fix}"
                )


def _differences(
    found: Mapping[str, Tensor], wanted: Mapping[str, Tensor], *, shapes: bool = True
) -> list[str]:
    found, wanted = as_dict(found), as_dict(wanted)
    wrong = [f"it lacks {name}" for name in wanted if name not in found]
    for name, tensor in found.items():
        if name not in wanted:
            wrong.append(f"it has an extra {name}")
        elif shapes and tensor.shape != wanted[name].shape:
            wrong.append(f"{name} is {list(tensor.shape)} and not {list(wanted[name].shape)}")
    return wrong
