"""Measuring what passes down a chain."""

from typing import Literal

from torch import Tensor

from fstep.core import Flow, Selector, Transform, factory, selected
from fstep.core.checks import require_choice
from fstep.core.numerics import global_norm, widen


@factory
def monitor(
    of: Literal["grads", "updates", "params"],
    *,
    select: Selector = "*",
    each: bool = False,
    name: str | None = None,
) -> Transform:
    """Report the size of the gradients, updates or parameters at this place in the chain.

        <name>/norm = sqrt(sum(x**2))
        <name>/rms = sqrt(mean(x**2))

    An update is a parameter less what it was before the call, so that monitor goes after the
    optimizer. A parameter that the loss did not reach counts as a gradient of zeros.

    Args:
        of: What to measure: "grads", "updates" or "params".
        select: A selector of the parameters to measure.
        each: Report every selected parameter apart, as `<name>/norm/<parameter>` and so on.
        name: The prefix of the metrics. By default, `of`.

    Returns:
        The transform.

    Raises:
        ValueError: `of` is none of the three.

    >>> import fstep, torch
    >>> transform = fstep.chain(monitor("grads"), fstep.sgd(0.5), monitor("updates"))
    >>> step = fstep.make_step({"w": torch.zeros(4)}, lambda m, x: m["w"].sum(), transform)
    >>> metrics = step(step.init(), None)[1]
    >>> metrics["grads/norm"], metrics["updates/rms"]
    (tensor(2.), tensor(0.5000))
    """
    require_choice("monitor: of", of, ("grads", "updates", "params"))
    label = of if name is None else name

    def measured(flow: Flow, keys: list[str]) -> list[Tensor]:
        if of == "updates":
            return [widen(flow.params[key]) - widen(flow.state.params[key]) for key in keys]
        tensors = flow.grads if of == "grads" else flow.params
        return [tensors[key] for key in keys if key in tensors]

    def update(flow: Flow, opt_state: None) -> tuple[Flow, None]:
        chosen = selected(select, flow.params, label)
        groups = {f"/{key}": [key] for key in chosen} if each else {"": chosen}
        metrics = {}
        for suffix, keys in groups.items():
            norm = global_norm(measured(flow, keys), 2.0, flow.loss.device)
            size = sum(flow.params[key].numel() for key in keys)
            metrics[f"{label}/norm{suffix}"] = norm
            metrics[f"{label}/rms{suffix}"] = norm / max(size, 1) ** 0.5
        return flow.replace(metrics=flow.metrics | metrics), opt_state

    stage: Literal["average"] | None = "average" if of == "updates" else None
    return Transform(label, lambda params, buffers: None, update, stage)
