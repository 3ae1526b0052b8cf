"""`vmap` over the nests that batches and metrics come in."""

import functools
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fstep.core import nest, patches, tree
from fstep.core.internals import in_func_transform
from fstep.core.tracing import current_tracer
from fstep.step.grad.operators import (
    FIX,
    UntransformableError,
    around_vmap,
    untransformable_operator,
)

Mapped = Callable[..., list[Tensor]]

_MOST_UNROLLED = 32  # Rows. More would take too long to compile.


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


def vmap(
    function: Mapped, *args: Any, in_a_loop: Mapped | None = None, fuses_attention: bool = False
) -> list[Tensor]:
    """Call `function` on each row of `args`, and stack the results.

    If it has an operator that torch cannot map, the rows take turns in a Python loop. That calls
    `in_a_loop(index, *row)`, if there is one. Attention is written out unless it is to be fused,
    which `vmap` does row by row on a CPU and in any backward pass.
    """
    patches.keep_transformers_from_reading_mapped_tensors()
    attention = _attention_by_row() if fuses_attention else sdpa_kernel(SDPBackend.MATH)
    try:
        with around_vmap(), attention:
            return torch.func.vmap(function, randomness="different")(*args)
    except RuntimeError as error:
        if (operator := untransformable_operator(error)) is None:
            raise
    if in_func_transform():
        raise UntransformableError(operator)
    _log_loop(operator)
    return loop(in_a_loop or (lambda _, *row: function(*row)), *args, cause=operator)


@contextmanager
def _attention_by_row() -> Iterator[None]:
    with warnings.catch_warnings():  # Each row has its own seed, so that is as it must be.
        warnings.filterwarnings("ignore", "There is a performance drop.*_attention_backward")
        yield


def loop(function: Mapped, *args: Any, cause: str) -> list[Tensor]:
    """What `vmap` gives, from a call of `function(index, *row)` for each row."""
    size = tree.leaves(args)[0].shape[0]
    if current_tracer() is not None and size > _MOST_UNROLLED:
        raise NotImplementedError(f"{cause} has no vmap rule, and {size} rows are too many")
    results = []
    for index in range(size):
        row = tree.map(functools.partial(torch.select, dim=0, index=index), args)
        results.append(function(index, *row))
    return [torch.stack(column) for column in zip(*results, strict=True)]


@functools.cache
def _log_loop(operator: str) -> None:
    fix = "" if "aten::" in operator else FIX
    logging.getLogger("fstep").warning(
        "%s cannot run under vmap, so fstep runs a slower loop in its place. %s", operator, fix
    )
