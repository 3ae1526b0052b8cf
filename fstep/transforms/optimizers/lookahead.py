"""Lookahead, which pulls any optimizer's weights toward a slower copy."""

from typing import Any

import torch

from fstep.core import Flow, Number, factory, hypers_in
from fstep.core.checks import check_fraction, check_whole
from fstep.core.numerics import cast, widen
from fstep.core.transform import Tensors, Transform, require_transform, walk
from fstep.transforms.combinators import chain
from fstep.transforms.common import zero_count
from fstep.transforms.optimizers.schedule_free import Overwriting


@factory
def lookahead(
    inner: Transform, *, every: int = 5, alpha: Number = 0.5, name: str = "lookahead"
) -> Transform:
    """Lookahead (Zhang et al., 2019) around an optimizer. After each `every` runs of `inner`:

        slow = slow + alpha * (p - slow)
        p = slow

    `inner` keeps its state, under its own name. `weights=name` gives the slow weights.

    Args:
        inner: The optimizer that moves the fast weights.
        every: The number of its updates between two pulls.
        alpha: The share of the way to the fast weights that the slow ones go.
        name: The transform's key in `state.opt_state`.

    Returns:
        The optimizer, as a transform.

    Raises:
        ValueError: A number is outside its range, or `inner` is schedule-free.
        TypeError: `inner` is not a transform.

    >>> import fstep
    >>> transform = lookahead(fstep.sgd(1.0), every=2)
    >>> step = fstep.make_step({"w": torch.zeros(())}, lambda m, _: -m["w"], transform)
    >>> state = step.init()
    >>> [(state := step(state, None)[0]).params["w"].item() for _ in range(4)]
    [1.0, 1.0, 2.0, 2.0]
    """
    require_transform(inner, f"{name}: inner")
    for part in walk(inner):
        if isinstance(part, Overwriting):
            raise ValueError(
                f"{name}: {part.name} makes the parameters from its own state, and would undo "
                "each pull toward the slow weights. It averages by itself, so use it alone."
            )
    check_whole(name, 1, every=every)
    check_fraction(name, alpha=alpha)

    def init(params: Tensors, buffers: Tensors) -> dict[str, Any]:
        slow = {key: widen(p).clone() for key, p in params.items()}
        return {"count": zero_count(params), "params": slow}

    def update(flow: Flow, opt_state: Any) -> tuple[Flow, Any]:
        count = opt_state["count"]
        share = flow.resolve(alpha, count)
        is_first, is_due = count == 0, (count + 1) % every == 0
        params, slow = {}, {}
        for key, p in flow.params.items():
            # The weights may have been replaced since `init`, or be what is differentiated.
            old = torch.where(is_first, widen(flow.state.params[key]), opt_state["params"][key])
            slow[key] = torch.where(is_due, cast(old + share * (widen(p) - old), old.dtype), old)
            params[key] = torch.where(is_due, cast(slow[key], p.dtype), p)
        return flow.replace(params=params), {"count": count + 1, "params": slow}

    return chain(inner, Transform(name, init, update, "optimizer", hypers=hypers_in([alpha])))
