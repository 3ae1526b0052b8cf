"""Room for a stored carry, whose form is the run's doing and so unknown to `step.init()`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import torch
from torch import Tensor

from fstep.checkpoint.arrays import Spec, spec_of, torch_dtype
from fstep.checkpoint.leaf_names import named_tensors, with_tensors
from fstep.checkpoint.manifest import Manifest
from fstep.checkpoint.pieces import is_carry
from fstep.core import FrozenDict, TrainState, evolve


def with_room_for_carry(like: TrainState, manifest: Manifest) -> TrainState:
    """`like`, with a carry of the stored shapes and dtypes, as a short batch leaves them."""
    stored = {k: leaf.spec for k, leaf in manifest.leaves.items() if is_carry(k)}
    if not stored:
        return like
    if like.carry is None:
        leaves = {k: _zeros(spec, like.applied.device) for k, spec in stored.items()}
        return evolve(like, carry=_nested({tuple(k.split("/")[1:]): t for k, t in leaves.items()}))
    tensors = named_tensors(like)
    changed = [k for k, spec in stored.items() if k in tensors and spec_of(tensors[k]) != spec]
    return with_tensors(like, {k: _zeros(stored[k], tensors[k].device) for k in changed})


def _zeros(spec: Spec, device: torch.device) -> Tensor:
    return torch.zeros(spec.shape, dtype=torch_dtype(spec.dtype), device=device)


def _nested(leaves: Mapping[tuple[str, ...], Tensor]) -> Any:
    """Names do not tell the kinds of container, so these are tuples and dicts."""
    if () in leaves:
        return leaves[()]
    groups: dict[str, dict[tuple[str, ...], Tensor]] = defaultdict(dict)
    for path, leaf in leaves.items():
        groups[path[0]][path[1:]] = leaf
    items = {"" if key == "%" else unquote(key): _nested(group) for key, group in groups.items()}
    if not all(key.isdecimal() for key in items):
        return FrozenDict(items)
    if list(items) == list(map(str, range(len(items)))):
        return tuple(items.values())
    return None  # A dict of numbers, or a list with gaps: it is refused as not fitting.
