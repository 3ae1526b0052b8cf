"""torch's operations under other names, which nothing decomposes or rewrites."""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor

from fstep.core.operations import define


def eager_kernel(op: Any, fake: Callable[..., Any] | None = None) -> Any:
    """An operation that runs `op` as eager code does. A cached graph calls it by name, so define it
    at import. `fake` takes the place of torch's, where that cannot take symbolic sizes."""

    def run(*args: Any, **kwargs: Any) -> Any:
        # A kernel and its fake may disagree on the layout of a result.
        return pytree.tree_map_only(Tensor, _with_contiguous_strides, op(*args, **kwargs))

    signature = "(" + str(op._schema).partition("(")[2]
    return define(f"eager_{op.__name__.replace('.', '_')}{signature}", run, fake or run)


def _with_contiguous_strides(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.contiguous_format)


# A copy that Inductor neither drops nor fuses.
copied = define("copied(Tensor self) -> Tensor", torch.clone, torch.clone)
