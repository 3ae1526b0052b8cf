"""The protocol of an optimizer that says where its gradients are to be taken."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fstep.core.transform import Tensors, Transform


@dataclass(frozen=True, eq=False, repr=False)
class LineSearch(Transform):
    """An optimizer whose loss and gradients are those of a trial point, and not of the parameters.

    Attributes:
        trial: `(params, opt_state, skip_streak) -> (that point, its step size)`. The step reports
            the size as `size_metric`, where `update` finds it.
    """

    trial: Callable[[Tensors, Any, Tensor], tuple[Tensors, Tensor]] = field(kw_only=True)


def size_metric(name: str | None) -> str:
    return f"{name}/step_size"
