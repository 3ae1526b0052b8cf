"""The dummy batch on which a rank with no example runs the loss, counting nothing of it.

It needs the result's form, and must join the collectives. Few models take an empty batch.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fstep.core import Max, Mean, Min, Output, Sum, nest
from fstep.core.internals import tensor_tables
from fstep.step.grad.losses import LossOutput

is_dummy_batch = ContextVar("is_standing_in", default=False)


def dummy_batch(batch: Any) -> Any:
    """The batch with two rows of ones where it has none. One is a valid label, length and mask."""

    def filled(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor | np.ndarray) or 0 not in leaf.shape:
            return leaf
        shape = [size or 2 for size in leaf.shape]
        return leaf.new_ones(shape) if isinstance(leaf, Tensor) else np.ones(shape, leaf.dtype)

    return nest.map_leaves(filled, batch)


@contextmanager
def keeping_buffers(model: Any) -> Iterator[None]:
    """A context for a dummy batch among real ones, in which the model's statistics do not move."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    tables = [(table, dict(table)) for table in (tensor_tables(module)[1] for module in modules)]
    token = is_dummy_batch.set(True)
    try:
        for table, buffers in tables:
            table.update(nest.map_tensors(torch.clone, buffers))
        yield
    finally:
        is_dummy_batch.reset(token)
        for table, buffers in tables:
            table.update(buffers)


def with_zero_weight(output: LossOutput) -> LossOutput:
    """The output, changed so that it adds nothing to others. Bare scalars weigh 0 already."""
    return LossOutput(_each_muted(output.terms), _each_muted(output.aux), output.examples)


def _each_muted(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _muted(metric) for name, metric in metrics.items()}


def _muted(metric: Any) -> Any:
    if isinstance(metric, Mean):
        return Mean(metric.total, torch.zeros_like(metric.count))
    if isinstance(metric, Sum):
        return Sum(torch.zeros_like(metric.value))
    if isinstance(metric, Min | Max):
        far = torch.inf if metric.value.is_floating_point() else 2**53
        return type(metric)(torch.full_like(metric.value, far if type(metric) is Min else -far))
    return Output(_without_rows(metric.tree)) if isinstance(metric, Output) else metric


def _without_rows(node: Any) -> Any:
    if isinstance(node, list) or (isinstance(node, Tensor | np.ndarray) and node.ndim):
        return node[:0]
    items = nest.children(node)
    return nest.rebuild(node, {k: _without_rows(x) for k, x in items.items()}) if items else node
