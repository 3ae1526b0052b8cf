"""Wrappers that keep the updates which rounding to half precision would lose."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fstep.core import Flow, evolve, factory
from fstep.core.foreach import foreach, rows_of
from fstep.core.numerics import cast, wide_dtype, widen
from fstep.core.transform import Tensors, Transform, require_transform
from fstep.transforms.combinators import Entries, chain
from fstep.transforms.common import stored_like


@factory
def master_weights(inner: Transform, *, name: str = "master_weights") -> Transform:
    """Run `inner` on fp32 copies of the bf16 and fp16 weights (Micikevicius et al., 2018).

        master = inner(master)
        p = round(master)

    The copies are `opt_state[name]`, by parameter. `inner` keeps its state under its own names,
    and sees fp32 gradients. Weights of other dtypes reach it as they are.

    An entry of a weight that is no longer its copy's rounding has been changed by something else,
    such as `state.replace` or the forward pass. Its copy then starts again from the new value.

    Args:
        inner: The optimizer, with any other transforms that should see the exact weights.
        name: The key of the copies in `state.opt_state`.

    Returns:
        The transform.

    Raises:
        TypeError: `inner` is not a transform.

    >>> import fstep
    >>> model = {"w": torch.ones((), dtype=torch.bfloat16)}
    >>> step = fstep.make_step(model, lambda m, _: m["w"], master_weights(fstep.sgd(1e-3)))
    >>> state = fstep.fit(step, step.init(), [None], epochs=100)
    >>> state.params["w"], state.opt_state["master_weights"]["w"]
    (tensor(0.8984, dtype=torch.bfloat16), tensor(0.9000))
    """
    require_transform(inner, f"{name}: inner")
    wrapped = chain(inner)
    copies = Transform(name, lambda params, _: _widened(params) or None, lambda *same: same)
    both = chain(copies, inner)

    def init(params: Tensors, buffers: Tensors) -> Entries:
        entries = wrapped.init(params | _widened(params), buffers)  # type: ignore[operator]
        masters = copies.init(params, buffers)
        return entries if masters is None else {**(entries or {}), name: masters}

    def update(flow: Flow, opt_state: Any) -> tuple[Flow, Entries]:
        if not (halves := _halves(flow.params)):
            return wrapped.update(flow, opt_state)
        masters, old = opt_state[name], flow.state.params
        before = foreach(_exact, rows_of({key: old[key] for key in halves}, masters))
        moved = {key: p for key, p in halves.items() if p is not old[key]}
        now = before | foreach(_exact, rows_of(moved, masters))
        flow, new, entries = _update_in_fp32(wrapped, flow, opt_state, now, before)
        params = foreach(stored_like, rows_of({key: halves[key] for key in new}, new))
        return flow.replace(params=flow.params | params), {**entries, name: now | new}

    return Transform(None, init, update, parts=both.parts)


@factory
def stochastic_rounding(inner: Transform) -> Transform:
    """Run `inner` in fp32, and round the bf16 and fp16 weights that it makes up or down at random.

    A result x that lies between the neighbouring values a and b becomes

        p = b with probability (x - a) / (b - a), and otherwise a

    So each update is right on average (Gupta et al., 2015), and no copy of the weights is kept.
    The draws follow from the state's `rng` and `step`. `inner` keeps its state under its own names,
    and sees fp32 gradients. Weights of other dtypes reach it as they are.

    Args:
        inner: The optimizer, with any other transforms that change the weights.

    Returns:
        The transform.

    Raises:
        TypeError: `inner` is not a transform.

    >>> import fstep
    >>> model = {"w": torch.ones(9999, dtype=torch.bfloat16)}
    >>> transform = stochastic_rounding(fstep.sgd(1e-3))
    >>> step = fstep.make_step(model, lambda m, _: m["w"].sum(), transform)
    >>> f"{fstep.fit(step, step.init(), [None], epochs=100).params['w'].float().mean():.2f}"
    '0.90'
    """
    require_transform(inner, "stochastic_rounding: inner")
    wrapped = chain(inner)

    def init(params: Tensors, buffers: Tensors) -> Entries:
        return wrapped.init(params | _widened(params), buffers)  # type: ignore[operator]

    def update(flow: Flow, opt_state: Entries) -> tuple[Flow, Entries]:
        flow, new, entries = _update_in_fp32(wrapped, flow, opt_state, _widened(flow.params), {})
        # By shape and not `rand_like`, so that a weight's draws do not depend on its sharding.
        draws = {k: torch.rand(x.shape, dtype=x.dtype, device=x.device) for k, x in new.items()}
        params = foreach(_round_at_random, rows_of(new, flow.params, draws))
        return flow.replace(params=flow.params | params), entries

    return Transform(None, init, update, parts=[inner])


def _update_in_fp32(
    inner: Transform, flow: Flow, opt_state: Entries, wide: Tensors, before: Tensors
) -> tuple[Flow, dict[str, Tensor], Any]:
    """Run `inner` with `wide` among the flow's weights, and `before` among those of its state.

    The weights in `wide` that it has changed come back beside the flow, for the caller to round.
    """
    grads = flow.grads | _widened({key: flow.grads[key] for key in wide if key in flow.grads})
    state = evolve(flow.state, params=flow.state.params | before)
    shown = dataclasses.replace(flow, params=flow.params | wide, grads=grads, state=state)
    after, opt_state = inner.update(shown, opt_state)
    new = {k: widen(after.params[k]) for k, p in wide.items() if after.params[k] is not p}
    after = after.replace(
        params=after.params | {key: flow.params[key] for key in wide},
        grads={k: flow.grads[k] if g is grads.get(k) else g for k, g in after.grads.items()},
    )
    return dataclasses.replace(after, state=flow.state), new, opt_state


def _halves(tensors: Tensors) -> dict[str, Tensor]:
    return {key: x for key, x in tensors.items() if wide_dtype(x.dtype) != x.dtype}


def _widened(tensors: Tensors) -> Mapping[str, Tensor]:
    return foreach(widen, rows_of(_halves(tensors)))


def _exact(p: Tensor, master: Tensor) -> Tensor:
    """`master` where it still rounds to `p`, and `p` elsewhere.

    It is written as a sum, which is exact, so that a gradient through training reaches `p`.
    """
    rounded = _read_back(stored_like(p, master))
    wide, lost = widen(p), master - rounded
    is_current = (rounded == wide) & (lost.abs() < math.inf)
    return wide + torch.where(is_current, lost, 0.0)


def _round_at_random(x: Tensor, like: Tensor, uniform: Tensor) -> Tensor:
    """One of the two values around `x` in the dtype of `like`. Infinities and NaNs stay."""
    info, nearest = torch.finfo(like.dtype), _read_back(stored_like(like, x))
    error = x - nearest
    # This is between 0.5 and 1.5 times the gap on either side of `nearest`, and so rounds to the
    # next value. `nextafter` would not do: compiled, it takes the next value in fp32.
    leap = nearest.abs().clamp_min(info.tiny) * (0.625 * info.eps) * error.sign()
    other = _read_back(cast(nearest + leap.detach(), like.dtype))
    goes_over = (other - nearest).abs() * uniform < error.abs()
    return cast(torch.where(goes_over, other, nearest), like.dtype)


def _read_back(half: Tensor) -> Tensor:
    """`widen`. Plain `torch.compile` would join it with the cast before it, and round nothing."""
    return widen(_opaque_copy(half) if torch.compiler.is_dynamo_compiling() else half)


@torch.library.custom_op("fstep::opaque_copy", mutates_args=())
def _opaque_copy(x: Tensor) -> Tensor:
    return x.clone()


_opaque_copy.register_fake(torch.empty_like)
_opaque_copy.register_autograd(lambda context, grad: grad)
