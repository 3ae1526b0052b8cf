"""Differentiating through a step that was refused.

Its result is the state that it was given, so its derivative is the identity. But autograd also
sends zeros back through the update that was thrown away, and 0 times a NaN there is NaN.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fstep.core import TrainState, nest, tree
from fstep.core.internals import is_differentiated


def depends_on_differentiated(state: TrainState, batch: Any) -> bool:
    leaves = [*tree.leaves(state), *(leaf for _, leaf in nest.named_leaves(batch))]
    return any(isinstance(leaf, Tensor) and is_differentiated(leaf) for leaf in leaves)


def shielded(
    step: Callable[[TrainState, Any], tuple[TrainState, Any]],
    state: TrainState,
    batch: Any,
    skipped: Tensor,
) -> tuple[TrainState, Any]:
    """Run a call whose outcome is known again, cut off from its inputs if it is a skip."""

    def cut(leaf: Tensor) -> Tensor:
        return torch.where(skipped, leaf.detach(), leaf) if is_differentiated(leaf) else leaf

    def rejoin(new: Tensor, old: Tensor) -> Tensor:
        return torch.where(skipped & (new == old), old, new) if is_differentiated(old) else new

    new, metrics = step(tree.map(cut, state), nest.map_tensors(cut, batch))
    return tree.map(rejoin, new, state), metrics
