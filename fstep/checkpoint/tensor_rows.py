"""A checkpoint holds a leaf as stretches of rows. Tensor parallelism splits some in other ways."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from fstep.core import TrainState, tree
from fstep.core.state import fields_of, from_fields
from fstep.distributed.gather import unshard
from fstep.distributed.sharding import Sharding, TensorSharding, sharding_of


def split_by_rows(state: TrainState) -> TrainState:
    """The state with each such leaf split by rows. Collective, if it has one."""

    def one(leaf: Any) -> Any:
        sharding: Any = sharding_of(leaf)
        return _moved(leaf, replace(sharding, dim=0)) if _cuts_rows(leaf) else leaf

    return from_fields(tree.map(one, fields_of(state))) if _has_such_leaves(state) else state


def split_like(state: TrainState, like: TrainState) -> TrainState:
    """The reverse of `split_by_rows(like)`, for a state whose carry may have another structure."""
    if not _has_such_leaves(like):
        return state

    def one(leaf: Tensor, old: Tensor) -> Tensor:
        return _moved(leaf, sharding_of(old)) if _cuts_rows(old) else leaf  # type: ignore[arg-type]

    fields = fields_of(state)
    names = "params", "frozen", "opt_state"
    return from_fields(fields | {k: tree.map(one, fields[k], getattr(like, k)) for k in names})


def _has_such_leaves(state: Any) -> bool:
    return isinstance(state, TrainState) and any(map(_cuts_rows, tree.leaves(state)))


def _cuts_rows(leaf: Any) -> bool:
    return isinstance(sharding := sharding_of(leaf), TensorSharding) and sharding.dim > 0


def _moved(leaf: Tensor, sharding: Sharding) -> Tensor:
    return sharding.read(unshard(leaf).__getitem__, leaf)
