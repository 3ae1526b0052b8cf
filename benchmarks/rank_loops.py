"""The step of `loops`, on several ranks."""

from dataclasses import replace
from functools import partial
from itertools import cycle

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fstep
from benchmarks.contenders import Contender
from benchmarks.loops import DECAY, MAX_NORM, Losses, make_step, torch_loop
from benchmarks.slow_link import SlowLink
from benchmarks.workloads import Workload
from fstep.distributed.sharding import local_part

held = {}  # The bytes of this rank's weights, moments and averages, once a step has run.
links: list[SlowLink] = []  # This rank's, if it has one.


def fstep_loop(
    work: Workload, *, shard: str | None, compiled: bool = True, has_mesh: bool = True
) -> Losses:
    mesh = _mesh(work) if has_mesh else None
    step = make_step(work.model, work.lr, work.loss_fn, mesh=mesh, shard=shard)
    state = step.init(donate=True)
    step = fstep.compile(step, donate=True, fullgraph=True) if compiled else step
    _note(fstep.tree.leaves([state.params, state.frozen, state.opt_state]))
    for batch in cycle(work.batches):
        state, metrics = step(state, batch)
        yield metrics["loss"]


def ddp_loop(work: Workload, *, mode: str | None = None) -> Losses:
    _note_module(work.model)
    # Compiled from outside, DDP would leave a model of torch's own modules as it is.
    model = torch.compile(work.model, mode=mode) if mode else work.model
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if links:
        model.register_comm_hook(None, links[0].ddp_hook)
    return torch_loop(replace(work, model=model), fused=True)


def fsdp_loop(work: Workload, *, by_block: bool) -> Losses:
    """As one unit it has the fewest collectives, and by block the least memory."""
    model, mesh = work.model, _mesh(work)
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    for block in getattr(model, "blocks", next(lists, model.children())) if by_block else ():
        if any(True for _ in block.parameters()):
            fully_shard(block, mesh=mesh)
    params = [p for p in fully_shard(model, mesh=mesh).parameters() if p.requires_grad]
    averages = [p.to_local().detach().clone() for p in params]
    optimizer = torch.optim.AdamW(params, lr=work.lr, fused=True)
    _note_module(model)
    for batch in cycle(work.batches):
        optimizer.zero_grad()
        loss = work.loss_fn(model, batch)
        loss.backward()
        if nn.utils.clip_grad_norm_(params, MAX_NORM, foreach=True).full_tensor().isfinite():
            optimizer.step()
            with torch.no_grad():
                torch._foreach_lerp_(averages, [p.to_local() for p in params], 1 - DECAY)
        yield loss.detach()


def _mesh(work: Workload) -> dist.DeviceMesh:
    return init_device_mesh(work.device.type, (dist.get_world_size(),))


def _note_module(model: nn.Module) -> None:
    """A trained weight has two moments and an average."""
    _note([p for p in model.parameters() for _ in range(4 if p.requires_grad else 1)])


def _note(tensors: list[torch.Tensor]) -> None:
    held["bytes"] = sum(local_part(tensor).nbytes for tensor in tensors)


LOOPS = {
    "ddp": Contender(ddp_loop),
    "ddp-compiled": Contender(partial(ddp_loop, mode="default")),
    "fsdp2": Contender(partial(fsdp_loop, by_block=False)),
    "fsdp2-by-block": Contender(partial(fsdp_loop, by_block=True)),
    "fstep": Contender(partial(fstep_loop, shard=None)),
    "fstep-optimizer": Contender(partial(fstep_loop, shard="optimizer")),
    "fstep-params": Contender(partial(fstep_loop, shard="params")),
}
# These run only if they are named.
OTHER_LOOPS = {
    "fstep-params-eager": Contender(partial(fstep_loop, shard="params", compiled=False)),
    "fstep-alone": Contender(partial(fstep_loop, shard=None, has_mesh=False)),
    **{f"{name}-no-overlap": LOOPS[name] for name in ("fstep", "fstep-params")},
}
