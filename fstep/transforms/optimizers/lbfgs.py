"""L-BFGS, with a line search that takes one evaluation of the loss in each call."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fstep.core import Flow, Number, Tensors, Transform, factory, hypers_in
from fstep.core.checks import check_non_negative, check_range, check_whole
from fstep.core.history import keeps_history
from fstep.core.internals import assert_on_device, is_differentiated
from fstep.core.line_search import LineSearch, size_metric
from fstep.core.numerics import cast, device_of, scalar, select
from fstep.core.operations import define
from fstep.transforms.common import report, stored_like, zero_count
from fstep.transforms.guards import refuse_unless

from . import curvature, wolfe
from .base import require_real

CHECK_EVERY = 25  # Calls.


@factory
def lbfgs(
    lr: Number = 1.0,
    *,
    history_size: int = 100,
    tolerance_grad: Number = 1e-7,
    tolerance_change: Number = 1e-9,
    name: str = "lbfgs",
) -> Transform:
    """L-BFGS, as `torch.optim.LBFGS` with `line_search_fn="strong_wolfe"`. It needs no closure.

        d = -H @ g                 (H is made from the last `history_size` changes of p and g)
        p = p + t * d              (t meets the strong Wolfe conditions)

    A call of the step tries one t, and most searches take one call. `state.params` moves only
    when a search ends, so it is never a point that is on trial. The step's metrics are those of
    the trial. Beside them it reports `lbfgs/step_size`, which is t, `lbfgs/loss`, which is the
    loss of the new `state.params`, and `lbfgs/converged`.

    The loss must be the same function in each call: one batch, and no random draws. So the second
    call, and every 25th, evaluates `state.params` again. If the loss has changed, the search goes
    on from the new one. If it has changed at the first check or at two in a row, the step raises.

    Args:
        lr: The step size that each search tries first.
        history_size: The number of changes to keep. Each takes twice the parameters' memory.
        tolerance_grad: It has converged when no entry of the gradient is larger than this.
        tolerance_change: A search ends when the points that it has left differ by less than this.
            It has converged, too, when a search straight down the gradient finds no lower loss.
        name: The transform's key in `state.opt_state`, and its name in metrics.

    Returns:
        The optimizer, as a transform.

    Raises:
        ValueError: A number is outside its range. `make_step` refuses complex parameters, a clip
            and a second optimizer. The step refuses sharded parameters, a loss that keeps
            changing, and a gradient through it.
        TypeError: An option is not a number, a `hyper` or a schedule.

    >>> import fstep
    >>> step = fstep.make_step({"w": torch.zeros(())}, lambda m, _: (m["w"] - 3) ** 2, lbfgs())
    >>> fstep.fit(step, step.init(), [None], epochs=5).params["w"]
    tensor(3.)
    """
    check_range(name, lambda value: 0 < value < math.inf, "finite and above 0", lr=lr)
    check_non_negative(name, tolerance_grad=tolerance_grad, tolerance_change=tolerance_change)
    check_whole(name, 1, history_size=history_size)
    numbers = lr, tolerance_grad, tolerance_change

    def init(params: Tensors, buffers: Tensors) -> dict[str, Any]:
        require_real(name, params)
        device, dtype = device_of(params.values()), _dtype_for(params)
        length = sum(p.numel() for p in params.values())
        vector = functools.partial(torch.zeros, length, dtype=dtype, device=device)
        return {
            "count": zero_count(params),
            **{key: vector() for key in ("grad", "low_grad", "direction")},
            "history": curvature.empty(history_size, vector())._asdict(),
            "search": wolfe.begin(*(scalar(0.0, device) for _ in range(3)))._asdict(),
            "first_loss": scalar(0.0, device),
            **{key: scalar(False, device) for key in ("has_changed", "has_converged")},
        }

    def trial(params: Tensors, opt_state: Any, refusals: Tensor) -> tuple[Tensors, Tensor]:
        size = wolfe.next_size(wolfe.Bracket(**opt_state["search"]), refusals)
        size = torch.where(_is_check(opt_state), 0, size)
        return _moved(params, size, opt_state["direction"]), size

    def update(flow: Flow, opt_state: Any) -> tuple[Flow, Any]:
        if size_metric(name) not in flow.metrics:
            raise ValueError(
                f"The step has not found {name}, and so took the gradients in the wrong place. A "
                "transform of your own names those inside it with Transform(..., parts=[...])."
            )
        state, count, direction = flow.state, opt_state["count"], opt_state["direction"]
        rate, least_grad, least_change = (flow.resolve(number, count) for number in numbers)
        old = wolfe.Bracket(**opt_state["search"])
        history = curvature.Pairs(**opt_state["history"])
        loss, grad = cast(flow.loss, old.size.dtype), _flat_grad(flow, direction.dtype)
        if keeps_history() and is_differentiated(grad):
            raise ValueError(
                f"No gradient goes through the line search of {name}. Give the inner step another "
                "optimizer."
            )
        slope = cast(grad @ direction, loss.dtype)

        # A check evaluates the parameters themselves. It leaves a sound search as it is.
        is_check, is_first = _is_check(opt_state), count == 0
        first_loss = loss.where(is_first, opt_state["first_loss"])
        eps = torch.finfo(direction.dtype).eps
        rounding = math.sqrt(eps) * old.start[1].abs() + eps * first_loss.abs()
        has_changed = is_check & (is_first | ((loss - old.start[1]).abs() > rounding))
        is_sound = ~is_check | (loss.abs() + slope.abs() < math.inf)
        is_restless = flow.accept & is_sound & has_changed & opt_state["has_changed"]
        flow = refuse_unless(is_sound & ~_forbid(is_restless, name + _RESTLESS), flow, name)

        size, least_width = wolfe.next_size(old, state.skip_streak), least_change / _top(direction)
        search, is_best, ends = wolfe.advance(old, size, loss, slope, least_width)
        search = select(is_check, old, search, "search")
        is_best, ends = is_best & ~is_check, ends & ~is_check
        low_grad = grad.where(is_best | has_changed, opt_state["low_grad"])
        taken = torch.where(ends, search.low[0], 0)
        has_failed = ends & (taken == 0)
        is_stuck = has_failed & (history.added == 0)

        # The next search, which counts only if this one is over.
        step, change = cast(taken, direction.dtype) * direction, low_grad - opt_state["grad"]
        history = curvature.cleared(history, has_failed)
        history, downhill = curvature.add_and_multiply(history, step, change, -low_grad)
        caution = (1 / low_grad.abs().sum()).clamp_max(1).where(history.added == 0, 1)
        fresh = wolfe.begin(
            loss.where(is_check, search.low[1]),
            cast(low_grad @ downhill, loss.dtype),
            rate * cast(caution, loss.dtype),
        )
        begins = ends | has_changed
        search = select(begins, fresh, search, "search")
        has_converged = is_stuck | (_top(low_grad) <= least_grad)
        new = {
            "count": count + 1,
            "grad": low_grad.where(begins, opt_state["grad"]),
            "low_grad": low_grad,
            "direction": downhill.where(begins, direction),
            "history": history._asdict(),
            "search": search._asdict(),
            "first_loss": first_loss,
            "has_changed": has_changed.where(is_check, opt_state["has_changed"]),
            "has_converged": has_converged.where(begins, opt_state["has_converged"]),
        }
        # What the forward pass has left behind at a point that is given up may well be NaN.
        is_kept = is_check | is_best
        flow = flow.replace(
            params=_moved({key: state.params[key] for key in flow.params}, taken, direction),
            buffers=select(is_kept, flow.buffers, state.buffers, "state.buffers"),
            carry=select(is_kept, flow.carry, state.carry, "state.carry"),
        )
        flow = report(flow, name, f"{name}/loss", search.start[1])
        return report(flow, name, f"{name}/converged", new["has_converged"]), new

    return LineSearch(name, init, update, "optimizer", hypers=hypers_in(numbers), trial=trial)


def _is_check(opt_state: Any) -> Tensor:
    count = opt_state["count"]
    return (count == 1) | (count % CHECK_EVERY == 0) | opt_state["has_converged"]


def _dtype_for(params: Tensors) -> torch.dtype:
    return functools.reduce(torch.promote_types, {p.dtype for p in params.values()}, torch.float32)


def _flat_grad(flow: Flow, dtype: torch.dtype) -> Tensor:
    grads = (
        flow.grads[k] if k in flow.grads else p.new_zeros(p.shape) for k, p in flow.params.items()
    )
    return torch.cat([cast(g, dtype).reshape(-1) for g in grads])


def _moved(params: Tensors, size: Tensor, direction: Tensor) -> dict[str, Tensor]:
    sizes = [p.numel() for p in params.values()]
    if sum(sizes) != len(direction):
        raise ValueError(
            f"L-BFGS has {len(direction)} of the step's {sum(sizes)} values to train, and needs "
            "all. Leave the others out with make_step(freeze=...)."
        )
    steps = torch.where(size == 0, 0, cast(size, direction.dtype) * direction).split(sizes)
    pairs = zip(params.items(), steps, strict=True)
    return {key: stored_like(p, p + step.view(p.shape)) for (key, p), step in pairs}


def _top(vector: Tensor) -> Tensor:
    return vector.abs().max()


_RESTLESS = (
    " needs the same loss in each call, and this one keeps changing. Give it one fixed batch, "
    "no random draws or dropout, and no wrapper that rounds the weights. A new batch once in "
    f"{2 * CHECK_EVERY} calls is fine. For minibatches, use adam or soap."
)


def _raise_if(condition: Tensor, message: str) -> Tensor:
    """The commit needs the result, and so overwrites nothing before this has run."""
    if not condition.is_cpu:
        assert_on_device(~condition.any(), message)
    elif any(condition.reshape(-1).tolist()):
        raise ValueError(message)
    return condition.clone()


_forbid = define(
    "forbid(Tensor condition, str message) -> Tensor",
    _raise_if,
    lambda condition, message: torch.empty_like(condition),
)
torch.library.register_vmap(_forbid, lambda info, dims, *args: (_forbid(*args), dims[0]))
