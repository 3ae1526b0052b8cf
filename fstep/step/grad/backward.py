"""The backward pass, and the ways in which an autograd graph can miss the weights."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks

from fstep.core import TrainState, nest
from fstep.core.foreach import copies
from fstep.core.history import differentiated_loss, in_differentiated_loss, keeps_history
from fstep.core.internals import in_func_transform, requires_grad_allowed
from fstep.core.tracing import observed
from fstep.step.exchange import Exchange
from fstep.step.grad.hand_over import HandOver
from fstep.step.grad.operators import (
    UntransformableError,
    checkpoints_allowed,
    is_first_order,
    untransformable_operator,
)
from fstep.step.model.binding import Binding

Result = TypeVar("Result")

_BREAKS_AT_REQUIRES_GRAD = torch.__version__ < "2.13"
_TRACKED_ZERO = torch.zeros((), device="cpu", requires_grad=True)

PROBE = "<probe>"  # Among the parameters: a tensor that the backward pass must only reach.


def with_autograd() -> AbstractContextManager[Any]:
    """A context with autograd on, so that a step works under a caller's `inference_mode` too."""
    return nullcontext() if torch.is_grad_enabled() and not _is_inference() else _autograd_back_on()


def _is_inference() -> bool:
    return not torch.compiler.is_dynamo_compiling() and torch.is_inference_mode_enabled()


@contextmanager
def _autograd_back_on() -> Iterator[None]:
    """A loss that calls a step under `no_grad` does not differentiate through it."""
    autograd = torch.inference_mode(False) if _is_inference() else torch.enable_grad()
    with differentiated_loss(False), autograd:  # Leaving inference mode turns gradients on too.
        yield


_RECOMPUTES = (
    "Gradients cannot pass through a step whose model uses activation checkpointing: by then the "
    "model holds other weights to recompute with. Turn it off for the inner step, or call that "
    "step under torch.no_grad() if no gradient is meant to pass."
)


def lasting_graph(forward: Callable[[], Result], state: TrainState, batch: Any) -> Result:
    """Call `forward`, and refuse activation checkpointing if an outer loss would go through it."""
    if not in_differentiated_loss():
        return forward()
    inputs = nest.tensors_of((state.params, state.buffers, batch))
    if not any(tensor.requires_grad for tensor in inputs):
        return forward()
    with disable_saved_tensors_hooks(_RECOMPUTES):
        result = forward()
    if _survey(nest.tensors_of(result), inputs)[1]:
        raise RuntimeError(_RECOMPUTES)
    return result


