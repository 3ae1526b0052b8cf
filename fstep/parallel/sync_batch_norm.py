"""BatchNorm over the examples of all ranks, in a model that is not changed for it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fstep.core.numerics import cast, widen
from fstep.distributed.collectives import EffectToken, Group
from fstep.step.grad.empty_batches import is_dummy_batch
from fstep.step.model.binding import BATCH_NORMS


def layers_to_sync(model: Any, *, every: bool) -> list[nn.Module]:
    """The layers to synchronize: each `nn.SyncBatchNorm`, or with `every` each BatchNorm."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return [m for m in modules if isinstance(m, BATCH_NORMS if every else nn.SyncBatchNorm)]


def synchronize(
    layers: Sequence[Any], token: EffectToken, group: Group, *, is_absent: bool
) -> None:
    """Make the layers take their statistics over all ranks, until `Binding.preserved` undoes it."""
    mode = _Pooled(token, group, is_absent)
    for layer in layers:
        # torch's own synchronizing needs a GPU, and takes no turn with other collectives.
        is_torchs = type(layer).forward is nn.SyncBatchNorm.forward
        forward = functools.partial(nn.BatchNorm1d.forward, layer) if is_torchs else layer.forward
        layer.forward = functools.partial(mode.run, forward)


class _Pooled(TorchFunctionMode):
    """A torch function mode that replaces `F.batch_norm` with one over all ranks."""

    def __init__(self, token: EffectToken, group: Group, is_absent: bool) -> None:
        super().__init__()
        self.token, self.group, self._is_absent = token, group, is_absent

    def run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self:
            return forward(*args, **kwargs)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.batch_norm and kwargs["training"]:
            return self._batch_norm(*args, **kwargs)
        return function(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        *,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        var, mean = torch.var_mean(widen(x), [0, *range(2, x.ndim)], correction=0)
        local = torch.stack([torch.full_like(mean, x.numel() // x.shape[1]), mean, var])
        rows = _Gathered.apply(local, self, self._is_absent or is_dummy_batch.get())
        counts, means, variances = rows.unbind(1)
        count = counts.detach().sum(0)
        shares = counts.detach() / count.clamp_min(1)
        mean = (shares * means).sum(0)
        var = (shares * (variances + (means - mean).square())).sum(0)

        unbiased = var.detach() * count / (count - 1).clamp_min(1)
        for running, now in ((running_mean, mean.detach()), (running_var, unbiased)):
            if running is not None:
                moved = running + momentum * (now - running)
                running.copy_(torch.where(count > 0, moved, running))

        def by_channel(vector: Tensor) -> Tensor:
            return vector.view(-1, *[1] * (x.ndim - 2))

        factor = (var + eps).rsqrt() * (1 if weight is None else weight)
        y = (x - by_channel(mean)) * by_channel(factor)
        return cast(y if bias is None else y + by_channel(bias), x.dtype)


class _Gathered(torch.autograd.Function):
    """An all-gather of the ranks' statistics. Its backward sums all ranks' gradients."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, mode: _Pooled, is_absent: bool) -> Tensor:
        ctx.mode, ctx.is_absent = mode, is_absent
        sent = torch.zeros_like(local) if is_absent else local
        return mode.token.gather(sent.flatten(), mode.group).view(-1, *local.shape)

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor, None, None]:
        sent = torch.zeros_like(grads) if ctx.is_absent else grads
        local = ctx.mode.token.scatter_sums(sent.flatten(1).contiguous(), ctx.mode.group)
        local = torch.zeros_like(local) if ctx.is_absent else local
        return local.view(grads.shape[1:]), None, None
