"""Running averages of the weights."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from fstep.core import Flow, Number, Tensors, Transform, factory, hypers_in
from fstep.core.checks import check_fraction, check_whole, require_choice
from fstep.core.foreach import foreach, rows_of
from fstep.core.numerics import cast, finest_float, scalar, widen
from fstep.core.sparse import is_sparse
from fstep.transforms.common import zero_count

Buffers = Literal["live", "average"]


@factory
def ema(
    decay: Number = 0.999,
    *,
    every: int = 1,
    warmup: bool = False,
    buffers: Buffers = "live",
    name: str = "ema",
) -> Transform:
    """An exponential moving average of the weights, used with `weights=name`.

        average = decay * average + (1 - decay) * p

    It starts at the initial weights, and is kept in at least fp32. For several, name each.

    Args:
        decay: The share of the average that is kept at each update.
        every: The number of updates between two samples of the weights. `decay`, its schedule and
            the warm-up count samples.
        warmup: Cap the decay at `(1 + n) / (10 + n)` after n updates, so that the initial weights
            do not dominate a short run.
        buffers: What goes with the averaged weights. "live" is the state's current buffers, as in
            `torch.optim.swa_utils`. "average" averages the floating-point ones too.
        name: The transform's key in `state.opt_state`, and the name of its weights.

    Returns:
        The transform.

    Raises:
        ValueError: An argument is outside its range.

    >>> import fstep
    >>> transform = fstep.chain(fstep.sgd(1.0), ema(0.5, name="fast"), ema(0.9, name="slow"))
    >>> step = fstep.make_step(model := {"w": torch.zeros(())}, lambda m, x: -m["w"], transform)
    >>> state, _ = step(step.init(), None)
    >>> [fstep.state_dict(model, state, weights=name)["w"] for name in ("fast", "slow")]
    [tensor(0.5000), tensor(0.1000)]
    """
    check_fraction(name, decay=decay)
    check_whole(name, 1, every=every)

    def update(flow: Flow, opt_state: Any) -> tuple[Flow, Any]:
        count, device = opt_state["count"], opt_state["count"].device
        samples = count if every == 1 else count // every
        kept = flow.resolve(decay, samples)
        if warmup:
            n = samples.to(finest_float(device))
            kept = torch.minimum(scalar(kept, device), (1 + n) / (10 + n))
        share = 1 - kept
        if every > 1:
            share = scalar(share, device) * ((count + 1) % every == 0)
        return flow, {"count": count + 1, **_moved(opt_state, flow, share)}

    init = _init(name, buffers, "count")
    return Transform(name, init, update, "average", hypers=hypers_in([decay]))


@factory
def swa(
    *, start: int = 0, every: int = 1, buffers: Buffers = "live", name: str = "swa"
) -> Transform:
    """Stochastic weight averaging (Izmailov et al., 2018): a plain mean, used with `weights=name`.

    It takes in the weights after the updates `start + every`, `start + 2 * every` and so on, and
    until the first of them equals the live weights. The n-th time,

        average = average + (p - average) / n

    Args:
        start: The number of updates before sampling begins.
        every: The number of updates between two samples of the weights.
        buffers: What goes with the averaged weights: the "live" buffers, or an "average" of the
            floating-point ones.
        name: The transform's key in `state.opt_state`, and the name of its weights.

    Returns:
        The transform.

    Raises:
        ValueError: An argument is outside its range.

    >>> import fstep
    >>> transform = fstep.chain(fstep.sgd(1.0), swa(start=2))
    >>> step = fstep.make_step(model := {"w": torch.zeros(())}, lambda m, x: -m["w"], transform)
    >>> state = fstep.fit(step, step.init(), [None], epochs=4)
    >>> state.params["w"], fstep.state_dict(model, state, weights="swa")["w"]
    (tensor(4.), tensor(3.5000))
    """
    check_whole(name, 0, start=start)
    check_whole(name, 1, every=every)

    def update(flow: Flow, opt_state: Any) -> tuple[Flow, Any]:
        count = opt_state["count"] + 1
        is_due = (count > start) & ((count - start) % every == 0)
        samples = opt_state["samples"] + is_due
        share = (is_due | (samples == 0)) / samples.clamp_min(1).to(finest_float(count.device))
        return flow, {"count": count, "samples": samples, **_moved(opt_state, flow, share)}

    return Transform(name, _init(name, buffers, "count", "samples"), update, "average")


def _init(name: str, policy: Buffers, *counts: str) -> Callable[[Tensors, Tensors], Any]:
    require_choice(f"{name}: buffers", policy, ("live", "average"))

    def init(params: Tensors, buffers: Tensors) -> dict[str, Any]:
        opt_state = {**{key: zero_count(params) for key in counts}, "params": _copy(params)}
        if policy == "average":
            floating = {
                key: b for key, b in buffers.items() if b.is_floating_point() and not is_sparse(b)
            }
            opt_state["buffers"] = _copy(floating)
        return opt_state

    return init


def _moved(opt_state: Any, flow: Flow, share: Tensor | float) -> dict[str, Any]:
    """The averages, `share` of the way to the flow's values."""

    def of_buffer(average: Tensor, value: Tensor) -> Tensor:
        # Interpolating between two equal infinities, as in a mask, would give NaN.
        return torch.where(average.isfinite(), _toward(average, value, share), value)

    rows = rows_of(opt_state["params"], flow.params)
    new = {"params": foreach(partial(_toward, share=share), rows)}
    if "buffers" in opt_state:
        new["buffers"] = foreach(of_buffer, rows_of(opt_state["buffers"], flow.buffers))
    return new


def _copy(tensors: Tensors) -> dict[str, Tensor]:
    return {key: widen(tensor).clone() for key, tensor in tensors.items()}


def _toward(average: Tensor, value: Tensor, share: Tensor | float) -> Tensor:
    if isinstance(share, Tensor):  # Under vmap it is no scalar, and lerp would not convert it.
        share = cast(share, average.dtype)
    return torch.lerp(average, cast(value, average.dtype), share)
