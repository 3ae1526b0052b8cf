"""Which leaves of a state are split among the ranks, and how a step gets at their values."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fstep.core import nest, tree
from fstep.core.frozen import FrozenDict
from fstep.core.internals import is_dtensor
from fstep.core.messages import listing
from fstep.core.numerics import laid_out
from fstep.core.state import TrainState, evolve, fields_of, from_fields
from fstep.distributed.gathering import as_spread, unshard
from fstep.distributed.splits import Owners, Split, local_part, split_of, with_local_part
from fstep.distributed.spread import Spread, from_part, from_whole, made_whole, own_part


@dataclass(frozen=True, eq=False)
class Placement:
    """A leaf of `opt_state` is split as the parameter is that it is named for and has the rows of.

    Attributes:
        splits: By the name of the parameter, for its gradient and its leaves of `opt_state`.
        split_params: The parameters that are split themselves.
    """

    splits: Mapping[str, Split]
    split_params: Collection[str]

    def placed(self, state: TrainState) -> TrainState:
        """A state whose leaves are split as they should be. They may be whole, or `Spread`s."""

        def place(leaf: Any, split: Split | None) -> Any:
            if split is None:
                return made_whole(as_spread(leaf))
            if split_of(leaf) == split:
                return leaf
            form = torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device="meta")
            return split.dtensor(own_part(split, as_spread(leaf)), form)

        params, opt_state = self._map(place, state)
        return evolve(state, params=FrozenDict(params), opt_state=opt_state)

    def check(self, state: TrainState) -> None:
        params, entries = self._map(lambda leaf, split: split_of(leaf) != split, state)
        found = [*nest.named_leaves(params, "params"), *nest.named_leaves(entries, "opt_state")]
        if wrong := [name for name, is_wrong in found if is_wrong]:
            raise ValueError(
                f"The state is not split among the ranks as this step needs it: see "
                f"{listing(wrong, 3)}. step.init(state=state), on every rank, splits it anew."
            )

    def for_transforms(self, state: TrainState) -> TrainState:
        """The state with a `Spread` for each leaf that ranks share the work on."""
        if not self.splits:
            return state
        params = self.spread({k: as_spread(p) for k, p in state.params.items()})
        opt_state = nest.map_tensors(as_spread, state.opt_state)
        return evolve(state, params=FrozenDict(params), opt_state=opt_state)

    def spread(self, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Whole parameters or gradients as transforms take them. A `Spread` stays as it is."""

        def one(name: str, p: Tensor) -> Tensor:
            if (split := self.splits.get(name)) is None or isinstance(p, Spread):
                return p
            if name in self.split_params:  # Of a head, other ranks have only a placeholder.
                return from_part(split, split.take(p), p.shape[0])
            return from_whole(split, p)

        return {name: one(name, p) for name, p in params.items()}

    def _map(self, function: Any, state: TrainState) -> tuple[dict[str, Any], Any]:
        """`params` and `opt_state`, with `function` of each leaf and the split that it is due."""
        params = {
            name: function(p, self.splits[name] if name in self.split_params else None)
            for name, p in state.params.items()
        }
        return params, self._map_entries(function, state.opt_state, state.params)

    def _map_entries(
        self, function: Any, node: Any, params: Mapping[str, Tensor], name: str | None = None
    ) -> Any:
        if isinstance(node, Tensor):
            has_its_rows = name is not None and node.shape[:1] == params[name].shape[:1]
            return function(node, self.splits[name] if name and has_its_rows else None)
        if (items := nest.children(node)) is None:
            return node
        new = {
            key: self._map_entries(function, child, params, key if key in self.splits else name)
            for key, child in items.items()
        }
        return nest.rebuild(node, new)


def for_the_model(state: TrainState) -> TrainState:
    """The state with whole parameters, and with zeros for the heads of other ranks."""
    if not any(map(is_dtensor, state.params.values())):
        return state
    heads = {k: p for k, p in state.params.items() if isinstance(split_of(p), Owners)}
    params = unshard({name: p for name, p in state.params.items() if name not in heads})
    for name, head in heads.items():
        part = local_part(head)
        params[name] = part if len(part) else part.new_zeros(()).expand(head.shape)
    return evolve(state, params=FrozenDict({name: params[name] for name in state.params}))


def settled(new: TrainState, like: TrainState) -> TrainState:
    """What transforms made of `for_transforms(like)`, with each leaf split as it was."""
    fields = fields_of(new)
    leaves, structure = tree.flatten([fields.pop("params"), fields.pop("opt_state")])
    pairs = list(zip(leaves, tree.leaves([like.params, like.opt_state]), strict=True))
    wholes, fields = made_whole(([x for x, old in pairs if not is_dtensor(old)], fields))
    remaining = iter(wholes)

    def one(leaf: Tensor, old: Tensor) -> Tensor:
        if (split := split_of(old)) is None:
            return laid_out(next(remaining), old)
        return with_local_part(old, laid_out(own_part(split, leaf), local_part(old)))

    params, opt_state = tree.unflatten(structure, [one(*pair) for pair in pairs])
    return from_fields({**fields, "params": params, "opt_state": opt_state})
