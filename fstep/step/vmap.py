"""`vmap` over the nests that batches and metrics come in."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fstep.core import nest


def rows_of(batch: Any, size: int, what: str) -> list[Tensor]:
    """The tensors of a batch that are not scalars. Each must have a row for each of `what`."""
    for name, leaf in nest.named_leaves(batch, "batch"):
        if isinstance(leaf, np.ndarray):
            raise TypeError(f"{name} is a NumPy array, which vmap cannot map. Make it a tensor.")
        if isinstance(leaf, Tensor) and leaf.ndim and leaf.shape[0] != size:
            raise ValueError(
                f"{name} is {list(leaf.shape)}, but dimension 0 must have one entry for each of "
                f"the {size} {what}. Let the loss close over a tensor that all of them share."
            )
    return [tensor for tensor in nest.tensors_of(batch) if tensor.ndim]


def with_rows(batch: Any, rows: list[Tensor]) -> Any:
    """`batch`, with these in the places of its `rows_of`."""
    remaining = iter(rows)
    return nest.map_tensors(lambda leaf: next(remaining) if leaf.ndim else leaf, batch)


def vmap(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` on each row of `args`. Each row makes random draws of its own."""
    return torch.func.vmap(function, randomness="different")(*args)
