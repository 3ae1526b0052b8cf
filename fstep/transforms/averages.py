"""Running averages of the weights."""

from typing import Any, Literal

import torch
from torch import Tensor

from fstep.core.flow import Flow
from fstep.core.hyper import Number, hypers_in
from fstep.core.numerics import cast, finest_float, scalar, widen
from fstep.core.transform import Tensors, Transform
from fstep.transforms.common import check_range, zero_count


def ema(
    decay: Number = 0.999,
    *,
    warmup: bool = False,
    buffers: Literal["live", "average"] = "live",
    name: str = "ema",
) -> Transform:
    """An exponential moving average of the weights, used with `weights=name`.

        average = decay * average + (1 - decay) * p

    It starts at the initial weights, and is kept in at least fp32.

    Args:
        warmup: Cap the decay at `(1 + n) / (10 + n)` after n updates, so that the initial
            weights do not dominate a short run.
        buffers: What goes with the averaged weights. "live" is the state's current buffers, as
            in `torch.optim.swa_utils`. "average" averages the floating-point ones too.
    """
    check_range(name, lambda value: 0 <= value <= 1, "from 0 to 1", decay=decay)
    if buffers not in ("live", "average"):
        raise ValueError(f'{name}: buffers must be "live" or "average", not {buffers!r}.')
    averages_buffers = buffers == "average"

    def init(params: Tensors, buffers: Tensors) -> dict[str, Any]:
        own = {"count": zero_count(params), "params": _copy(params)}
        if averages_buffers:
            own["buffers"] = _copy({key: b for key, b in buffers.items() if b.is_floating_point()})
        return own

    def update(flow: Flow, own: Any) -> tuple[Flow, Any]:
        count = own["count"]
        kept = flow.resolve(decay, count)
        if warmup:
            n = count.to(finest_float(count.device))
            kept = torch.minimum(scalar(kept, count.device), (1 + n) / (10 + n))
        share = 1 - kept
        params = {key: _toward(a, flow.params[key], share) for key, a in own["params"].items()}
        new = {"count": count + 1, "params": params}
        if averages_buffers:
            # Interpolating between two equal infinities, as in a mask, would give NaN.
            new["buffers"] = {
                key: torch.where(
                    a.isfinite(), _toward(a, flow.buffers[key], share), flow.buffers[key]
                )
                for key, a in own["buffers"].items()
            }
        return flow, new

    return Transform(name, init, update, "average", hypers=hypers_in([decay]))


def _copy(tensors: Tensors) -> dict[str, Tensor]:
    return {key: widen(tensor).clone() for key, tensor in tensors.items()}


def _toward(average: Tensor, value: Tensor, share: Tensor | float) -> Tensor:
    return cast(torch.lerp(average, cast(value, average.dtype), share), average.dtype)
