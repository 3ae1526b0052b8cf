"""Finding the tensor dimension of a mesh, and the data dimensions beside it."""

from typing import Any, NamedTuple

import torch.distributed as dist

from fstep.core.internals import is_dtensor
from fstep.distributed.collectives import Group
from fstep.distributed.sharding import TENSOR, ranks_of
from fstep.parallel.mesh import require_mesh
from fstep.step.model.binding import Binding


class Meshes(NamedTuple):
    """Two views of a mesh with a tensor dimension.

    Attributes:
        data: The ranks that hold the same parts of the weights as this one, and have other batches.
        leaves: All ranks, as a `TensorSharding` needs them.
    """

    data: Any
    leaves: Any


def split_dimensions(binding: Binding) -> dict[str, int | None]:
    """For each `DTensor` of the model, the dimension along which it is split, if any."""
    params, frozen, buffers = binding.weights
    if name := next((name for name, x in buffers.items() if is_dtensor(x)), None):
        raise TypeError(f"The buffer {name} is a DTensor, which only a parameter may be.")
    found = {}
    for name, p in (params | frozen).items():
        if not is_dtensor(p):
            continue
        first, *others = p.placements  # type: ignore[attr-defined]
        if others or not (first.is_replicate() or type(first).__name__ == "Shard"):
            raise TypeError(
                f"{name} is a DTensor with the placements {(first, *others)}. Give the plain "
                "model, or one from parallelize_module, and choose the rest with shard=..."
            )
        found[name] = first.dim % p.ndim if first.is_shard() else None
    return found


def meshes_for(mesh: Any, binding: Binding) -> Meshes:
    """Collective, the first time that a mesh is used."""
    require_mesh(mesh, most_dimensions=3)
    weights = binding.weights.params | binding.weights.frozen
    used = {ranks_of(p.device_mesh): p for p in weights.values() if is_dtensor(p)}  # type: ignore[attr-defined]
    along = [tuple(dist.get_process_group_ranks(group)) for group in mesh.get_all_groups()]
    if len(used) > 1 or (ranks := next(iter(used))) not in along:
        raise ValueError(
            f"The model is split among the ranks {' and '.join(map(str, used))}, which is not one "
            'dimension of the mesh. Call parallelize_module(model, mesh["tp"], plan), and give '
            "the step that same `mesh`."
        )
    if any("FSDP" in type(module).__name__ for module in binding.model.modules()):
        raise TypeError("The model is under fully_shard. Give the plain one, and shard='params'.")
    known = vars(mesh).setdefault("fstep_meshes", {})
    if (dim := len(along) - 1 - along[::-1].index(ranks)) not in known:
        known[dim] = _meshes(mesh, dim)
    return known[dim]


def _meshes(mesh: Any, dim: int) -> Meshes:
    kind, new = mesh.device_type, dist.device_mesh.DeviceMesh
    if mesh.ndim == 1:
        return _meshes(new(kind, mesh.mesh[None], mesh_dim_names=("data", "tensor")), 1)
    *replicas, shards = others = [each for each in range(mesh.ndim) if each != dim]
    order, names = [*replicas, dim, shards], mesh.mesh_dim_names
    leaves = new.from_group(
        [mesh.get_group(each) for each in order],
        kind,
        mesh.mesh.permute(order).contiguous(),
        mesh_dim_names=tuple(TENSOR if each == dim else names[each] for each in order),
    )
    data = mesh[tuple(names[each] for each in others)]
    if replicas:
        group, _ = dist.new_subgroups_by_enumeration(mesh.mesh.movedim(dim, 0).flatten(1).tolist())
    else:
        group = data.get_group()
    data.fstep_group = Group.of(group)
    for each in (data, leaves):
        ranks_of(each)
    return Meshes(data, leaves)
