"""The first state of a run, and what a later step adds to it."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fstep.core import FrozenDict, listing, nest
from fstep.core.history import keeps_history
from fstep.core.hyper import Hyper
from fstep.core.numerics import device_of, scalar
from fstep.core.state import TrainState, as_leaves, evolve, from_fields
from fstep.core.transform import Transform, init_entries, walk
from fstep.step.model.binding import Weights
from fstep.step.rng import INIT, Key, seeded


def bare_state(weights: Weights, seed: int, *, copies: bool = True) -> TrainState:
    """A state with a model's weights, and nothing of any step's yet."""
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or not 0 <= seed < 2**63:
        raise ValueError(f"seed must be an integer from 0 to 2**63 - 1, not {seed!r}.")
    device = device_of(weights.params.values())
    cpu = torch.device("cpu")
    params = {name: _initial(p) for name, p in weights.params.items()}
    fields = {
        "params": FrozenDict({k: p.clone() if copies else p for k, p in params.items()}),
        "frozen": FrozenDict({k: p.detach() for k, p in weights.frozen.items()}),
        "buffers": FrozenDict({k: b.detach().clone() for k, b in weights.buffers.items()}),
        **{"opt_state": FrozenDict(), "scaler": None, "hypers": FrozenDict(), "carry": None},
        **{"step": scalar(0, cpu), "applied": scalar(0, device), "skip_streak": scalar(0, device)},
    }
    return from_fields({**fields, "rng": scalar(int(seed), cpu)})


def _initial(param: Tensor) -> Tensor:
    """Inside a loss, the model holds the outer step's weights, and gradients must reach those."""
    return param if keeps_history() and not isinstance(param, nn.Parameter) else param.detach()


def require_values(weights: Weights, *, was_donated: bool) -> None:
    """Refuse a model that has lost some of its values. One that never had any gives an outline."""
    tensors = weights.params | weights.frozen | weights.buffers
    empty = [name for name, tensor in tensors.items() if tensor.is_meta]
    if empty and (was_donated or len(empty) < len(tensors)):
        raise ValueError(
            f"The model has no values for {listing(empty, 3)}, which are on the meta device. Read "
            "them with init(weights=...). After init(donate=True), go on from the state that it "
            "returned, as with init(state=state)."
        )


def refrozen(state: TrainState, weights: Weights) -> TrainState:
    """Move parameters between `params` and `frozen`, where `requires_grad` has changed."""
    held = state.params | state.frozen
    params = {k: held[k] if k in state.params else held[k].clone() for k in weights.params}
    frozen = {name: held[name] for name in weights.frozen}
    return evolve(state, params=FrozenDict(params), frozen=FrozenDict(frozen))


def initial_entries(
    transform: Transform, params: Mapping[str, Tensor], state: TrainState
) -> Mapping[str, Any]:
    """A transform's entries of `opt_state`. They share no memory with the weights."""
    with seeded(Key(state.rng, 0, INIT), state):
        entries = init_entries(transform, params, state.buffers)
    entries = as_leaves(entries, None, "state.opt_state", device_of(params.values()))
    taken = {id(tensor) for tensor in [*params.values(), *state.buffers.values()]}
    return nest.map_tensors(lambda leaf: leaf.clone() if id(leaf) in taken else leaf, entries)


def declared_hypers(transform: Transform, others: Sequence[Hyper] = ()) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for hyper in [*(hyper for part in walk(transform) for hyper in part.hypers), *others]:
        known = values.setdefault(hyper.name, hyper.value)
        if known is not hyper.value and (isinstance(known, Mapping) or known != hyper.value):
            raise ValueError(
                f"The hyper {hyper.name!r} is declared as both {values[hyper.name]} and "
                f"{hyper.value}. Give each its own name."
            )
    return values
