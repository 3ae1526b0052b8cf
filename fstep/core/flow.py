"""The record that passes down a chain of transforms."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor

from fstep.core.frozen import FrozenDict
from fstep.core.hyper import Number, resolve
from fstep.core.state import TrainState


@dataclass(frozen=True, eq=False, repr=False)
class Flow:
    """An update in the making. Each transform gets one and returns the next.

    Attributes:
        params: The parameters that this step trains. An optimizer rewrites them.
        grads: Their gradients, never loss-scaled. One that the loss did not reach is absent.
        buffers: The module's buffers after the forward pass.
        carry: What the loss hands to the next call.
        loss: The value that was differentiated.
        count: Its weight: the count of its `Mean`, or the number of examples.
        metrics: What the step will report.
        accept: A 0-d bool that means "this batch is sound". A guard clears it.
        state: The state that the step was called with. Read-only.
    """

    params: FrozenDict[Tensor]
    grads: FrozenDict[Tensor]
    buffers: FrozenDict[Tensor]
    carry: Any
    loss: Tensor
    count: Tensor
    metrics: FrozenDict[Any]
    accept: Tensor
    state: TrainState

    def replace(self, **changes: Any) -> "Flow":
        """Make a flow with some fields changed.

        Args:
            **changes: The new value of any field but `state`. Plain dicts are accepted.

        Returns:
            The new flow.

        Raises:
            TypeError: There is no such field.
        """
        values = {name: getattr(self, name) for name in _WRITABLE}
        for name, value in changes.items():
            if name not in values:
                raise TypeError(f"flow.replace cannot set {name!r}, only {', '.join(_WRITABLE)}.")
            if name != "carry" and isinstance(value, Mapping):
                value = FrozenDict(value, values[name].aliases)
            values[name] = value
        return Flow(**values, state=self.state)

    def resolve(self, number: Number, count: Tensor | None = None) -> Any:
        """Find what a constant, a `hyper` or a schedule is worth in this call.

        Args:
            number: The constant, hyper or schedule.
            count: The count at which to read a schedule.

        Returns:
            A number, or a 0-d tensor.

        Raises:
            TypeError: A schedule is given no count.
            ValueError: The hyper was not declared.
        """
        return resolve(number, count, self.state.hypers)


_WRITABLE = tuple(field.name for field in fields(Flow) if field.name != "state")
