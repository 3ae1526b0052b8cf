"""Transforms that refuse an update."""

import torch
from torch import Tensor

from fstep.core import nest
from fstep.core.flow import Flow
from fstep.core.numerics import global_norm
from fstep.core.transform import Transform


def skip_nonfinite(*, name: str = "skip_nonfinite") -> Transform:
    """Refuse an update whose loss, gradients, new buffers or new carry hold a NaN or an infinity.

    Gradients whose squares overflow count as non-finite, since they would poison a second moment.
    An entry that was already non-finite, such as the `-inf` of an attention mask, does not count.
    It never gives up: watch `state.skip_streak` to learn that a run is stuck.
    """

    def update(flow: Flow, own: None) -> tuple[Flow, None]:
        norm = global_norm(flow.grads.values(), 2.0, flow.loss.device)
        accept = flow.accept & flow.loss.isfinite() & norm.square().isfinite()
        before = dict(nest.named_leaves((flow.state.buffers, flow.state.carry)))
        for key, new in nest.named_leaves((flow.buffers, flow.carry)):
            if new is not None and (new.is_floating_point() or new.is_complex()):
                accept = accept & _stays_finite(new, before.get(key))
        return flow.replace(accept=accept), own

    return Transform(name, lambda params, buffers: None, update)


def _stays_finite(new: Tensor, old: Tensor | None) -> Tensor:
    if old is None or old.shape != new.shape:
        return new.isfinite().all()
    return torch.all(new.isfinite() | ~old.isfinite())
