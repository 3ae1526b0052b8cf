"""The interface through which one pass through the model talks to other ranks while it runs."""

from collections.abc import Callable, Collection, Mapping

from torch import Tensor

from fstep.core import TrainState
from fstep.step.grad.losses import LossOutput


class Exchange:
    """What a forward and a backward pass send and receive. In this base class, that is nothing.

    Attributes:
        weights: The stand-ins that the model gets for split weights.
        takes: The parameters whose gradients are to be `give`n to it, as they appear.
    """

    weights: Mapping[str, Tensor] = {}
    takes: Collection[str] = ()

    def lend(self, state: TrainState) -> TrainState:
        """The state with `weights` in place of its own."""
        return state

    def end_forward(self, output: LossOutput) -> LossOutput:
        """Finish the forward pass's transfers. The output that comes back holds no stand-in."""
        return output

    def weigh(
        self, output: LossOutput, is_share: bool, unscale: Callable[[Tensor], Tensor]
    ) -> None:
        """Work out how much this rank's gradients count. `unscale` undoes a loss scale."""

    def begin_backward(self, reached: Collection[str] | None) -> None:
        """`reached` are the gradients that will come, once each, or `None` if that is not known."""

    def give(self, name: str, grad: Tensor) -> None:
        """Hand over a gradient of this rank's."""

    def end_backward(self) -> dict[str, Tensor]:
        """This rank's part of each sum of gradients over all ranks."""
        return {}

    def close(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """End the pass. Returns the model's tensors, with values in place of the stand-ins that
        it may have written into, and without the others."""
        return tensors
