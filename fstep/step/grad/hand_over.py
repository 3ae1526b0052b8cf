"""Taking gradients out of a backward pass as they appear, so that autograd holds none of them."""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from fstep.core.internals import running_backward
from fstep.step.exchange import Exchange
from fstep.step.model.hooks import ParameterHooks


class HandOver:
    """The hooks that give an exchange its gradients, during one backward pass.

    Args:
        leaves: Those of the autograd graph, or `None` if a reentrant checkpoint hides some.
    """

    def __init__(
        self,
        loss: Tensor,
        exchange: Exchange,
        params: Mapping[str, Tensor],
        hooks: ParameterHooks,
        leaves: Sequence[Tensor] | None,
    ) -> None:
        self._exchange, self._params, self._hooks = exchange, params, hooks
        self.has_given = False
        taken = {name: params[name] for name in exchange.takes if name in params}
        # A reentrant checkpoint only fills `.grad`. The nodes that do so last while they are held.
        self._nodes = {k: get_gradient_edge(p).node for k, p in taken.items() if leaves is None}
        self._handles = [
            self._nodes[name].register_hook(partial(self._give_accumulated, name))
            if leaves is None
            else p.register_hook(partial(self._give_if_outermost, name))
            for name, p in taken.items()
        ]
        self._outermost: int | None = None
        if taken and loss.requires_grad:
            self._handles.append(loss.register_hook(self._note_outermost))
        reached = set(map(id, leaves)) if taken and leaves else set()
        names = [name for name, p in taken.items() if id(p) in reached]
        exchange.begin_backward(None if leaves is None else names)

    def finish(self) -> dict[str, Tensor]:
        """The exchange's sums."""
        for handle in self._handles:
            handle.remove()
        return self._exchange.end_backward()

    def _note_outermost(self, _: Tensor) -> None:
        self._outermost = running_backward()

    def _give_if_outermost(self, name: str, grad: Tensor | None) -> Tensor | None:
        """A backward function may take gradients of its own, as an adjoint method does."""
        return self._give(name, grad) if running_backward() == self._outermost else None

    def _give(self, name: str, grad: Tensor | None) -> Tensor | None:
        """Returns what autograd gets to keep, which takes no memory."""
        if grad is None:
            return None
        self.has_given = True
        dense = {name: grad.to_dense() if grad.is_sparse else grad}
        for hooked in self._hooks.after_backward(self._params, dense).values():
            self._exchange.give(name, hooked)
        return grad if grad.is_sparse else grad.new_zeros(()).expand(grad.shape)

    def _give_accumulated(self, name: str, *_: object) -> None:
        param = self._params[name]
        grad, param.grad = param.grad, None
        self._give(name, grad)
