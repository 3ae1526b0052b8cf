"""The three forms of a state under tensor parallelism.

Between steps, a split leaf is a `DTensor` over all ranks. To the data dimensions, this rank's part
is the whole leaf of a smaller model. To transforms, it is a part of a `ShardedTensor`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from fstep.core import TrainState, evolve, tree
from fstep.core.internals import is_dtensor, outside_dispatch_modes
from fstep.distributed.gather import unshard
from fstep.distributed.sharded_tensor import from_part, local_rows
from fstep.distributed.sharding import (
    DimSharding,
    RowSharding,
    TensorSharding,
    form_of,
    local_part,
    sharding_of,
)
from fstep.parallel.tensor_mesh import Meshes

_FIELDS = "params", "frozen", "opt_state"


class Split(NamedTuple):
    """How the tensor dimension divides a leaf, and the whole leaf on the meta device."""

    sharding: DimSharding
    whole: Tensor

    def wrapped(self, part: Tensor) -> Tensor:
        return from_part(self.sharding, part, self.whole.shape[self.sharding.dim])

    def unwrapped(self, tensor: Tensor) -> Tensor:
        return local_rows(self.sharding, tensor)


Splits = Mapping[tuple[Any, ...], Split]


@dataclass(frozen=True, eq=False)
class TensorLeaves:
    """The conversions among those forms.

    Attributes:
        weights: The split of each weight that has one, by its name.
    """

    meshes: Meshes
    weights: Mapping[str, Split]

    def splits(self, state: TrainState) -> Splits:
        """By path. An entry of `opt_state` is split as its parameter is, if it has that shape."""
        found = {}

        def note(path: tuple[Any, ...], leaf: Tensor) -> None:
            name = next((key for key in reversed(path) if key in self.weights), None)
            if name is not None and leaf.shape == (split := self.weights[name]).whole.shape:
                found[path] = Split(split.sharding, form_of(leaf))

        tree.map_with_path(note, {field: getattr(state, field) for field in _FIELDS})
        return found

    def local(self, leaf: Tensor) -> Tensor:
        """A leaf of a state, as the data dimensions see it."""
        if not isinstance(sharding := sharding_of(leaf), TensorSharding):
            return leaf
        if not sharding.has_rows:
            return local_part(leaf)
        with outside_dispatch_modes():
            form = sharding.outer.take(form_of(leaf)).contiguous()
        return RowSharding(self.meshes.data).dtensor(local_part(leaf), form)

    def joined(self, split: Split, leaf: Tensor) -> Tensor:
        """The reverse of `local`."""
        sharding = TensorSharding(self.meshes.leaves, split.sharding.dim, is_dtensor(leaf))
        return sharding.dtensor(local_part(leaf), split.whole)

    def is_placed(self, split: Split | None, leaf: Tensor) -> bool:
        """Whether the tensor dimension divides the leaf as it should."""
        sharding = sharding_of(leaf)
        if split is None:
            return sharding is None or sharding == RowSharding(self.meshes.data)
        return isinstance(sharding, TensorSharding) and sharding.outer == split.sharding

    def placed(self, split: Split | None, leaf: Tensor) -> Tensor:
        """`local`, of a leaf that may be split in any way."""
        if self.is_placed(split, leaf):
            return self.local(leaf)
        return unshard(leaf) if split is None else split.unwrapped(unshard(leaf))


def map_leaves(
    function: Callable[[Any, Tensor], Any],
    splits: Splits,
    state: TrainState,
    *,
    every: bool = False,
) -> TrainState:
    """The state with `function(split, leaf)` for each split leaf, or for `every` one."""

    def one(path: tuple[Any, ...], leaf: Tensor) -> Any:
        return function(splits.get(path), leaf) if every or path in splits else leaf

    return evolve(state, **tree.map_with_path(one, {k: getattr(state, k) for k in _FIELDS}))
