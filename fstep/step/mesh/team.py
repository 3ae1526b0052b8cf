"""How the ranks of a mesh divide a step's work."""

from collections.abc import Mapping
from typing import Any, Literal, Protocol

import torch.distributed as dist
from torch import nn

from fstep.core.internals import is_dtensor
from fstep.core.messages import describe
from fstep.distributed.collectives import Group
from fstep.distributed.splits import Owners, Shards, Split, everyone, ranks_of
from fstep.distributed.world import world
from fstep.step.binding import Binding
from fstep.step.mesh.peers import Peers
from fstep.step.mesh.placement import Placement
from fstep.step.mesh.reports import Table
from fstep.step.mesh.sync_norm import layers_to_sync
from fstep.step.tasks import Tasks

Shard = Literal["optimizer", "params"] | None
BufferPolicy = Literal["mean", "first"]


class Options(Protocol):
    """Those of `make_step` that bear on it."""

    binding: Binding
    gradients: Any
    mesh: Any
    shard: Shard
    sync_batch_norm: bool
    buffers: BufferPolicy

    @property
    def loss_fn(self) -> Any: ...


class Team:
    """Making one is collective where tasks have ranks of their own.

    Attributes:
        loss_fn: This rank's.
        owners: For each parameter and buffer of a head, the ranks that use it.
    """

    def __init__(self, step: Options) -> None:
        mesh, binding, loss_fn, shard = step.mesh, step.binding, step.loss_fn, step.shard
        check_mesh(mesh, binding)
        _refuse_max_norm(binding.model)
        self.mesh, self.binding, self.buffers = mesh, binding, step.buffers
        self.group = everyone()
        self.rank, self.size = self.group.position, self.group.size
        has_tasks = isinstance(loss_fn, Tasks)
        self.loss_fn, self.table = loss_fn, table_for(loss_fn)
        self.owners: Mapping[str, tuple[int, ...]] = {}
        meshes, peers = {}, self.group
        if has_tasks and self.size > 1:
            if step.gradients is not None:
                raise ValueError("Under a mesh, Tasks cannot be combined with `gradients=`.")
            self.loss_fn = loss_fn.on_rank(self.rank)
            self.owners = loss_fn.owners(binding.own, self.size)
            meshes = {ranks: _submesh(mesh, ranks) for ranks in loss_fn.groups(self.size)}
            own = next(own for ranks, own in meshes.items() if self.rank in ranks)
            peers = peers if own is mesh else Group.of(own.get_group())
        norms = layers_to_sync(binding.model, every=step.sync_batch_norm)
        self.peers = Peers(self.rank, peers, norms, has_tasks)

        splits: dict[str, Split] = {}
        for name, p in binding.own.params.items():
            if p.ndim and p.numel() and name in self.owners:
                splits[name] = Owners(meshes[self.owners[name]])
            elif p.ndim and p.numel() and shard and p.shape[0] >= mesh.size(mesh.ndim - 1) > 1:
                splits[name] = Shards(mesh)
        split_params = {name for name in splits if shard == "params" or name in self.owners}
        self.placement = Placement(splits, split_params)

    def ranks_using(self, name: str) -> tuple[int, ...]:
        return self.owners.get(name) or ranks_of(self.mesh)


def table_for(loss_fn: Any) -> Table:
    return Table(dist.get_world_size(), world() if isinstance(loss_fn, Tasks) else None)


def check_options(shard: Any, buffers: Any) -> None:
    if shard not in (None, "optimizer", "params"):
        raise ValueError(f'shard must be None, "optimizer" or "params", not {shard!r}.')
    if buffers not in ("mean", "first"):
        raise ValueError(f'buffers must be "mean" or "first", not {buffers!r}.')


def check_mesh(mesh: Any, binding: Binding) -> None:
    if not isinstance(mesh, dist.device_mesh.DeviceMesh):
        raise TypeError(
            f"mesh must be a torch DeviceMesh, not {describe(mesh)}. Make one with "
            'torch.distributed.init_device_mesh("cuda", (world_size,)).'
        )
    if mesh.ndim > 2 or ranks_of(mesh) != tuple(range(dist.get_world_size())):
        raise ValueError(
            "The mesh must hold every rank, in order, in one dimension or in two: (replicas, "
            f"shards). This one is {mesh.mesh.tolist()}, among {dist.get_world_size()} ranks."
        )
    for name, p in (binding.own.params | binding.own.frozen).items():
        if is_dtensor(p):
            raise TypeError(f"{name} is a DTensor. Give the plain model, and choose with shard=...")
        if p.device.type not in (mesh.device_type, "meta"):
            raise ValueError(
                f"{name} is on {p.device}, but the mesh is of {mesh.device_type} devices. Move "
                "the model before making the step."
            )
    if world().size != dist.get_world_size():
        raise ValueError("A step with a mesh works with all ranks, so make it outside alone().")


def _submesh(mesh: Any, ranks: tuple[int, ...]) -> Any:
    """Remembered on the mesh, since making a process group is collective."""
    known = vars(mesh).setdefault("fstep_submeshes", {})
    if ranks not in known and ranks != ranks_of(mesh):
        known[ranks] = dist.device_mesh.DeviceMesh(mesh.device_type, list(ranks))
        ranks_of(known[ranks])
    return known.get(ranks, mesh)


def _refuse_max_norm(model: Any) -> None:
    for name, module in model.named_modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise ValueError(
                f"{name or 'The model'} has max_norm, and so rewrites the rows that a batch looks "
                "up. Each rank would end with other weights. Renormalize in a transform instead."
            )
