"""A rate for each parameter, or for each of its entries."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fstep.core import Flow, Tensors, describe, listing
from fstep.core.checks import check_non_negative
from fstep.core.hyper import Hyper
from fstep.core.numerics import cast, scalar, wide_dtype


def declared_rates(owner: str, lr: Any) -> Mapping[str, Any] | None:
    """The first rates by the parameters' names, if `lr` is a dict or a hyper that holds one."""
    rates = lr.value if isinstance(lr, Hyper) else lr
    if not isinstance(rates, Mapping):
        return None
    numbers = {f"lr[{key!r}]": rate for key, rate in rates.items() if not isinstance(rate, Tensor)}
    check_non_negative(owner, **numbers)
    return rates


def check_rates(owner: str, rates: Any, params: Tensors) -> None:
    """Refuse rates that do not fit the parameters. Some may be left over, for other groups."""
    if not isinstance(rates, Mapping):
        raise TypeError(f"{owner}: lr was declared as a dict, but is now {describe(rates)}.")
    if missing := [key for key in params if key not in rates]:
        raise ValueError(
            f"{owner}: lr has no rate for {listing(missing)}. Its keys are the names in "
            "state.params. For rates by selector, use fstep.partition."
        )
    for key, p in params.items():
        shape = getattr(rates[key], "shape", ())
        pairs = zip(reversed(shape), reversed(p.shape), strict=False)
        if len(shape) > p.ndim or any(own not in (1, size) for own, size in pairs):
            raise ValueError(
                f"{owner}: lr[{key!r}] is {describe(rates[key])}, which does not broadcast to the "
                f"parameter's {list(p.shape)}."
            )


def current_rates(owner: str, lr: Any, flow: Flow, count: Tensor) -> dict[str, Any]:
    """Each parameter's rate in this call, in a form that its update can be multiplied by."""
    rates = flow.resolve(lr, count)
    check_rates(owner, rates, flow.params)

    def fitted(rate: Any, p: Tensor) -> Any:
        if not isinstance(rate, Tensor):
            return flow.resolve(rate, count)
        rate = scalar(rate, p.device)
        if not rate.ndim:
            return rate
        rate = cast(rate, wide_dtype(p.dtype.to_real()))
        return rate[..., None] if p.is_complex() else rate

    return {key: fitted(rates[key], flow.params[key]) for key in flow.grads}
