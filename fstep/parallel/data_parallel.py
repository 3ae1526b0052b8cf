"""The strategy of a training step on a mesh: replicated or sharded data parallelism."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fstep.core import Flow, TrainState, evolve
from fstep.core.internals import time_limit
from fstep.distributed.collectives import Group, current_token
from fstep.distributed.sharded_tensor import deferred_reductions, full_tensors
from fstep.distributed.sharding import (
    RowSharding,
    Sharding,
    SubmeshSharding,
    default_group,
    ranks_of,
)
from fstep.parallel import agreement
from fstep.parallel.block_exchange import BlockExchange, BlockPlan
from fstep.parallel.mesh import MeshStrategy
from fstep.parallel.placement import Placement, for_the_model, reshard_like
from fstep.parallel.reduction import Reducer, total_weight, weight_of_rank
from fstep.parallel.sync_batch_norm import layers_to_sync, synchronize
from fstep.step.exchange import Exchange
from fstep.step.grad.losses import LossOutput
from fstep.step.grad.result import GradResult
from fstep.step.grad.tasks import Tasks
from fstep.step.model.binding import Weights
from fstep.step.stages import Metrics
from fstep.step.strategy import Apply, Forward, Read
from fstep.step.train import Step


class DataParallel(MeshStrategy):
    """The strategy in which each rank takes the gradients of its own batch, and all apply the mean.

    Every rank must construct it, since it may make process groups.
    """

    def __init__(self, step: Step) -> None:
        super().__init__(step.mesh, step.binding, step.loss_fn)
        _refuse_max_norm(step.binding.model)
        self._peers = self.group  # The ranks that have the same loss as this one.
        has_tasks, heads = isinstance(step.loss_fn, Tasks), {}
        if isinstance(step.loss_fn, Tasks) and self.group.size > 1:
            if step.gradients is not None:
                raise ValueError("Under a mesh, Tasks cannot be combined with `gradients=`.")
            heads = self._divide(step.loss_fn)
        self._placement = _placement_for(step, heads)
        users = {name: ranks_of(mesh) for name, mesh in heads.items()}
        self._reducer = Reducer(step, self.group, self.rows, users)
        self._norms = layers_to_sync(step.binding.model, every=step.sync_batch_norm)
        self.syncs_batch_norm = bool(self._norms)
        self.needs_counts = self.syncs_batch_norm or has_tasks
        self._reduces_in_update = step.gradients is None
        self._has_custom_transform = agreement.has_custom_transform(step.transform)
        # These have collectives of their own within a pass, or look at whole gradients.
        is_in_one_piece = self.needs_counts or step.gradients is not None
        self._plan = None if is_in_one_piece else self._plan_for(step)
        self.in_lockstep = self.syncs_batch_norm or bool(self._plan and self._plan.gathers)

    def _plan_for(self, step: Step) -> BlockPlan | None:
        """How the large weights and their gradients travel, while the model runs."""
        shardings, rows = self._placement.shardings, RowSharding(self.mesh)
        if names := {name for name, sharding in shardings.items() if sharding == rows}:
            gathers = step.shard == "params"
            names = names if gathers else names & set(step.trained)
            return BlockPlan.of(self.binding, names, set(step.trained), rows, gathers=gathers)
        names = set(step.trained) - shardings.keys()
        plan = BlockPlan.of(self.binding, names, names, self.group, gathers=False)
        if plan is None or self.group != default_group():
            return plan
        return replace(plan, route=plan.route._replace(replicas=_second_group(self.mesh)))

    def _divide(self, tasks: Tasks) -> dict[str, Any]:
        """Take this rank's tasks. Returns the mesh of the ranks that use each weight of a head."""
        self.loss_fn = tasks.on_rank(self.rank)
        owners = tasks.owners(self.binding.weights, self.group.size)
        meshes = {ranks: _submesh(self.mesh, ranks) for ranks in tasks.groups(self.group.size)}
        local = next(mesh for ranks, mesh in meshes.items() if self.rank in ranks)
        self._peers = self.group if local is self.mesh else Group.of(local.get_group())
        return {name: meshes[ranks] for name, ranks in owners.items()}

    def check_ranks(self, step: Step) -> None:
        agreement.require_same_steps(step)

    def broadcast(self, weights: Weights, seed: int) -> tuple[Weights, int]:
        return agreement.broadcast_weights(weights, seed, self.group)

    def load(self, name: str, like: Tensor, read: Read) -> Tensor:
        sharding = self._placement.of_weight(name)
        return read(()) if sharding is None else sharding.read(read, like)

    def place(self, state: TrainState) -> TrainState:
        return self._placement.placed(state)

    def init_opt_state(self, init: Callable[[TrainState], Any], state: TrainState) -> TrainState:
        with deferred_reductions():
            entries = init(self._placement.for_transforms(state))
            return self.place(evolve(state, opt_state=state.opt_state | entries))

    def check(self, state: TrainState, needed: Any) -> None:
        super().check(state, needed)
        self._placement.check(state)

    def gather_params(self, state: TrainState) -> TrainState:
        return for_the_model(state, but=self._plan.gathered if self._plan else ())

    def begin_pass(
        self, state: TrainState, *, is_microbatch: bool = False, may_defer: bool = False
    ) -> Exchange:
        if self._plan is None or (may_defer and not self._plan.gathers):
            return Exchange()  # Where the gradients fit, they are sent once for all microbatches.
        return BlockExchange(self._plan, state, None if is_microbatch else self.group)

    def after_microbatches(self, state: TrainState, result: GradResult) -> GradResult:
        if self._plan is None:
            return result
        if self._plan.gathers:
            if result.reduced and not result.is_share:
                total = total_weight(weight_of_rank(result.output, is_share=False), self.group)
                for grad in result.reduced.values():
                    grad.div_(total)
            return result
        exchange, grads = self.begin_pass(state), dict(result.grads)
        exchange.weigh(result.output, result.is_share, lambda factor: factor)
        exchange.begin_backward(grads)
        for name in filter(grads.__contains__, list(exchange.takes)[::-1]):
            exchange.give(name, grads.pop(name))
        return replace(result, grads=grads, reduced=exchange.end_backward())

    def forward(
        self, forward: Forward, model: Any, state: TrainState, batch: Any, examples: int
    ) -> tuple[LossOutput, Any]:
        token = current_token(state.applied)
        synchronize(self._norms, token, self._peers, is_absent=bool(examples == 0))
        return super().forward(forward, model, state, batch, examples)

    def sum_counts(self, counts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        names = sorted(counts)
        local = torch.stack([counts[name].double() for name in names])
        mark = zlib.crc32(repr(names).encode())
        marks = local.new_full((32 - len(names) % 32,), mark)  # Unequal lengths would crash gloo.
        token = current_token(local)
        sums = token.sum(torch.cat([local, marks]), self._peers)
        token.require(sums[-1] == mark * self._peers.size, _OTHER_TERMS)
        return {name: sums[index].to(counts[name].dtype) for index, name in enumerate(names)}

    def reduce(self, state: TrainState, result: GradResult) -> GradResult:
        return self._reducer.reduce(state, result, {})

    def update(
        self, apply: Apply, state: TrainState, result: GradResult
    ) -> tuple[TrainState, Metrics]:
        placement = self._placement
        with deferred_reductions():
            if self._reduces_in_update:
                result = self._reducer.reduce(state, result, placement.shardings)
            grads, params = placement.sharded(result.grads), placement.sharded(result.params)
            result = replace(result, grads=grads, params=params)
            new, metrics = apply(placement.for_transforms(state), result)
            return reshard_like(new, like=state), full_tensors(metrics)

    def agree(self, flow: Flow, *, is_guarded: bool) -> Flow:
        may_differ = self._has_custom_transform or (is_guarded and flow.carry is not None)
        return agreement.unanimous(flow, self.group) if may_differ else flow


_OTHER_TERMS = (
    "The ranks' losses have different terms. Return the same ones on every rank, and for a term "
    "that a batch lacks, fstep.Mean(total=0.0, count=0)."
)


def _placement_for(step: Step, heads: Mapping[str, Any]) -> Placement:
    shardings: dict[str, Sharding] = {}
    shards = step.mesh.size(step.mesh.ndim - 1)
    params, frozen, _ = step.binding.weights
    plain = {k: p for k, p in frozen.items() if step.shard == "params" and _is_plain(p)}
    for name, p in (params | plain).items():
        if p.ndim and p.numel() and name in heads and name in params:
            shardings[name] = SubmeshSharding(heads[name])
        elif p.ndim and p.numel() and step.shard and p.shape[0] >= shards > 1:
            shardings[name] = RowSharding(step.mesh)
    return Placement(shardings, {k for k in shardings if step.shard == "params" or k in heads})


def _is_plain(weight: Tensor) -> bool:
    """The rows of a sparse tensor or a subclass, such as a quantized one, are not a tensor's."""
    return type(weight) in (Tensor, nn.Parameter) and weight.layout is torch.strided


def _submesh(mesh: Any, ranks: tuple[int, ...]) -> Any:
    """Remembered on the mesh, since making a process group is collective."""
    known = vars(mesh).setdefault("fstep_submeshes", {})
    if ranks not in known and ranks != ranks_of(mesh):
        known[ranks] = dist.device_mesh.DeviceMesh(mesh.device_type, list(ranks))
        ranks_of(known[ranks])
    return known.get(ranks, mesh)


def _second_group(mesh: Any) -> Group:
    """All ranks again, for gradients that must not meet the loss's own collectives."""
    if "fstep_second_group" not in vars(mesh):
        mesh.fstep_second_group = Group.of(dist.new_group(timeout=time_limit(dist.group.WORLD)))
    return mesh.fstep_second_group


def _refuse_max_norm(model: Any) -> None:
    for name, module in model.named_modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise ValueError(
                f"{name or 'The model'} has max_norm, and so rewrites the rows that a batch looks "
                "up. Each rank would end with other weights. Renormalize in a transform instead."
            )
