"""Which rank holds which rows of a leaf. In a state, such a leaf is a `DTensor`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fstep.core.internals import (
    dtensor_from_parts,
    dtensor_parts,
    dtensor_spec,
    is_dtensor,
    outside_dispatch_modes,
)
from fstep.distributed.buckets import broadcasts, in_buckets, stacks, sums
from fstep.distributed.collectives import EffectToken, Group

Index = tuple[slice, ...]

TENSOR = "fstep.tensor"  # The name of the tensor dimension, in the mesh of a leaf that it splits.


def default_group() -> Group:
    return Group.of(dist.group.WORLD)


@dataclass(frozen=True)
class Sharding:
    """A division of a leaf's rows among ranks. Each holds a stretch, which may be empty."""

    mesh: Any

    dim = 0  # The dimension of the leaf that is divided first.

    @property
    def group(self) -> Group:
        """Ranks that together hold every row."""
        raise NotImplementedError

    def rows(self, length: int, position: int | None = None) -> range:
        """The rows of the rank at this position in `group`, by default of this one."""
        raise NotImplementedError

    def sources(self, length: int) -> range:
        """The positions in `group` that between them hold each row once."""
        raise NotImplementedError

    def reduce(
        self, token: EffectToken, wholes: Sequence[Tensor], exact: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        """This rank's rows of each tensor's sum, and after them all of each sum in `exact`."""
        raise NotImplementedError

    def gather(
        self, token: EffectToken, parts: Sequence[Tensor], lengths: Sequence[int]
    ) -> list[Tensor]:
        """The whole of each tensor from this rank's rows. They may share memory."""
        raise NotImplementedError

    def placements(self) -> list[Any]:
        from torch.distributed.tensor import Replicate

        return [Replicate()] * self.mesh.ndim

    def index(self, shape: Sequence[int]) -> Index:
        """Where this rank's part lies in a leaf of this shape."""
        rows = self.rows(shape[0])
        return (slice(rows.start, rows.stop),)

    def take(self, whole: Tensor) -> Tensor:
        """This rank's part, as a view."""
        index = self.index(whole.shape)
        return whole if index == (slice(0, whole.shape[0]),) else whole[index]

    def read(self, read: Callable[[Index], Tensor], like: Tensor) -> Tensor:
        """The leaf with the form of `like`, from `read` of the index of this rank's part."""
        part, form = read(self.index(like.shape)), form_of(like)
        return self.dtensor(torch.empty_like(self.take(form), device=part.device).copy_(part), like)

    def dtensor(self, part: Tensor, like: Tensor) -> Tensor:
        """The leaf with the form of `like`, of which this rank has `part`."""
        return dtensor_from_parts(part, dtensor_spec(self.mesh, self.placements(), like))


class RowSharding(Sharding):
    """The sharding in which the mesh's last dimension divides the rows as `torch.chunk` does."""

    @property
    def group(self) -> Group:
        return Group.of(self.mesh.get_group(self.mesh.ndim - 1))

    @property
    def replicas(self) -> Group | None:
        """The ranks that hold the same rows as this one, if the mesh has a dimension for them."""
        return Group.of(self.mesh.get_group(0)) if self.mesh.ndim > 1 else None

    def rows(self, length: int, position: int | None = None) -> range:
        most = self._most(length)
        start = most * (self.group.position if position is None else position)
        return range(min(start, length), min(start + most, length))

    def sources(self, length: int) -> range:
        return range(-(-length // self._most(length)))

    def reduce(
        self, token: EffectToken, wholes: Sequence[Tensor], exact: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        # Each rank's sum has its own order, so only what is exact can be repeated in every row.
        group = self.group

        def collective(bucket: Tensor) -> Tensor:
            piece = token.scatter_sums(bucket, group)
            return piece if self.replicas is None else token.sum(piece, self.replicas)

        even = [padded(whole, self._most(whole.shape[0]) * group.size) for whole in wholes]
        pieces = [piece.reshape(group.size, -1) for piece in even]
        pieces += [piece.reshape(-1).expand(group.size, -1) for piece in exact]
        flat = iter(in_buckets(collective, pieces))
        parts = [_first(next(flat).view(-1, *w.shape[1:]), len(self.rows(len(w)))) for w in wholes]
        return parts + [next(flat).view(piece.shape) for piece in exact]

    def gather(
        self, token: EffectToken, parts: Sequence[Tensor], lengths: Sequence[int]
    ) -> list[Tensor]:
        even = [padded(piece, self._most(n)) for piece, n in zip(parts, lengths, strict=True)]
        stacked = stacks(token, even, self.group)
        return [_first(piece.flatten(0, 1), n) for piece, n in zip(stacked, lengths, strict=True)]

    def placements(self) -> list[Any]:
        from torch.distributed.tensor import Shard

        return [*super().placements()[:-1], Shard(0)]

    def _most(self, length: int) -> int:
        return -(-length // self.mesh.size(self.mesh.ndim - 1))


class SubmeshSharding(Sharding):
    """The sharding in which the ranks of a smaller mesh hold all the rows, and the others none."""

    @property
    def group(self) -> Group:
        return default_group()

    @property
    def ranks(self) -> tuple[int, ...]:
        return ranks_of(self.mesh)

    def rows(self, length: int, position: int | None = None) -> range:
        return range(length * ((dist.get_rank() if position is None else position) in self.ranks))

    def sources(self, length: int) -> range:
        return range(self.ranks[0], self.ranks[0] + 1)

    def reduce(
        self, token: EffectToken, wholes: Sequence[Tensor], exact: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        if dist.get_rank() not in self.ranks:
            return [self.take(whole) for whole in wholes]
        return sums(token, wholes, Group.of(self.mesh.get_group()))

    def gather(
        self, token: EffectToken, parts: Sequence[Tensor], lengths: Sequence[int]
    ) -> list[Tensor]:
        wholes = [padded(piece, n) for piece, n in zip(parts, lengths, strict=True)]
        return broadcasts(token, wholes, self.group, self.ranks[0])


@dataclass(frozen=True)
class DimSharding(RowSharding):
    """The sharding in which the ranks of a tensor dimension divide `dim` as `torch.chunk` does."""

    dim: int = 0

    @property
    def group(self) -> Group:
        return Group.of(self.mesh.get_group(TENSOR))

    def index(self, shape: Sequence[int]) -> Index:
        held = self.rows(shape[self.dim])
        return (*[slice(None)] * self.dim, slice(held.start, held.stop))

    def gather(
        self, token: EffectToken, parts: Sequence[Tensor], lengths: Sequence[int]
    ) -> list[Tensor]:
        wholes = super().gather(token, [part.movedim(self.dim, 0) for part in parts], lengths)
        return [whole.movedim(0, self.dim) for whole in wholes]

    def _most(self, length: int) -> int:
        return -(-length // self.group.size)


@dataclass(frozen=True)
class TensorSharding(Sharding):
    """The sharding of such a leaf in a state. Its mesh has the tensor dimension just before the one
    for data that `shard=` uses, since a `DTensor` is divided in the order of its mesh.

    Attributes:
        dim: The dimension of the leaf that the tensor dimension divides.
        has_rows: Whether the rows of each of those parts are divided again.
    """

    dim: int = 0
    has_rows: bool = False

    @property
    def outer(self) -> DimSharding:
        return DimSharding(self.mesh, self.dim)

    @property
    def inner(self) -> RowSharding | None:
        return RowSharding(self.mesh) if self.has_rows else None

    def index(self, shape: Sequence[int]) -> Index:
        rows = self.rows(shape[0])
        return (slice(rows.start, rows.stop), *self.outer.index(shape)[1:])

    def rows(self, length: int, position: int | None = None) -> range:
        rows = range(length) if self.dim else self.outer.rows(length)
        if self.inner is None:
            return rows
        own = self.inner.rows(len(rows))
        return rows[own.start : own.stop]

    def placements(self) -> list[Any]:
        from torch.distributed.tensor import Shard

        *replicas, _, last = super().placements()
        return [*replicas, Shard(self.dim), Shard(0) if self.has_rows else last]


def ranks_of(mesh: Any) -> tuple[int, ...]:
    """The ranks of a mesh. They are remembered on it, since a trace could not read its tensor."""
    if "fstep_ranks" not in vars(mesh):
        mesh.fstep_ranks = tuple(mesh.mesh.flatten().tolist())
    return mesh.fstep_ranks


def sharding_of(leaf: Any) -> Sharding | None:
    """The sharding of a leaf, or `None` if every rank holds it whole."""
    if not is_dtensor(leaf):
        return None
    if TENSOR in (names := leaf.device_mesh.mesh_dim_names or ()):
        of_tensor, of_data = leaf.placements[names.index(TENSOR) :]
        if of_tensor.is_shard() and not any(each.is_partial() for each in leaf.placements):
            return TensorSharding(leaf.device_mesh, of_tensor.dim, of_data.is_shard())
    is_sharded = any(placement.is_shard() for placement in leaf.placements)
    sharding = (RowSharding if is_sharded else SubmeshSharding)(leaf.device_mesh)
    if list(leaf.placements) != sharding.placements():
        raise ValueError(
            f"A state's DTensor is split along dimension 0 over the mesh's last dimension, but "
            f"this one has the placements {leaf.placements}. Put its `.full_tensor()` into the "
            "state, and let `step.init(state=state)` split it."
        )
    return sharding


def local_part(leaf: Tensor) -> Tensor:
    """What this rank holds of a leaf of any kind."""
    if not is_dtensor(leaf):
        return leaf
    part = dtensor_parts(leaf)[0]
    # DTensor's own operations leave an empty vector on a rank outside the mesh.
    return part if part.ndim == leaf.ndim else part.reshape(0, *leaf.shape[1:])


def with_local_part(leaf: Tensor, part: Tensor) -> Tensor:
    """A leaf that is split as this one is, with other values."""
    return dtensor_from_parts(part, dtensor_parts(leaf)[1]) if is_dtensor(leaf) else part


def form_of(tensor: Tensor) -> Tensor:
    """A tensor of the same shape, strides and dtype on the meta device, which no trace records."""
    with outside_dispatch_modes():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def padded(tensor: Tensor, rows: int) -> Tensor:
    """The tensor with rows of zeros added, up to so many."""
    missing = rows - tensor.shape[0]
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor


def _first(tensor: Tensor, rows: int) -> Tensor:
    return tensor if tensor.shape[0] == rows else tensor[:rows]
