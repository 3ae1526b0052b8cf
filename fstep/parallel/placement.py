"""Which leaves of a state are split among the ranks, and how a step gets at their values."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fstep.core import FrozenDict, listing, nest, tree
from fstep.core.internals import is_dtensor
from fstep.core.numerics import laid_out
from fstep.core.state import TrainState, evolve, fields_of, from_fields
from fstep.distributed.gather import as_sharded, unshard
from fstep.distributed.sharded_tensor import (
    ShardedTensor,
    from_part,
    from_whole,
    full_tensors,
    local_rows,
)
from fstep.distributed.sharding import (
    Sharding,
    SubmeshSharding,
    local_part,
    sharding_of,
    with_local_part,
)

_SPLIT = "params", "frozen", "opt_state"


@dataclass(frozen=True, eq=False)
class Placement:
    """The sharding of each leaf of a state. A leaf of `opt_state` follows the parameter that it is
    named for, if it has as many rows.

    Attributes:
        shardings: By the name of the parameter, for its gradient and its leaves of `opt_state`.
        sharded_params: The parameters that are split themselves, frozen ones included.
    """

    shardings: Mapping[str, Sharding]
    sharded_params: Collection[str]

    def of_weight(self, name: str) -> Sharding | None:
        """The sharding of a parameter itself."""
        return self.shardings[name] if name in self.sharded_params else None

    def placed(self, state: TrainState) -> TrainState:
        """The state with its leaves sharded as they should be, whatever they were before."""

        def place(leaf: Any, sharding: Sharding | None) -> Any:
            if sharding is None:
                return full_tensors(as_sharded(leaf))
            if sharding_of(leaf) == sharding:
                return leaf
            spec = torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device="meta")
            return sharding.dtensor(local_rows(sharding, as_sharded(leaf)), spec)

        return evolve(state, **self._map(place, state))

    def check(self, state: TrainState) -> None:
        fields = self._map(lambda leaf, sharding: sharding_of(leaf) != sharding, state)
        found = [pair for name, field in fields.items() for pair in nest.named_leaves(field, name)]
        if wrong := [name for name, is_wrong in found if is_wrong]:
            raise ValueError(
                f"The state is not split among the ranks as this step needs it: see "
                f"{listing(wrong, 3)}. step.init(state=state), on every rank, splits it anew."
            )

    def for_transforms(self, state: TrainState) -> TrainState:
        """The state with a `ShardedTensor` for each leaf that ranks share the work on."""
        if not self.shardings:
            return state
        params = self.sharded({k: as_sharded(p) for k, p in state.params.items()})
        frozen, opt_state = nest.map_tensors(as_sharded, (state.frozen, state.opt_state))
        return evolve(state, params=FrozenDict(params), frozen=frozen, opt_state=opt_state)

    def sharded(self, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Parameters or gradients as the `ShardedTensor`s that transforms take."""

        def one(name: str, p: Tensor) -> Tensor:
            if (sharding := self.shardings.get(name)) is None or isinstance(p, ShardedTensor):
                return p
            if name in self.sharded_params:  # Of a head, other ranks have only a placeholder.
                return from_part(sharding, sharding.take(p), p.shape[0])
            return from_whole(sharding, p)

        return {name: one(name, p) for name, p in params.items()}

    def _map(self, function: Any, state: TrainState) -> dict[str, Any]:
        """The fields that may be split, with `function` of each leaf and the split it is due."""
        weights = state.params | state.frozen

        def of_weights(field: Mapping[str, Tensor]) -> FrozenDict[Any]:
            return FrozenDict({k: function(p, self.of_weight(k)) for k, p in field.items()})

        def of_entry(path: tuple[Any, ...], leaf: Tensor) -> Any:
            name = next((key for key in reversed(path) if key in self.shardings), None)
            has_its_rows = name is not None and leaf.shape[:1] == weights[name].shape[:1]
            return function(leaf, self.shardings[name] if name and has_its_rows else None)

        return {
            "params": of_weights(state.params),
            "frozen": of_weights(state.frozen),
            "opt_state": tree.map_with_path(of_entry, state.opt_state),
        }


def for_the_model(state: TrainState, but: Collection[str] = ()) -> TrainState:
    """The state with whole parameters `but` these, and with zeros for the heads of other ranks."""
    weights = state.params | state.frozen
    split = {name: p for name, p in weights.items() if is_dtensor(p) and name not in but}
    if not split:
        return state
    heads = {k: p for k, p in split.items() if isinstance(sharding_of(p), SubmeshSharding)}
    wholes = unshard({name: p for name, p in split.items() if name not in heads})
    for name, head in heads.items():
        part = local_part(head)
        wholes[name] = part if len(part) else part.new_zeros(()).expand(head.shape)
    params, frozen = (
        {k: wholes.get(k, p) for k, p in x.items()} for x in (state.params, state.frozen)
    )
    return evolve(state, params=FrozenDict(params), frozen=FrozenDict(frozen))


def reshard_like(new: TrainState, like: TrainState) -> TrainState:
    """The state that transforms made, with each leaf sharded as it is in `like`."""
    fields = fields_of(new)
    leaves, structure = tree.flatten([fields.pop(name) for name in _SPLIT])
    pairs = list(zip(leaves, tree.leaves([getattr(like, name) for name in _SPLIT]), strict=True))
    wholes, fields = full_tensors(([x for x, old in pairs if not is_dtensor(old)], fields))
    remaining = iter(wholes)

    def one(leaf: Tensor, old: Tensor) -> Tensor:
        if (sharding := sharding_of(old)) is None:
            return old if (whole := next(remaining)) is old else laid_out(whole, old)
        return with_local_part(old, laid_out(local_rows(sharding, leaf), local_part(old)))

    split = tree.unflatten(structure, [one(*pair) for pair in pairs])
    return from_fields(fields | dict(zip(_SPLIT, split, strict=True)))
