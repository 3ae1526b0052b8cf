"""The value that the gradient stages hand to the update."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from fstep.step.grad.losses import LossOutput, read_metric


@dataclass(frozen=True)
class GradResult:
    """The gradients of a batch, with all else that its forward pass gave.

    Attributes:
        params: The parameters as the forward pass left them, with any frozen one that it has
            changed. Likewise `buffers` and `carry`.
        count: What the gradients are a mean over, where that is not the loss's own count.
        is_share: Whether the gradients are already divided by the counts of all ranks.
        reduced: The gradients that the ranks have averaged already, in place of those in `grads`.
            Of one that is split, these are this rank's rows.
    """

    grads: Mapping[str, Tensor]
    output: LossOutput
    params: Mapping[str, Tensor]
    buffers: Mapping[str, Tensor]
    carry: Any
    count: Tensor | None = None
    is_share: bool = False
    reduced: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def loss(self) -> Tensor:
        return self.output.loss_and_count()[0]

    @property
    def weight(self) -> Tensor:
        """The weight of these gradients beside those of another batch."""
        return self.output.loss_and_count()[1] if self.count is None else self.count

    def replace(
        self, *, grads: Mapping[str, Tensor] | None = None, metrics: Mapping[str, Any] | None = None
    ) -> "GradResult":
        """The result with other gradients, or with more metrics."""
        aux, device = dict(self.output.aux), self.output.examples.device
        for name, value in (metrics or {}).items():
            if name in self.output.metrics():
                raise ValueError(f"The loss and `gradients` both report {name!r}. Rename one.")
            aux[name] = read_metric(value, f"metrics[{name!r}]", device)
        output = replace(self.output, aux=aux)
        return replace(self, grads=self.grads if grads is None else dict(grads), output=output)
