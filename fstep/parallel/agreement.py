"""Making ranks start alike, and decide alike."""

import re
from typing import Any

import torch
from torch import Tensor

from fstep.core import Flow, FrozenDict, listing
from fstep.core.numerics import laid_out
from fstep.core.transform import Transform, update_function, walk
from fstep.core.wrapper_tensors import map_parts
from fstep.distributed.buckets import broadcasts
from fstep.distributed.collectives import Group, current_token
from fstep.distributed.sharded_tensor import full_tensors
from fstep.distributed.world import world
from fstep.step.grad.tasks import Tasks
from fstep.step.model.binding import Weights
from fstep.step.pretty import render
from fstep.step.train import Step

_SHARED_OPTIONS = "transform", "precision", "gradients", "shard", "sync_batch_norm", "buffers"
_ADDRESS = re.compile(r" at 0x[0-9a-f]+|, device='[a-z]+:\d+'")
_SET = re.compile(r"(?<=\{)[^{}:]*(?=\})")  # Its order varies with the process.


def require_same_steps(step: Step) -> None:
    """Raise on every rank if one has another model, or another option that all must share."""
    facts = {
        f"{field}[{name!r}]": f"{tensor.dtype} {list(tensor.shape)} on {tensor.device.type}"
        for field, tensors in step.binding.weights._asdict().items()
        for name, tensor in tensors.items()
    }
    facts["the order of the weights"] = listing(facts, len(facts))
    facts |= {name: _text(getattr(step, name)) for name in _SHARED_OPTIONS}
    facts |= {"what is trained": ", ".join(step.trained), "the mesh's shape": str(step.mesh.shape)}
    facts |= {"loss_fn": repr(step.loss_fn)} if isinstance(step.loss_fn, Tasks) else {}
    facts |= {"microbatches": str(step.microbatches)} if step.strategy.in_lockstep else {}
    first, *others = world().exchange(facts, "`init` of a step")
    for rank, other in enumerate(others, 1):
        names = [name for name in first | other if first.get(name) != other.get(name)]
        if differences := [
            f"\n  {name} is {first.get(name, 'absent')} on rank 0, "
            f"and {other.get(name, 'absent')} on rank {rank}"
            for name in names
            if len(names) == 1 or name != "the order of the weights"
        ]:
            raise ValueError(f"The ranks have different steps:{''.join(differences[:10])}")


def broadcast_weights(local: Weights, seed: int, group: Group) -> tuple[Weights, int]:
    """Rank 0's weights and seed. Equal weights are not replaced, so frozen ones stay shared."""

    def first(tensor: Tensor) -> Tensor:
        return map_parts(of_part, tensor.detach())

    def of_part(name: str, tensor: Tensor) -> Tensor:
        (value,) = broadcasts(current_token(tensor), [tensor], group, 0)
        raw = [x.contiguous().reshape(-1).view(torch.uint8) for x in (value, tensor)]
        return tensor if torch.equal(*raw) else laid_out(value, tensor)

    weights = Weights(*(FrozenDict({k: first(x) for k, x in each.items()}) for each in local))
    return weights, world().exchange(seed, "the choice of a seed")[0]


def has_custom_transform(transform: Transform) -> bool:
    """Whether a part is the user's. fstep's decide by what ranks share, apart from the carry."""
    modules = (getattr(update_function(part), "__module__", None) or "" for part in walk(transform))
    return not all(module.startswith("fstep.") for module in modules)


def unanimous(flow: Flow, group: Group) -> Flow:
    """A flow that is accepted only if it is on every rank."""
    accept = full_tensors(flow.accept)
    if not (isinstance(accept, Tensor) and accept.dtype == torch.bool and accept.ndim == 0):
        return flow  # `commit` says what is wrong.
    return flow.replace(accept=current_token(accept).gather(accept[None], group).all())


def _text(value: Any) -> str:
    """The same in two processes for values that are made in the same way."""
    text = re.sub(r"\s+", " ", _ADDRESS.sub("", render(value)))
    return _SET.sub(lambda items: ", ".join(sorted(items[0].split(", "))), text)
