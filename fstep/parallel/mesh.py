"""The strategy of an evaluation step on a mesh, on which that of a training step builds."""

from typing import Any

import torch
import torch.distributed as dist

from fstep.core import TrainState, describe, evolve, nest
from fstep.core.history import keeps_history
from fstep.core.internals import is_dtensor
from fstep.distributed.collectives import Group, current_token
from fstep.distributed.sharding import default_group, ranks_of
from fstep.distributed.world import world
from fstep.parallel.metric_rows import MetricRows
from fstep.step.grad.empty_batches import dummy_batch, with_zero_weight
from fstep.step.grad.losses import LossFunction, LossOutput
from fstep.step.grad.tasks import Tasks
from fstep.step.model.binding import Binding
from fstep.step.strategy import Forward, Strategy


class MeshStrategy(Strategy):
    """The strategy in which each rank runs the loss on its own batch, and all get all metrics."""

    is_collective = True

    def __init__(self, mesh: Any, binding: Binding, loss_fn: LossFunction) -> None:
        _check_mesh(mesh, binding)
        self.mesh, self.binding = mesh, binding
        self.group = _group_beside_tensors(mesh) or default_group()
        super().__init__(loss_fn, self.group.position)
        self.rows = MetricRows(self.group.size, world() if isinstance(loss_fn, Tasks) else None)

    def exchange(self, tensors: Any, what: str) -> list[Any]:
        by_rank = world().exchange(nest.map_tensors(lambda x: x.cpu(), tensors), what)
        return nest.map_tensors(lambda x: x.to(self.mesh.device_type), by_rank)

    def device(self) -> torch.device:
        kind = self.mesh.device_type
        if kind == "cpu":
            return torch.device(kind)
        return torch.device(kind, torch.accelerator.current_device_index())

    def check(self, state: TrainState, needed: Any) -> None:
        if keeps_history():
            raise ValueError(
                "A step with a mesh cannot run under torch.func's transforms, in a sweep or in "
                "a loss, since its collectives have no rules for them. Use step.replace(mesh=None)."
            )

    def forward(
        self, forward: Forward, model: Any, state: TrainState, batch: Any, examples: int
    ) -> tuple[LossOutput, Any]:
        if examples != 0:
            return forward(model, state, batch, examples)
        dummy_state = evolve(state, carry=dummy_batch(state.carry))
        output, _ = forward(model, dummy_state, dummy_batch(batch), examples)
        return with_zero_weight(output), state.carry

    def mask(self, output: LossOutput, examples: int) -> LossOutput:
        return with_zero_weight(output) if examples == 0 else output

    def reduce_output(self, state: TrainState, output: LossOutput) -> LossOutput:
        row = self.rows.row(output, output.examples, state)
        return self.rows.merged(output, current_token(row).gather(row, self.group))


def require_mesh(mesh: Any, *, most_dimensions: int) -> None:
    """Raise unless it is a mesh of all ranks."""
    if not isinstance(mesh, dist.device_mesh.DeviceMesh):
        raise TypeError(
            f"mesh must be a torch DeviceMesh, not {describe(mesh)}. Make one with "
            'torch.distributed.init_device_mesh("cuda", (world_size,)).'
        )
    if mesh.ndim > most_dimensions or ranks_of(mesh) != tuple(range(dist.get_world_size())):
        raise ValueError(
            "The mesh must hold every rank, in order, in one dimension or in two: (replicas, "
            "shards). A model from parallelize_module adds a third. This one is "
            f"{mesh.mesh.tolist()}, among {dist.get_world_size()} ranks."
        )


def _group_beside_tensors(mesh: Any) -> Group | None:
    """The ranks of a mesh that is the data dimensions of a larger one."""
    return getattr(mesh, "fstep_group", None)


def _check_mesh(mesh: Any, binding: Binding) -> None:
    if _group_beside_tensors(mesh) is None:
        require_mesh(mesh, most_dimensions=2)
    for name, p in (binding.weights.params | binding.weights.frozen).items():
        if is_dtensor(p):
            raise TypeError(f"{name} is a DTensor. Give the plain model, and choose with shard=...")
        if p.device.type not in (mesh.device_type, "meta"):
            raise ValueError(
                f"{name} is on {p.device}, but the mesh is of {mesh.device_type} devices. Move "
                "the model before making the step."
            )
    if world().size != dist.get_world_size():
        raise ValueError("A step with a mesh works with all ranks, so make it outside alone().")