def with_differentiable_copies(
    function: Callable[[dict[str, Tensor]], Result], params: Mapping[str, Tensor]
) -> Result:
    """Call `function` on copies of `params` that `backward` can differentiate by.

    They are copies because a forward pass may write into its weights, as `max_norm` does.
    """
    if not keeps_history():
        return function(_tracked_copies(params))
    if not in_func_transform():
        with disable_saved_tensors_hooks(_RECOMPUTES):
            return function({name: p.clone().requires_grad_() for name, p in params.items()})

    # Only torch.func may turn on autograd here. It takes tensors out of its scope, nothing else.
    results = []

    def scoped(tracked: dict[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        # The first is for a loss that takes a gradient by its input.
        with requires_grad_allowed(), checkpoints_allowed():
            results.append(function({name: p.clone() for name, p in tracked.items()}))
        return torch.zeros(()), nest.tensors_of(results[0])

    try:
        outside: Any = torch.func.vjp(scoped, dict(params), has_aux=True)[-1]
    except RuntimeError as error:
        if (operator := untransformable_operator(error)) is None:
            raise
        raise UntransformableError(operator) from error
    return nest.with_tensors(results[0], outside)


def _tracked_copies(params: Mapping[str, Tensor]) -> dict[str, Tensor]:
    detached = {name: p.detach() if p.requires_grad else p for name, p in params.items()}
    if torch.compiler.is_dynamo_compiling() and _BREAKS_AT_REQUIRES_GRAD:
        return {name: p + _TRACKED_ZERO.to(p.dtype) for name, p in detached.items()}
    return {name: p.requires_grad_() for name, p in copies(detached).items()}


def backward(
    loss: Tensor, params: Mapping[str, Tensor], binding: Binding, exchange: Exchange
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Dense gradients of those `params` that the loss reaches, and apart from them the sums that
    `exchange` makes of those that it takes."""
    params = {name: p for name, p in params.items() if p.requires_grad}
    leaves, is_reentrant = _survey([loss], params.values() if in_differentiated_loss() else ())
    _refuse_original_weights(leaves, binding.weights.params)
    hand_over = HandOver(loss, exchange, params, binding.hooks, None if is_reentrant else leaves)
    grads: Any = [None] * len(params)
    if is_reentrant and in_differentiated_loss():
        raise RuntimeError(_RECOMPUTES)
    if is_reentrant:
        grads = _accumulated(loss, list(params.values()), leaves)
    elif loss.requires_grad and params:
        nested = keeps_history() and not (in_func_transform() and is_first_order())
        grads = torch.autograd.grad(
            loss, list(params.values()), allow_unused=True, create_graph=nested
        )
    found = {k: g for k, g in zip(params, grads, strict=True) if g is not None and k != PROBE}
    sums = hand_over.finish()
    found = observed(found | sums)
    reached = {name: _laid_out(g, params[name]) for name, g in found.items() if name not in sums}
    if not (reached or hand_over.has_given):
        warnings.warn(
            "The loss does not depend on any trainable parameter, so this call trains nothing. "
            "Compute it from the `model` that loss_fn is given, outside `torch.no_grad()`.",
            stacklevel=1,
        )
    return binding.hooks.after_backward(params, reached), {name: found[name] for name in sums}


def _survey(results: Iterable[Tensor], inputs: Iterable[Tensor]) -> tuple[list[Tensor], bool]:
    """The leaves of an autograd graph, and whether it has a reentrant activation checkpoint.

    The history of `inputs` is left out.
    """
    if torch.compiler.is_dynamo_compiling():
        return [], False
    ends = {None, *(tensor.grad_fn for tensor in inputs)}
    seen: set[Any] = {tensor.grad_fn for tensor in results} - ends
    waiting = list(seen)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node not in ends and node not in seen:
                seen.add(node)
                waiting.append(node)
    kinds = {kind.__name__ for kind in set(map(type, seen))}
    leaves = [node.variable for node in seen if hasattr(node, "variable")]
    return leaves, "CheckpointFunctionBackward" in kinds


def _refuse_original_weights(leaves: list[Tensor], originals: Mapping[str, Tensor]) -> None:
    reached = set(map(id, leaves))
    for name, param in originals.items() if leaves else ():
        if id(param) in reached:
            raise ValueError(
                f"The loss uses the model's own {name}, not the state's, so that use would never "
                "be trained. A reference was kept from before the step, in a closure or a plain "
                "list. Look the parameter up on the `model` that loss_fn is given."
            )


def _accumulated(loss: Tensor, params: list[Tensor], leaves: list[Tensor]) -> list[Tensor | None]:
    """A reentrant checkpoint hides its weights from `autograd.grad`, and only fills `.grad`."""
    before = [leaf.grad for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        loss.backward()
        return [p.grad for p in params]
    finally:
        for leaf, grad in zip(leaves, before, strict=True):
            leaf.grad = grad


def _laid_out(grad: Tensor, param: Tensor) -> Tensor:
    """With its parameter's strides, so that the state's layout never drifts."""
    if grad.is_sparse:
        grad = grad.to_dense()
    if in_func_transform() or grad.stride() == param.stride():
        return grad
    return torch.empty_like(param).copy_(grad)
